"""What is particular to each weight type: how a tile of weights comes out of the file's layout.

In every quantised type here, a group of 16 weights has one scale, and its codes lie in 16 consecutive bytes. So
pointers are [column, group], and codes are loaded as [column, group, 8] pairs of bytes. A weight is its code times
the scale, plus the minimum.
"""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.cuda.kernels.coded import coded_quads

# The 16 levels of IQ4, plus 128, as four little-endian int32.
_IQ4_WORD_0 = tl.constexpr(0x3F2D1801)
_IQ4_WORD_1 = tl.constexpr(0x766A5D4F)
_IQ4_WORD_2 = tl.constexpr(0xA6998D81 - 2**32)
_IQ4_WORD_3 = tl.constexpr(0xF1D9C5B5 - 2**32)

# The eight magnitudes of FP4, doubled, as the nibbles of an int32.
_FP4_MAGNITUDES = tl.constexpr(0xC8643210 - 2**32)

_TWO_TO_23 = tl.constexpr(8388608.0)
_TWO_TO_23_BITS = tl.constexpr(0x4B000000)


@triton.jit
def _bits(address: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns COUNT bits of a byte, from bit `first` on."""
    return (tl.load(address).to(tl.int32) >> first) & ((1 << COUNT) - 1)


@triton.jit
def _half(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _bit_plane(address: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns COUNT bits of each of 16 bytes, from bit `first` on."""
    pairs = tl.load(address.to(tl.pointer_type(tl.uint16))[:, :, None] + tl.arange(0, 8)[None, None, :]).to(tl.int32)
    return (pairs >> first[:, :, None]) & (0x0101 * ((1 << COUNT) - 1))


@triton.jit
def _fifth_bits(address: tl.tensor) -> tl.tensor:
    """Reads 16 bits, of which bit i is the fifth bit of weight i."""
    word = tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)
    bits = word[:, :, None] >> (2 * tl.arange(0, 8)[None, None, :])
    return ((bits & 1) << 4) | ((bits & 2) << 11)


