"""Recipes that bring codes, and the scales that go with them, into a type that the kernels read."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numoe.checkpoint.contents import float_columns, raw_columns
from numoe.checkpoint.recipes import made
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import BF16, FLOATS, FP4_H, MXFP4, NVFP4, Q1_0, Q2_H

# It takes a matrix's index, and returns the factor on all its weights.
Factor = Callable[[int], float]


def factor_from(factors: Tensor | None, divides: bool = False) -> Factor:
    """The tensor has one value for each matrix, or one for all."""

    def factor(index: int) -> float:
        if factors is None:
            return 1.0
        values = float_columns(factors.as_matrix(), 0, range(factors.as_matrix().columns)).ravel()
        value = values[index % len(values)]
        return float(1 / value if divides else value)

    return factor


def from_fp8(codes: Tensor, scales: Tensor, scale_block: tuple[int, int]) -> Tensor:
    """Decodes E4M3 codes, which have a scale for each so many columns and inputs. BF16 keeps all their bits."""
    block_columns, block_inputs = scale_block
    depth = codes.shape[-1]

    def make(index: int, columns: range) -> Any:
        import numpy as np

        scale_rows = np.array(columns) // block_columns
        factors = _scale_values(scales, index, range(scale_rows[0], scale_rows[-1] + 1))[scale_rows - scale_rows[0]]
        values = _e4m3_levels()[raw_columns(codes, index, columns)]
        return _as_bf16(values * factors.repeat(min(block_inputs, depth), axis=1)[:, :depth])

    return made(codes.shape, BF16, make, codes, scales)


def from_plain_fp8(codes: Tensor, factor: Factor) -> Tensor:
    def make(index: int, columns: range) -> Any:
        return _as_bf16(_e4m3_levels()[raw_columns(codes, index, columns)] * factor(index))

    return made(codes.shape, BF16, make, codes)


def from_paired_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Safetensors keep the scales apart, and pair neighbours in a byte."""
    blocks = scales.shape[-1]
    width = scales.columns
    codes = Tensor.contiguous((scales.matrices * width, 16 * blocks), codes.type, codes.extents[0])

    def make(index: int, columns: range) -> Any:
        import numpy as np

        own_columns = range(index * width + columns.start, index * width + columns.stop, columns.step)
        exponents = raw_columns(scales, index, columns)[..., None]
        return np.concatenate([exponents, _from_paired_neighbours(raw_columns(codes, 0, own_columns))], axis=-1)

    return made((*scales.shape[:-1], 32 * blocks), MXFP4, make, codes, scales)


def from_paired_nvfp4(codes: Tensor, scales: Tensor, factor: Factor) -> Tensor:
    def make(index: int, columns: range) -> Any:
        nibbles = _from_paired_neighbours(raw_columns(codes, index, columns))
        return _as_fp4_h(raw_columns(scales, index, columns), factor(index), nibbles)

    return made((*codes.shape[:-1], 2 * codes.shape[-1]), FP4_H, make, codes, scales)


def from_nvfp4(tensor: Tensor, factor: Factor) -> Tensor:
    """In GGUF, each 16 weights have 8 bytes, which pair weight i with weight i + 8."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        blocks = raw_columns(tensor, index, columns).reshape(len(columns), -1, NVFP4.block_bytes)
        groups = blocks[..., 4:].reshape(len(columns), -1, 2, 8)
        nibbles = np.concatenate(_exchange_nibbles(groups[:, :, 0], groups[:, :, 1]), axis=-1)
        return _as_fp4_h(blocks[..., :4], factor(index), nibbles)

    return made(tensor.shape, FP4_H, make, tensor)


def from_few_bits(tensor: Tensor, factor: Factor) -> Tensor:
    """Recodes Q1_0 or Q2_0. Each has a half, and then its codes, lowest first. A bit of Q1_0 stands for -1 or 1."""
    kind = tensor.type
    own_blocks = kind.block_weights // Q2_H.block_weights

    def make(index: int, columns: range) -> Any:
        import numpy as np

        blocks = raw_columns(tensor, index, columns).reshape(-1, kind.block_bytes)
        halves = (blocks[:, :2].copy().view("<f2").astype(np.float32) * factor(index)).astype("<f2")
        codes = _codes_in_bytes(kind == Q1_0)[blocks[:, 2:]].reshape(-1, 4, 8)
        packed = codes[:, 0] | codes[:, 1] << 2 | codes[:, 2] << 4 | codes[:, 3] << 6
        return np.concatenate([halves.repeat(own_blocks, axis=0).view(np.uint8), packed], axis=-1)

    return made(tensor.shape, Q2_H, make, tensor)


@cache
def _codes_in_bytes(has_single_bits: bool) -> Any:
    """Returns Q2_H's codes for the weights of each byte."""
    import numpy as np

    byte = np.arange(256)[:, None]
    codes = 2 * (byte >> np.arange(8) & 1) if has_single_bits else byte >> np.arange(0, 8, 2) & 3
    return codes.astype(np.uint8)


def _exchange_nibbles(first: Any, second: Any) -> tuple[Any, Any]:
    """Returns bytes that pair the low nibbles of the two, and bytes that pair their high nibbles."""
    return (first & 0x0F) | (second << 4), (first >> 4) | (second & 0xF0)


def _from_paired_neighbours(pairs: Any) -> Any:
    """Returns [column, block, byte], where byte i pairs weight i with weight i + 16."""
    import numpy as np

    halves = pairs.reshape(len(pairs), -1, 2, 8)
    return np.stack(_exchange_nibbles(halves[:, :, 0], halves[:, :, 1]), axis=-1).reshape(len(pairs), -1, 16)


def _as_fp4_h(scale_codes: Any, factor: float, nibbles: Any) -> Any:
    import numpy as np

    with np.errstate(over="ignore"):
        halves = (_e4m3_levels() * (factor / 2)).astype("<f2")[scale_codes]
    return np.concatenate([halves.reshape(len(nibbles), -1, 2).view(np.uint8), nibbles], axis=-1)


def _as_bf16(values: Any) -> Any:
    bits = values.view("<u4")
    bits += 0x8000  # This rounds to the nearest BF16 value, which is then the upper half.
    return bits.view("<u2")[:, 1::2]


def _scale_values(scales: Tensor, index: int, rows: range) -> Any:
    """A scale that is not a float is a byte, which is a float's exponent."""
    if scales.type in FLOATS:
        return float_columns(scales, index, rows)
    return (raw_columns(scales, index, rows).astype("<u4") << 23).view("<f4")


@cache
def _e4m3_levels() -> Any:
    import numpy as np

    code = np.arange(256)
    exponent = code >> 3 & 15
    fraction = (code & 7) / 8
    sign = np.where(code < 128, 1, -1)
    levels = sign * np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    levels[[0x7F, 0xFF]] = np.nan
    return levels.astype(np.float32)
