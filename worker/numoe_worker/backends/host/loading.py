"""Fills matrices from a checkpoint's files, and converts them where that is asked for."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from numoe.checkpoint.contents import float_columns, raw_columns
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import F32
from numoe.platform.files import drop_from_cache, native_file
from numoe.platform.processes import allow_cpus
from numoe.platform.topology import unused_memory_on
from numoe_native import ffi, lib
from numoe_worker.backends.host.runtime import Runtime, check

BATCH_BYTES = 32 << 20  # This much is loaded between two reports of progress.
_CONVERTED_WEIGHTS = 1 << 21  # A thread converts this much of a matrix at a time, where the kernels cannot read it.

_Source = tuple[Any, ...]  # These are the fields of an NmSource.
_NO_FILE = -1


@dataclass(slots=True)
class TensorSlice:
    """Some columns and inputs of one of a tensor's matrices, and the matrix in memory that they fill."""

    tensor: Tensor
    index: int
    columns: range
    inputs: range
    target: Any  # This is an NmMatrix.
    size: int  # This is the target's size in bytes.

    @property
    def path(self) -> Path:
        return self.tensor.extents[self.index].path

    @property
    def offset(self) -> int:
        tensor = self.tensor
        first_column = tensor.extents[self.index].offset + self.columns.start * tensor.column_bytes
        return first_column + tensor.type.bytes_for(self.inputs.start)


def load_slices(runtime: Runtime, slices: Sequence[TensorSlice]) -> Iterator[int]:
    """Yields the bytes that each batch has filled."""
    drops_file = _is_short_of_memory(runtime, sum(each.size for each in slices))
    with ExitStack() as stack:

        @cache
        def opened(path: Path) -> IO[bytes]:
            return stack.enter_context(open(path, "rb", buffering=0))

        def source_in_file(each: TensorSlice) -> _Source:
            file = native_file(opened(each.path))
            return each.target, each.tensor.type.number, file, each.offset, each.tensor.column_bytes

        # This thread may be pinned to one CPU, which the pool's threads would otherwise inherit.
        pool = ThreadPoolExecutor(runtime.threads, initializer=allow_cpus, initargs=(runtime.cpus,))
        stack.enter_context(pool)
        for batch in _batches(slices):
            _fill(runtime, [source_in_file(each) for each in batch if not each.tensor.needs_numpy])
            _fill_through_numpy(runtime, pool, [each for each in batch if each.tensor.needs_numpy])
            for each in batch:
                if drops_file and not each.tensor.recipe:
                    drop_from_cache(opened(each.path), each.offset, len(each.columns) * each.tensor.column_bytes)
            yield sum(each.size for each in batch)


def _is_short_of_memory(runtime: Runtime, size: int) -> bool:
    """Says whether the worker's node cannot hold both the packed weights and the cached pages that they come from.

    A node that is full of cached pages gives no huge pages, and may refuse memory that is bound to it. Elsewhere the
    file stays cached, for the next start.
    """
    return runtime.numa_node is not None and unused_memory_on(runtime.numa_node) < 2 * size


def _batches(slices: Iterable[TensorSlice]) -> Iterator[list[TensorSlice]]:
    """Threads divide a batch by slices of like size, so a large slice is a batch of its own."""
    batch: list[TensorSlice] = []
    size = 0
    for each in slices:
        if size + each.size > BATCH_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(each)
        size += each.size
    yield batch


def _fill(runtime: Runtime, sources: Sequence[_Source]) -> None:
    check(lib.nm_load(runtime.handle, ffi.new("NmSource[]", sources), len(sources)))


def _fill_through_numpy(runtime: Runtime, pool: ThreadPoolExecutor, slices: Sequence[TensorSlice]) -> None:
    """Each thread prepares one chunk at a time, which bounds the memory that this takes."""
    chunks = [chunk for each in slices for chunk in _chunks_of(each)]
    for first in range(0, len(chunks), runtime.threads):
        _fill(runtime, list(pool.map(_source_in_memory, chunks[first : first + runtime.threads])))


def _chunks_of(whole: TensorSlice) -> Iterator[TensorSlice]:
    """Cuts a slice into runs of whole panels."""
    panels = max(1, _CONVERTED_WEIGHTS // whole.tensor.shape[-1] // lib.NM_PANEL)
    chunk_columns = panels * lib.NM_PANEL
    target = whole.target
    data = target.data
    for first in range(0, len(whole.columns), chunk_columns):
        columns = whole.columns[first : first + chunk_columns]
        matrix = ffi.new("NmMatrix *", (data, target.type, len(columns), target.depth, target.stride))
        size = len(columns) * target.stride if target.stride else lib.nm_matrix_bytes(matrix)
        yield TensorSlice(whole.tensor, whole.index, columns, whole.inputs, matrix[0], size)
        data += size


def _source_in_memory(chunk: TensorSlice) -> _Source:
    """A type that the kernels do not know goes through float32."""
    if chunk.tensor.needs_decoding:
        kind = F32
        values = float_columns(chunk.tensor, chunk.index, chunk.columns)
    else:
        kind = chunk.tensor.type
        values = raw_columns(chunk.tensor, chunk.index, chunk.columns)
    offset = kind.bytes_for(chunk.inputs.start)
    stride = kind.bytes_for(chunk.tensor.shape[-1])
    return chunk.target, kind.number, _NO_FILE, offset, stride, ffi.from_buffer("uint8_t[]", values.ravel())
