"""The IQ1, IQ2 and IQ3 types. Each eight weights have an entry of a codebook, or IQ3's two, and signs."""

import triton
import triton.language as tl


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _field(at: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT bits from bit `first` on. They lie within two bytes."""
    two = _byte(at + first // 8) | (_byte(at + (first + COUNT - 1) // 8) << 8)
    return (two >> (first % 8)) & ((1 << COUNT) - 1)


@triton.jit
def _with_parity(seven: tl.tensor) -> tl.tensor:
    return seven | (((0x6996 >> ((seven ^ (seven >> 4)) & 15)) & 1) << 7)


@triton.jit
def coded_quads(block: tl.tensor, quad: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """[column, quad, 4] weights."""
    eight, g, part, e = quad // 2, quad // 4, quad // 8, quad // 2 % 4
    if TYPE == "IQ1_M":  # It keeps its half in the top four bits of each of its last four shorts.
        bits = (
            _byte(block + 49) >> 4 | _byte(block + 51) & 240 | (_byte(block + 53) >> 4 | _byte(block + 55) & 240) << 8
        )
        scale = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        entry = _byte(block + eight) | _field(block + 32, 4 * eight, 3) << 8
        signs, steps = _field(block + 32, 4 * eight + 3, 1), _field(block + 48, g // 4 * 16 + g % 4 * 3, 3)
    else:
        scale = tl.load(block.to(tl.pointer_type(tl.float16))).to(tl.float32)
        if TYPE == "IQ1_S":
            entry = _byte(block + 2 + eight) | _field(block + 34, 16 * part + 3 * e, 3) << 8
            signs, steps = _field(block + 34, 16 * part + 15, 1), _field(block + 34, 16 * part + 12, 3)
        elif TYPE == "IQ2_XXS":
            entry, signs = _byte(block + 2 + 8 * part + e), _with_parity(_field(block + 6, 64 * part + 7 * e, 7))
            scale, steps = scale / 8, _byte(block + 9 + 8 * part) >> 4
        elif TYPE == "IQ2_XS":
            entry, signs = _field(block + 2, 16 * eight, 9), _with_parity(_byte(block + 3 + 2 * eight) >> 1)
            scale, steps = scale / 8, _field(block + 66, 4 * g, 4)
        elif TYPE == "IQ2_S":
            entry, signs = _byte(block + 2 + eight) | _field(block + 66, 2 * eight, 2) << 8, _byte(block + 34 + eight)
            scale, steps = scale / 8, _field(block + 74, 4 * g, 4)
        elif TYPE == "IQ3_XXS":
            entry, signs = _byte(block + 2 + quad), _with_parity(_field(block + 66, 32 * part + 7 * e, 7))
            scale, steps = scale / 4, _byte(block + 69 + 4 * part) >> 4
        else:
            tl.static_assert(TYPE == "IQ3_S")
            entry, signs = _byte(block + 2 + quad) | _field(block + 66, quad, 1) << 8, _byte(block + 74 + eight)
            steps = _field(block + 106, 4 * part, 4)
    if TYPE != "IQ3_XXS" and TYPE != "IQ3_S":
        entry = 2 * entry + quad % 2
    i = tl.arange(0, 4)[None, None, :]
    values = tl.load(codebook + (4 * entry[:, :, None] + i))
    if TYPE == "IQ1_S" or TYPE == "IQ1_M":
        values += tl.where(signs == 1, -0.125, 0.125)[:, :, None]
    else:
        values = tl.where(((signs >> (quad % 2 * 4))[:, :, None] >> i & 1) == 1, -values, values)
    return values * (scale * (2 * steps + 1))[:, :, None]