@triton.jit
def _six_bits(block: tl.tensor, sub_block: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """Q4_K and Q5_K pack eight 6-bit scales and minimums into 12 bytes. WHICH is 0 for a scale, and 1 for a minimum."""
    byte = tl.load(block + (4 + 4 * WHICH + sub_block % 4)).to(tl.int32)
    nibble = (tl.load(block + (12 + sub_block % 4)).to(tl.int32) >> (4 * WHICH)) & 15
    return tl.where(sub_block < 4, byte & 63, nibble | ((byte >> 6) << 4)).to(tl.float32)


@triton.jit
def _iq4_pairs(indices: tl.tensor) -> tl.tensor:
    """Replaces both indices of each pair by their levels."""
    pairs = indices * 0
    for shift in tl.static_range(0, 16, 8):
        index = (indices >> shift) & 15
        low_word = tl.where(index < 4, _IQ4_WORD_0, _IQ4_WORD_1)
        high_word = tl.where(index < 12, _IQ4_WORD_2, _IQ4_WORD_3)
        word = tl.where(index < 8, low_word, high_word)
        pairs |= ((word >> (index % 4 * 8)) & 255) << shift
    return pairs


@triton.jit
def _fp4_pairs(address: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Returns the values doubled, plus 12. A quantisation block has 17 bytes, so they are loaded one by one."""
    pairs = tl.full((1, 1, 8), 0, tl.int32)
    for byte in tl.static_range(2):
        offsets = (2 * tl.arange(0, 8) + byte)[None, None, :]
        code = tl.load(address[:, :, None] + offsets).to(tl.int32) >> first[:, :, None]
        magnitude = (tl.full((1, 1, 1), _FP4_MAGNITUDES, tl.int32) >> ((code & 7) * 4)) & 15
        pairs = pairs | (tl.where((code & 8) == 0, 12 + magnitude, 12 - magnitude) << (8 * byte))
    return pairs


@triton.jit
def _unpack_32(block: tl.tensor, group: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a group's pairs of codes, its scale and its minimum, from a quantisation block of 32 weights."""
    if TYPE == "MXFP4":  # Its scale is a bare exponent.
        pairs = _fp4_pairs(block + 1, group * 4)
        scale = (tl.load(block).to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
        minimum = scale * -12
    elif TYPE == "FP4_H":
        pairs = _fp4_pairs(block + 4, group * 4)
        scale = _half(block + 2 * group)
        minimum = scale * -12
    else:
        scale = _half(block)
        if TYPE == "Q4_0":
            pairs = _bit_plane(block + 2, group * 4, 4)
            minimum = scale * -8
        elif TYPE == "Q2_H":
            pair = tl.arange(0, 8)[None, None, :]
            packed = tl.load((block + 2).to(tl.pointer_type(tl.uint16))[:, :, None] + pair % 4).to(tl.int32)
            pairs = (packed >> (4 * group[:, :, None] + pair // 4 * 2)) & 0x0303
            minimum = -scale
        elif TYPE == "Q4_1":
            pairs = _bit_plane(block + 4, group * 4, 4)
            minimum = _half(block + 2)
        elif TYPE == "Q5_0":
            pairs = _bit_plane(block + 6, group * 4, 4) | _fifth_bits(block + (2 + 2 * group))
            minimum = scale * -16
        elif TYPE == "Q5_1":
            pairs = _bit_plane(block + 8, group * 4, 4) | _fifth_bits(block + (4 + 2 * group))
            minimum = _half(block + 2)
        elif TYPE == "Q8_0":
            pairs = _bit_plane(block + (2 + 16 * group), group * 0, 8) ^ 0x8080
            minimum = scale * -128
        else:
            tl.static_assert(TYPE == "IQ4_NL")
            pairs = _iq4_pairs(_bit_plane(block + 2, group * 4, 4))
            minimum = scale * -128
    return pairs, scale, minimum


@triton.jit
def _unpack_256(block: tl.tensor, group: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the same as `_unpack_32`, from a quantisation block of 256 weights, in eight sub-blocks of 32."""
    sub_block = group // 2
    side = group % 2 * 16  # Where the group starts among its sub-block's 32 bytes.
    if TYPE == "Q2_K":
        pairs = _bit_plane(block + (16 + sub_block // 4 * 32 + side), sub_block % 4 * 2, 2)
        scale = _half(block + 80) * _bits(block + group, 0, 4)
        minimum = -_half(block + 82) * _bits(block + group, 4, 4)
    elif TYPE == "Q3_K":
        pairs = _bit_plane(block + (32 + sub_block // 4 * 32 + side), sub_block % 4 * 2, 2)
        pairs |= _bit_plane(block + side, sub_block, 1) << 2
        sub_scale = _bits(block + (96 + group % 8), group // 8 * 4, 4)
        sub_scale |= _bits(block + (104 + group % 4), group // 4 * 2, 2) << 4
        scale = _half(block + 108) * (sub_scale - 32)
        minimum = scale * -4
    elif TYPE == "Q4_K":
        pairs = _bit_plane(block + (16 + sub_block // 2 * 32 + side), sub_block % 2 * 4, 4)
        scale = _half(block) * _six_bits(block, sub_block, 0)
        minimum = -_half(block + 2) * _six_bits(block, sub_block, 1)
    elif TYPE == "Q5_K":
        pairs = _bit_plane(block + (48 + sub_block // 2 * 32 + side), sub_block % 2 * 4, 4)
        pairs |= _bit_plane(block + (16 + side), sub_block, 1) << 4
        scale = _half(block) * _six_bits(block, sub_block, 0)
        minimum = -_half(block + 2) * _six_bits(block, sub_block, 1)
    elif TYPE == "Q6_K":
        pairs = _bit_plane(block + (sub_block // 4 * 64 + sub_block % 2 * 32 + side), sub_block // 2 % 2 * 4, 4)
        pairs |= _bit_plane(block + (128 + sub_block // 4 * 32 + side), sub_block % 4 * 2, 2) << 4
        sub_scale = (_bits(block + (192 + group), 0, 8) ^ 128) - 128  # It is a signed byte.
        scale = _half(block + 208) * sub_scale
        minimum = scale * -32
    else:
        tl.static_assert(TYPE == "IQ4_XS")
        pairs = _iq4_pairs(_bit_plane(block + (8 + 16 * sub_block), group % 2 * 4, 4))
        sub_scale = _bits(block + (4 + sub_block // 2), sub_block % 2 * 4, 4)
        sub_scale |= _bits(block + (2 + sub_block // 4), sub_block % 4 * 2, 2) << 4
        scale = _half(block) * (sub_scale - 32)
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
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns [column, TILE_DEPTH] weights, from weight `first` on. Past DEPTH, it repeats the last weights.

    `columns` points to each column's first byte.
    """
    if BLOCK_WEIGHTS == 1:
        inputs = tl.minimum(first + tl.arange(0, TILE_DEPTH), DEPTH - 1)[None, :]
        if TYPE == "F32":
            values = tl.load(columns.to(tl.pointer_type(tl.float32))[:, None] + inputs)
        elif TYPE == "F16":
            values = tl.load(columns.to(tl.pointer_type(tl.float16))[:, None] + inputs).to(tl.float32)
        else:  # BF16 is the top half of a float32.
            bits = tl.load(columns.to(tl.pointer_type(tl.uint16))[:, None] + inputs)
            values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif IS_CODED:
        quad = tl.minimum(first // 4 + tl.arange(0, TILE_DEPTH // 4), DEPTH // 4 - 1)[None, :]
        quads = coded_quads(columns[:, None] + quad // 64 * BLOCK_BYTES, quad % 64, codebook, TYPE)
        values = tl.reshape(quads, (columns.shape[0], TILE_DEPTH))
    else:
        group = tl.minimum(first // 16 + tl.arange(0, TILE_DEPTH // 16), DEPTH // 16 - 1)[None, :]
        block = columns[:, None] + group // (BLOCK_WEIGHTS // 16) * BLOCK_BYTES
        if BLOCK_WEIGHTS == 32:
            pairs, scale, minimum = _unpack_32(block, group % 2, TYPE)
        else:
            pairs, scale, minimum = _unpack_256(block, group % 16, TYPE)
        # A code in the low bits of 2^23 is a float at once. A GPU converts integers at a quarter of that rate.
        even_codes = ((pairs & 255) | _TWO_TO_23_BITS).to(tl.float32, bitcast=True) - _TWO_TO_23
        odd_codes = ((pairs >> 8) | _TWO_TO_23_BITS).to(tl.float32, bitcast=True) - _TWO_TO_23
        scale = scale[:, :, None]
        minimum = minimum[:, :, None]
        interleaved = tl.join(even_codes * scale + minimum, odd_codes * scale + minimum)
        values = tl.reshape(interleaved, (columns.shape[0], TILE_DEPTH))
    return values
