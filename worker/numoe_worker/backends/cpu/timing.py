"""Times products with packed matrices, on a runtime's own threads."""

import itertools
from collections.abc import Sequence
from typing import Any

from numoe.checkpoint.weight_types import WeightType
from numoe.graph.rows import stride_of
from numoe_native import ffi, lib
from numoe_worker.backends.host.codebooks import give_to_kernels
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.runtime import Runtime, check

_ORDINARY_BYTE = b"\x3c"  # Bytes like this make an ordinary number in every type.


def made_up_matrices(arena: Arena, kind: WeightType, count: int, columns: int, depth: int) -> list[Any]:
    """Stands in for a model's weights. They live as long as the arena does."""
    give_to_kernels(kind)
    matrices = [ffi.new("NmMatrix *", (ffi.NULL, kind.number, columns, depth))[0] for _ in range(count)]
    content = _ORDINARY_BYTE * lib.nm_matrix_bytes(ffi.addressof(matrices[0]))
    for matrix in matrices:
        matrix.data = arena.allocate(len(content))
        ffi.memmove(matrix.data, content, len(content))
    return matrices


class ProductTimer:
    """Each timing takes the next few of the matrices, so that their weights come from memory, as a model's do.

    The matrices have one depth. Of each, it takes the first `columns` columns at most.
    """

    def __init__(self, runtime: Runtime, matrices: Sequence[Any], columns: int, most_rows: int) -> None:
        self._runtime = runtime
        self._matrices = itertools.cycle(matrices)
        self._columns = min(columns, max(matrix.columns for matrix in matrices))
        self._depth = matrices[0].depth
        self._row_count = ffi.new("int32_t *")
        self._input = ffi.new("float[]", most_rows * stride_of(self._depth))
        ffi.buffer(self._input)[:] = _ORDINARY_BYTE * ffi.sizeof(self._input)
        # One more block keeps the rows from falling into the same sets of the cache.
        self._output_stride = stride_of(self._columns) + lib.NM_BLOCK
        self._outputs = [ffi.new("float[]", most_rows * self._output_stride) for _ in range(lib.NM_MAX_PROJECTIONS)]

    def rate(self, rows: int, matrix_count: int = lib.NM_MAX_PROJECTIONS) -> float:
        """Multiply-adds a second, in one operation."""
        self._row_count[0] = rows
        operation = ffi.new("NmProject *", {"count": matrix_count, "heads": 1})
        setattr(operation, "in", (self._input, self._row_count, self._depth, stride_of(self._depth)))
        for index, matrix in enumerate(itertools.islice(self._matrices, matrix_count)):
            columns = min(matrix.columns, self._columns)
            operation.matrices[index] = (matrix.data, matrix.type, columns, matrix.depth, matrix.stride)
            operation.outs[index] = (self._outputs[index], self._row_count, columns, self._output_stride)
        counter = ffi.new("NmCounter *")
        operations = ffi.new("NmOp[]", [(lib.NM_PROJECT, operation, counter)])
        check(lib.nm_run(self._runtime.handle, ffi.new("NmProgram *", (operations, 1))))
        return float((counter.vector_macs + counter.tile_macs) * 1e9 / counter.nanoseconds)
