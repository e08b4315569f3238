"""Tensors that are made from others while loading. Nothing is read until then."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numoe.checkpoint.contents import float_columns, raw_columns
from numoe.checkpoint.model import Recipe, Tensor
from numoe.checkpoint.weight_types import BF16, F32, FLOATS, MXFP4, Q8_0, WeightType


def _made(shape: tuple[int, ...], kind: WeightType, make: Callable[[int, range], Any], *sources: Tensor) -> Tensor:
    return Tensor(shape, kind, kind, (), Recipe(sources, make))


def mapped(vector: Tensor, function: Callable[[Any], Any]) -> Tensor:
    return _made(vector.shape, F32, lambda index, columns: function(float_columns(vector, index, columns)), vector)


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """They are alike, and each is one expert's."""
    first, shape = matrices[0], (len(matrices), *matrices[0].shape)
    if not any(matrix.recipe for matrix in matrices):
        return replace(first, shape=shape, extents=tuple(matrix.extents[0] for matrix in matrices))
    return _made(shape, first.type, lambda index, columns: raw_columns(matrices[index], 0, columns), *matrices)


def some_columns(tensor: Tensor, runs: Sequence[range]) -> Tensor:
    """These of each matrix, bit for bit."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        wanted = np.concatenate([np.arange(run.start, run.stop, run.step) for run in runs])[columns]
        return raw_columns(tensor, index, range(wanted.min(), wanted.max() + 1))[wanted - wanted.min()]

    made = _made((*tensor.shape[:-2], sum(map(len, runs)), tensor.shape[-1]), tensor.type, make, tensor)
    return replace(made, held_as=tensor.held_as)


def by_heads(tensor: Tensor, sizes: Sequence[int]) -> list[list[range]]:
    """For a matrix that has parts of these sizes for one head, then for the next: each part's columns."""
    starts, heads = itertools.accumulate(sizes, initial=0), range(0, tensor.shape[-2], sum(sizes))
    return [[range(at + start, at + start + size) for at in heads] for start, size in zip(starts, sizes, strict=False)]


def transposed_heads(matrix: Tensor, heads: int) -> Tensor:
    """From [head * a, b] to [head * b, a]. Blocks do not survive that, so a quantised matrix is held as Q8_0."""
    depth, own = matrix.shape[0] // heads, matrix.shape[1]

    def make(index: int, columns: range) -> Any:
        first, end = columns.start // own, -(-columns.stop // own)
        values = float_columns(matrix, 0, range(first * depth, end * depth)).reshape(-1, depth, own)
        return values.swapaxes(1, 2).reshape(-1, depth)[columns.start - first * own :][: len(columns)]

    made = _made((heads * own, depth), F32, make, matrix)
    return made if matrix.held_as in FLOATS or depth % Q8_0.block_weights else replace(made, held_as=Q8_0)


def transposed(tensor: Tensor) -> Tensor:
    """Of floats: from [expert, depth, columns] to [expert, columns, depth]."""
    count, depth, width = tensor.shape

    def make(index: int, columns: range) -> Any:
        values = raw_columns(tensor, index, range(depth)).view(f"<u{tensor.type.block_bytes}")
        return values[:, columns.start : columns.stop].T

    return _made((count, width, depth), tensor.type, make, tensor)


def every_other(tensor: Tensor, first: int) -> Tensor:
    """Of the values of a matrix's columns."""
    shape = (tensor.shape[0], tensor.shape[1] // 2)
    return _made(shape, F32, lambda index, columns: float_columns(tensor, index, columns)[:, first::2], tensor)


def from_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """E4M3 codes, with a scale for each block of columns and inputs. BF16 keeps more bits than they have."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        code = np.arange(256)
        exponent, fraction = code >> 3 & 15, (code & 7) / 8
        levels = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7) * np.where(code < 128, 1, -1)
        levels[[0x7F, 0xFF]] = np.nan
        values = levels.astype(np.float32)[raw_columns(codes, index, columns)]
        factors = float_columns(scales, index, range(scales.shape[-2]))[np.array(columns) // block[0]]
        values *= factors.repeat(min(block[1], codes.shape[-1]), axis=1)[:, : codes.shape[-1]]
        bits = values.view(np.uint32)
        bits += 0x8000
        return bits.view("<u2")[:, 1::2]

    return _made(codes.shape, BF16, make, codes, scales)


def from_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Safetensors keep the scales apart, and pair neighbours in a byte. GGUF pairs weight i with weight i + 16."""
    count, width, blocks = scales.shape
    codes = Tensor.contiguous((count * width, 16 * blocks), codes.type, codes.extents[0])

    def make(index: int, columns: range) -> Any:
        import numpy as np

        own = range(index * width + columns.start, index * width + columns.stop)
        pairs = raw_columns(codes, 0, own).reshape(len(columns), blocks, 2, 8)
        out = np.empty((len(columns), blocks, MXFP4.block_bytes), np.uint8)
        out[..., 0] = raw_columns(scales, index, columns)
        out[..., 1::2] = pairs[:, :, 0] & 15 | pairs[:, :, 1] << 4
        out[..., 2::2] = pairs[:, :, 0] >> 4 | pairs[:, :, 1] & 240
        return out

    return _made((count, width, 32 * blocks), MXFP4, make, codes, scales)
