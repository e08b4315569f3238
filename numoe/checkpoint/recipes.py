"""Tensors that are made from others while loading. Nothing is read, and numpy is not imported, until then."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numoe.checkpoint.contents import float_columns, raw_columns
from numoe.checkpoint.tensor import Recipe, Tensor
from numoe.checkpoint.weight_types import BF16, F32, FLOATS, MXFP4, Q8_0, WeightType
from numoe.limits import divide_up


def _made(shape: tuple[int, ...], kind: WeightType, make: Callable[[int, range], Any], *sources: Tensor) -> Tensor:
    return Tensor(shape, kind, kind, (), Recipe(sources, make))


def mapped(vector: Tensor, function: Callable[[Any], Any]) -> Tensor:
    """Applies a function to a vector's values."""

    def make(index: int, columns: range) -> Any:
        return function(float_columns(vector, index, columns))

    return _made(vector.shape, F32, make, vector)


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Joins matrices of one shape and type, each of which is one expert's."""

    def make(index: int, columns: range) -> Any:
        return raw_columns(matrices[index], 0, columns)

    first = matrices[0]
    shape = (len(matrices), *first.shape)
    if any(matrix.recipe for matrix in matrices):
        return _made(shape, first.type, make, *matrices)
    return replace(first, shape=shape, extents=tuple(matrix.extents[0] for matrix in matrices))


def some_columns(tensor: Tensor, slices: Sequence[range]) -> Tensor:
    """Takes these columns of each matrix, bit for bit."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        sources = np.concatenate([np.arange(each.start, each.stop, each.step) for each in slices])[columns]
        span = raw_columns(tensor, index, range(sources.min(), sources.max() + 1))
        return span[sources - sources.min()]

    shape = (*tensor.shape[:-2], sum(map(len, slices)), tensor.shape[-1])
    return replace(_made(shape, tensor.type, make, tensor), held_as=tensor.held_as)


def columns_by_heads(tensor: Tensor, sizes: Sequence[int]) -> list[list[range]]:
    """A fused matrix has projections of these sizes for one head, and then for the next. Returns each one's columns."""
    head_starts = range(0, tensor.shape[-2], sum(sizes))
    projections = []
    offset = 0
    for size in sizes:
        projections.append([range(start + offset, start + offset + size) for start in head_starts])
        offset += size
    return projections


def transposed_heads(matrix: Tensor, heads: int) -> Tensor:
    """Turns [head * a, b] into [head * b, a]. Quantisation blocks do not survive that, so they become Q8_0's."""
    new_depth = matrix.shape[0] // heads
    head_columns = matrix.shape[1]

    def make(index: int, columns: range) -> Any:
        first_head = columns.start // head_columns
        end_head = divide_up(columns.stop, head_columns)
        values = float_columns(matrix, 0, range(first_head * new_depth, end_head * new_depth))
        turned = values.reshape(-1, new_depth, head_columns).swapaxes(1, 2).reshape(-1, new_depth)
        start = columns.start - first_head * head_columns
        return turned[start : start + len(columns)]

    made = _made((heads * head_columns, new_depth), F32, make, matrix)
    if matrix.held_as in FLOATS or new_depth % Q8_0.block_weights:
        return made
    return replace(made, held_as=Q8_0)


def transposed(tensor: Tensor) -> Tensor:
    """Turns floats from [expert, depth, columns] into [expert, columns, depth]."""
    count, depth, width = tensor.shape

    def make(index: int, columns: range) -> Any:
        values = raw_columns(tensor, index, range(depth)).view(f"<u{tensor.type.block_bytes}")
        return values[:, columns.start : columns.stop].T

    return _made((count, width, depth), tensor.type, make, tensor)


def every_other(matrix: Tensor, first: int) -> Tensor:
    """Takes every other value of each column."""

    def make(index: int, columns: range) -> Any:
        return float_columns(matrix, index, columns)[:, first::2]

    return _made((matrix.shape[0], matrix.shape[1] // 2), F32, make, matrix)


def from_fp8(codes: Tensor, scales: Tensor, scale_block: tuple[int, int]) -> Tensor:
    """Decodes E4M3 codes, which have a scale for each so many columns and inputs. BF16 keeps all their bits."""
    block_columns, block_inputs = scale_block
    depth = codes.shape[-1]

    def make(index: int, columns: range) -> Any:
        import numpy as np

        values = _e4m3_levels()[raw_columns(codes, index, columns)]
        factors = float_columns(scales, index, range(scales.shape[-2]))[np.array(columns) // block_columns]
        values *= factors.repeat(min(block_inputs, depth), axis=1)[:, :depth]
        bits = values.view(np.uint32)
        bits += 0x8000  # This rounds to the nearest BF16 value, which is then the upper half.
        return bits.view("<u2")[:, 1::2]

    return _made(codes.shape, BF16, make, codes, scales)


def _e4m3_levels() -> Any:
    import numpy as np

    code = np.arange(256)
    exponent = code >> 3 & 15
    fraction = (code & 7) / 8
    sign = np.where(code < 128, 1, -1)
    levels = sign * np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    levels[[0x7F, 0xFF]] = np.nan
    return levels.astype(np.float32)


def from_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Safetensors keep the scales apart, and pair neighbours in a byte. GGUF pairs weight i with weight i + 16."""
    count, width, blocks = scales.shape
    codes = Tensor.contiguous((count * width, 16 * blocks), codes.type, codes.extents[0])

    def make(index: int, columns: range) -> Any:
        import numpy as np

        own_columns = range(index * width + columns.start, index * width + columns.stop)
        pairs = raw_columns(codes, 0, own_columns).reshape(len(columns), blocks, 2, 8)
        first_half = pairs[:, :, 0]
        second_half = pairs[:, :, 1]
        out = np.empty((len(columns), blocks, MXFP4.block_bytes), np.uint8)
        out[..., 0] = raw_columns(scales, index, columns)
        out[..., 1::2] = (first_half & 0x0F) | (second_half << 4)
        out[..., 2::2] = (first_half >> 4) | (second_half & 0xF0)
        return out

    return _made((count, width, 32 * blocks), MXFP4, make, codes, scales)
