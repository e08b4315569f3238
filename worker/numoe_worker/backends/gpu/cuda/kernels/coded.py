"""The IQ1, IQ2 and IQ3 types. Each eight weights have signs, and one entry of a codebook, or two entries in IQ3.

Within a quantisation block of 256 weights, a quad is 4 weights, an octet 8, a group 16 and a sub-block 32.
"""

import triton
import triton.language as tl


@triton.jit
def _byte(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def _field(address: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns COUNT bits from bit `first` on. They must lie within two bytes."""
    two_bytes = _byte(address + first // 8) | (_byte(address + (first + COUNT - 1) // 8) << 8)
    return (two_bytes >> (first % 8)) & ((1 << COUNT) - 1)


@triton.jit
def _with_parity(seven_bits: tl.tensor) -> tl.tensor:
    """Adds the eighth sign, which makes the number of minus signs even. Bit n of 0x6996 is the parity of n."""
    nibble = (seven_bits ^ (seven_bits >> 4)) & 15
    return seven_bits | (((0x6996 >> nibble) & 1) << 7)


@triton.jit
def coded_quads(block: tl.tensor, quad: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Returns [column, quad, 4] weights."""
    octet = quad // 2
    group = quad // 4
    sub_block = quad // 8
    octet_in_sub_block = octet % 4
    if TYPE == "IQ1_M":  # Its float16 scale is spread over the top four bits of its last four 16-bit words.
        low_byte = (_byte(block + 49) >> 4) | (_byte(block + 51) & 240)
        high_byte = (_byte(block + 53) >> 4) | (_byte(block + 55) & 240)
        scale = (low_byte | (high_byte << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        entry = _byte(block + octet) | (_field(block + 32, 4 * octet, 3) << 8)
        signs = _field(block + 32, 4 * octet + 3, 1)
        sub_scale = _field(block + 48, group // 4 * 16 + group % 4 * 3, 3)
    else:
        scale = tl.load(block.to(tl.pointer_type(tl.float16))).to(tl.float32)
        if TYPE == "IQ1_S":
            entry = _byte(block + 2 + octet) | (_field(block + 34, 16 * sub_block + 3 * octet_in_sub_block, 3) << 8)
            signs = _field(block + 34, 16 * sub_block + 15, 1)
            sub_scale = _field(block + 34, 16 * sub_block + 12, 3)
        elif TYPE == "IQ2_XXS":
            entry = _byte(block + 2 + 8 * sub_block + octet_in_sub_block)
            signs = _with_parity(_field(block + 6, 64 * sub_block + 7 * octet_in_sub_block, 7))
            sub_scale = _byte(block + 9 + 8 * sub_block) >> 4
            scale = scale / 8
        elif TYPE == "IQ2_XS":
            entry = _field(block + 2, 16 * octet, 9)
            signs = _with_parity(_byte(block + 3 + 2 * octet) >> 1)
            sub_scale = _field(block + 66, 4 * group, 4)
            scale = scale / 8
        elif TYPE == "IQ2_S":
            entry = _byte(block + 2 + octet) | (_field(block + 66, 2 * octet, 2) << 8)
            signs = _byte(block + 34 + octet)
            sub_scale = _field(block + 74, 4 * group, 4)
            scale = scale / 8
        elif TYPE == "IQ3_XXS":
            entry = _byte(block + 2 + quad)
            signs = _with_parity(_field(block + 66, 32 * sub_block + 7 * octet_in_sub_block, 7))
            sub_scale = _byte(block + 69 + 4 * sub_block) >> 4
            scale = scale / 4
        else:
            tl.static_assert(TYPE == "IQ3_S")
            entry = _byte(block + 2 + quad) | (_field(block + 66, quad, 1) << 8)
            signs = _byte(block + 74 + octet)
            sub_scale = _field(block + 106, 4 * sub_block, 4)

    if TYPE != "IQ3_XXS" and TYPE != "IQ3_S":  # An entry holds two quads.
        entry = 2 * entry + quad % 2
    index = tl.arange(0, 4)[None, None, :]
    values = tl.load(codebook + (4 * entry[:, :, None] + index))
    if TYPE == "IQ1_S" or TYPE == "IQ1_M":  # The one sign is that of a small shift.
        values += tl.where(signs == 1, -0.125, 0.125)[:, :, None]
    else:
        quad_signs = (signs >> (quad % 2 * 4))[:, :, None]
        values = tl.where(((quad_signs >> index) & 1) == 1, -values, values)
    return values * (scale * (2 * sub_scale + 1))[:, :, None]
