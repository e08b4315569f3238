"""What is particular to each weight type: how a tile of weights comes out of the file's layout.

Every quantised type has one scale for 16 weights, whose codes lie in 16 bytes in a row. So pointers are
[column, group of 16], and codes are loaded as [column, group, 8] pairs of bytes.
"""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.cuda.kernels.coded import coded_quads

# The 16 levels of IQ4, plus 128, as four little-endian words. The magnitudes of FP4, doubled, as nibbles.
_IQ4_0, _IQ4_1 = tl.constexpr(0x3F2D1801), tl.constexpr(0x766A5D4F)
_IQ4_2, _IQ4_3 = tl.constexpr(0xA6998D81 - 2**32), tl.constexpr(0xF1D9C5B5 - 2**32)
_FP4 = tl.constexpr(0xC8643210 - 2**32)


@triton.jit
def _bits(at: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (tl.load(at).to(tl.int32) >> first) & ((1 << COUNT) - 1)


@triton.jit
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _plane(at: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT bits of each of 16 bytes, from bit `first` on."""
    pairs = tl.load(at.to(tl.pointer_type(tl.uint16))[:, :, None] + tl.arange(0, 8)[None, None, :]).to(tl.int32)
    return (pairs >> first[:, :, None]) & (0x0101 * ((1 << COUNT) - 1))


@triton.jit
def _fifth_bits(at: tl.tensor) -> tl.tensor:
    """From 16 bits, of which bit i is the fifth bit of weight i."""
    bits = tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)[:, :, None] >> (2 * tl.arange(0, 8)[None, None, :])
    return ((bits & 1) << 4) | ((bits & 2) << 11)


@triton.jit
def _six_bits(block: tl.tensor, part: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """Q4_K and Q5_K: eight 6-bit scales and eight 6-bit minimums in 12 bytes."""
    own = tl.load(block + (4 + 4 * WHICH + part % 4)).to(tl.int32)
    late = ((tl.load(block + (12 + part % 4)).to(tl.int32) >> (4 * WHICH)) & 15) | ((own >> 6) << 4)
    return tl.where(part < 4, own & 63, late).to(tl.float32)


@triton.jit
def _iq4_pairs(indices: tl.tensor) -> tl.tensor:
    pairs = indices * 0
    for shift in tl.static_range(0, 16, 8):
        i = (indices >> shift) & 15
        words = tl.where(i < 8, tl.where(i < 4, _IQ4_0, _IQ4_1), tl.where(i < 12, _IQ4_2, _IQ4_3))
        pairs |= ((words >> (i % 4 * 8)) & 255) << shift
    return pairs


@triton.jit
def _fp4_pairs(at: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Doubled, plus 12. A block has 17 bytes, so they are loaded one by one."""
    pairs = tl.full((1, 1, 8), 0, tl.int32)
    for byte in tl.static_range(2):
        i = tl.load(at[:, :, None] + (2 * tl.arange(0, 8) + byte)[None, None, :]).to(tl.int32) >> first[:, :, None]
        magnitude = (tl.full((1, 1, 1), _FP4, tl.int32) >> ((i & 7) * 4)) & 15
        pairs = pairs | (tl.where((i & 8) == 0, 12 + magnitude, 12 - magnitude) << (8 * byte))
    return pairs


@triton.jit
def _small_block(block: tl.tensor, g: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pairs of codes, their scale, and their minimum. A block has 32 weights."""
    if TYPE == "MXFP4":  # Its scale is a bare exponent.
        pairs = _fp4_pairs(block + 1, g * 4)
        scale = (tl.load(block).to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
        minimum = scale * -12
    else:
        scale = _half(block)
        if TYPE == "Q4_0":
            pairs, minimum = _plane(block + 2, g * 4, 4), scale * -8
        elif TYPE == "Q4_1":
            pairs, minimum = _plane(block + 4, g * 4, 4), _half(block + 2)
        elif TYPE == "Q5_0":
            pairs, minimum = _plane(block + 6, g * 4, 4) | _fifth_bits(block + (2 + 2 * g)), scale * -16
        elif TYPE == "Q5_1":
            pairs, minimum = _plane(block + 8, g * 4, 4) | _fifth_bits(block + (4 + 2 * g)), _half(block + 2)
        elif TYPE == "Q8_0":
            pairs, minimum = _plane(block + (2 + 16 * g), g * 0, 8) ^ 0x8080, scale * -128
        else:
            tl.static_assert(TYPE == "IQ4_NL")
            pairs, minimum = _iq4_pairs(_plane(block + 2, g * 4, 4)), scale * -128
    return pairs, scale, minimum


@triton.jit
def _large_block(block: tl.tensor, g: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The same for 256 weights, in eight parts of 32."""
    part, side = g // 2, g % 2 * 16
    if TYPE == "Q2_K":
        pairs = _plane(block + (16 + part // 4 * 32 + side), part % 4 * 2, 2)
        scale, minimum = _half(block + 80) * _bits(block + g, 0, 4), -_half(block + 82) * _bits(block + g, 4, 4)
    elif TYPE == "Q3_K":
        pairs = _plane(block + (32 + part // 4 * 32 + side), part % 4 * 2, 2) | (_plane(block + side, part, 1) << 2)
        steps = _bits(block + (96 + g % 8), g // 8 * 4, 4) | (_bits(block + (104 + g % 4), g // 4 * 2, 2) << 4)
        scale = _half(block + 108) * (steps - 32)
        minimum = scale * -4
    elif TYPE == "Q4_K":
        pairs = _plane(block + (16 + part // 2 * 32 + side), part % 2 * 4, 4)
        scale, minimum = _half(block) * _six_bits(block, part, 0), -_half(block + 2) * _six_bits(block, part, 1)
    elif TYPE == "Q5_K":
        pairs = _plane(block + (48 + part // 2 * 32 + side), part % 2 * 4, 4)
        pairs |= _plane(block + (16 + side), part, 1) << 4
        scale, minimum = _half(block) * _six_bits(block, part, 0), -_half(block + 2) * _six_bits(block, part, 1)
    elif TYPE == "Q6_K":
        pairs = _plane(block + (part // 4 * 64 + part % 2 * 32 + side), part // 2 % 2 * 4, 4)
        pairs |= _plane(block + (128 + part // 4 * 32 + side), part % 4 * 2, 2) << 4
        scale = _half(block + 208) * ((_bits(block + (192 + g), 0, 8) ^ 128) - 128)
        minimum = scale * -32
    else:
        tl.static_assert(TYPE == "IQ4_XS")
        pairs = _iq4_pairs(_plane(block + (8 + 16 * part), g % 2 * 4, 4))
        steps = _bits(block + (4 + part // 2), part % 2 * 4, 4) | (_bits(block + (2 + part // 4), part % 4 * 2, 2) << 4)
        scale = _half(block) * (steps - 32)
        minimum = scale * -128
    return pairs, scale, minimum


@triton.jit
def decode(
    columns: tl.tensor,
    codebook: tl.tensor,
    first: tl.tensor,
    TYPE: tl.constexpr,
    IS_CODED: tl.constexpr,
    BLOCK_WEIGHTS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    DEPTH: tl.constexpr,
    DEEP: tl.constexpr,
) -> tl.tensor:
    """[column, DEEP] weights from `first` on, of the columns that start at these bytes. Past DEPTH, the last ones."""
    if BLOCK_WEIGHTS == 1:
        inputs = tl.minimum(first + tl.arange(0, DEEP), DEPTH - 1)[None, :]
        if TYPE == "F32":
            values = tl.load(columns.to(tl.pointer_type(tl.float32))[:, None] + inputs)
        elif TYPE == "F16":
            values = tl.load(columns.to(tl.pointer_type(tl.float16))[:, None] + inputs).to(tl.float32)
        else:
            bits = tl.load(columns.to(tl.pointer_type(tl.uint16))[:, None] + inputs)
            values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif IS_CODED:
        quad = tl.minimum(first // 4 + tl.arange(0, DEEP // 4), DEPTH // 4 - 1)[None, :]
        quads = coded_quads(columns[:, None] + quad // 64 * BLOCK_BYTES, quad % 64, codebook, TYPE)
        values = tl.reshape(quads, (columns.shape[0], DEEP))
    else:
        group = tl.minimum(first // 16 + tl.arange(0, DEEP // 16), DEPTH // 16 - 1)[None, :]
        block = columns[:, None] + group // (BLOCK_WEIGHTS // 16) * BLOCK_BYTES
        if BLOCK_WEIGHTS == 32:
            pairs, scale, minimum = _small_block(block, group % 2, TYPE)
        else:
            pairs, scale, minimum = _large_block(block, group % 16, TYPE)
        # A code in the low bits of 2^23 is a float at once. A GPU converts integers at a quarter of that rate.
        early = ((pairs & 255) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        late = ((pairs >> 8) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        scale, minimum = scale[:, :, None], minimum[:, :, None]
        values = tl.reshape(tl.join(early * scale + minimum, late * scale + minimum), (columns.shape[0], DEEP))
    return values
