"""Tensors that are made from others while loading. Nothing is read, and numpy is not imported, until then."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numoe.checkpoint.contents import decoded, float_columns, raw_columns
from numoe.checkpoint.tensor import Recipe, Tensor
from numoe.checkpoint.weight_types import F32, FLOATS, Q8_0, WeightType
from numoe.limits import divide_up

_BAND_VALUES = 256  # Every type's quantisation blocks divide this.
_COLUMNS_AT_ONCE = 512


def made(shape: tuple[int, ...], kind: WeightType, make: Callable[[int, range], Any], *sources: Tensor) -> Tensor:
    return Tensor(shape, kind, kind, (), Recipe(sources, make))


def as_q8_0_if_possible(tensor: Tensor) -> Tensor:
    """Has a worker hold the tensor as Q8_0, unless its columns are not whole quantisation blocks."""
    if tensor.shape[-1] % Q8_0.block_weights:
        return tensor
    return replace(tensor, held_as=Q8_0)


def flattened(tensor: Tensor) -> Tensor:
    """Puts the columns of all a tensor's matrices into one."""
    if not tensor.recipe or len(tensor.shape) < 3:
        return tensor.as_matrix()
    width = tensor.columns

    def make(index: int, columns: range) -> Any:
        import numpy as np

        matrices = range(columns.start // width, divide_up(columns.stop, width))
        whole = np.concatenate([raw_columns(tensor, matrix, range(width)) for matrix in matrices])
        return whole[np.array(columns) - matrices.start * width]

    shape = (tensor.matrices * width, tensor.shape[-1])
    return replace(made(shape, tensor.type, make, tensor), held_as=tensor.held_as)


def mapped(vector: Tensor, function: Callable[[Any], Any]) -> Tensor:
    """Applies a function to a vector's values."""

    def make(index: int, columns: range) -> Any:
        return function(float_columns(vector, index, columns))

    return made(vector.shape, F32, make, vector)


def scaled_columns(matrix: Tensor, factors: Tensor, run_lengths: Sequence[int]) -> Tensor:
    """Multiplies each run of a matrix's columns by one value of a vector."""

    def make(index: int, columns: range) -> Any:
        of_columns = float_columns(factors, 0, range(1))[0].repeat(run_lengths)
        return float_columns(matrix, index, columns) * of_columns[columns, None]

    return made(matrix.shape, F32, make, matrix, factors)


def joined(matrices: Sequence[Tensor]) -> Tensor:
    """Puts the columns of small matrices of one depth one after another."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        return np.concatenate([float_columns(matrix, 0, range(matrix.columns)) for matrix in matrices])[columns]

    return made((sum(matrix.columns for matrix in matrices), matrices[0].shape[-1]), F32, make, *matrices)


def joined_vectors(vectors: Sequence[Tensor]) -> Tensor:
    def make(index: int, columns: range) -> Any:
        import numpy as np

        return np.concatenate([float_columns(vector, 0, range(1)) for vector in vectors], axis=1)

    return made((sum(vector.shape[0] for vector in vectors),), F32, make, *vectors)


def pieces(tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Cuts each matrix into runs of columns. Those of a stored tensor are still read straight from its file."""
    runs = [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    if tensor.recipe:
        return [some_columns(tensor, [run]) for run in runs]
    return [tensor.stored_columns(run) for run in runs]


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Joins matrices of one shape and type, each of which is one expert's."""

    def make(index: int, columns: range) -> Any:
        return raw_columns(matrices[index], 0, columns)

    first = matrices[0]
    shape = (len(matrices), *first.shape)
    if any(matrix.recipe for matrix in matrices):
        return made(shape, first.type, make, *matrices)
    return replace(first, shape=shape, extents=tuple(matrix.extents[0] for matrix in matrices))


def some_columns(tensor: Tensor, slices: Sequence[range]) -> Tensor:
    """Takes these columns of each matrix, bit for bit."""

    def make(index: int, columns: range) -> Any:
        import numpy as np

        sources = np.concatenate([np.arange(each.start, each.stop, each.step) for each in slices])[columns]
        span = raw_columns(tensor, index, range(sources.min(), sources.max() + 1))
        return span[sources - sources.min()]

    shape = (*tensor.shape[:-2], sum(map(len, slices)), tensor.shape[-1])
    return replace(made(shape, tensor.type, make, tensor), held_as=tensor.held_as)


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
        swapped = values.reshape(-1, new_depth, head_columns).swapaxes(1, 2).reshape(-1, new_depth)
        start = columns.start - first_head * head_columns
        return swapped[start : start + len(columns)]

    result = made((heads * head_columns, new_depth), F32, make, matrix)
    return result if matrix.held_as in FLOATS else as_q8_0_if_possible(result)


def transposed_table(table: Tensor, taken_columns: range) -> Tensor:
    """Transposes very many columns of a matrix. Quantisation blocks become Q8_0's.

    The result is made in bands of `_BAND_VALUES` columns. A band costs a pass over the table, so it is kept until all
    of its columns have been taken.
    """
    count = len(taken_columns)
    depth = table.shape[1]
    lock = threading.Lock()
    bands: dict[int, Any] = {}
    taken: Counter[int] = Counter()

    def take_from_band(band: int, columns: range) -> Any:
        values = range(depth)[band * _BAND_VALUES : (band + 1) * _BAND_VALUES]
        if band not in bands:
            bands[band] = _transposed_band(table, taken_columns, values)
        wanted = bands[band][max(0, columns.start - values.start) : columns.stop - values.start]
        taken[band] += len(wanted)
        if taken[band] >= len(values):
            del bands[band], taken[band]
        return wanted

    def make(index: int, columns: range) -> Any:
        import numpy as np

        with lock:
            numbers = range(columns.start // _BAND_VALUES, divide_up(columns.stop, _BAND_VALUES))
            return np.concatenate([take_from_band(band, columns) for band in numbers])

    result = made((depth, count), F32, make, table)
    if table.held_as in FLOATS:
        return replace(result, held_as=table.held_as)
    return as_q8_0_if_possible(result)


def _transposed_band(table: Tensor, columns: range, values: range) -> Any:
    import numpy as np

    in_column = slice(table.type.bytes_for(values.start), table.type.bytes_for(values.stop))
    band = np.empty((len(values), len(columns)), np.float32)
    for first in range(0, len(columns), _COLUMNS_AT_ONCE):
        some = slice(first, first + _COLUMNS_AT_ONCE)
        band[:, some] = decoded(raw_columns(table, 0, columns[some])[:, in_column], table.type).T
    return band


def transposed(tensor: Tensor) -> Tensor:
    """Turns floats from [expert, depth, columns] into [expert, columns, depth]."""
    count, depth, width = tensor.shape

    def make(index: int, columns: range) -> Any:
        values = raw_columns(tensor, index, range(depth)).view(f"<u{tensor.type.block_bytes}")
        return values[:, columns.start : columns.stop].T

    return made((count, width, depth), tensor.type, make, tensor)


def every_other(matrix: Tensor, first: int) -> Tensor:
    """Takes every other value of each column."""

    def make(index: int, columns: range) -> Any:
        return float_columns(matrix, index, columns)[:, first::2]

    return made((matrix.shape[0], matrix.shape[1] // 2), F32, make, matrix)
