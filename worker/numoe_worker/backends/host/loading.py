"""Fills matrices and vectors from a checkpoint's files, converting them where that is asked for."""

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from numoe.checkpoint import Tensor
from numoe.checkpoint.contents import all_floats, float_columns, raw_columns
from numoe.checkpoint.weight_types import F32, FLOATS
from numoe_native import ffi, lib
from numoe_worker.backends.host.runtime import Runtime, check
from numoe_worker.backends.protocol import Vector

BATCH_BYTES = 32 << 20  # How much is loaded between two reports of progress.
_MADE_WEIGHTS = 1 << 21  # How much of a matrix one thread makes at a time, where the kernels cannot read it.


@dataclass(slots=True)
class Piece:
    """Some columns and inputs of one of a tensor's matrices, and the matrix in memory that they fill."""

    tensor: Tensor
    index: int
    columns: range
    inputs: range
    target: Any  # NmMatrix
    size: int

    @property
    def path(self) -> Path:
        return self.tensor.extents[self.index].path

    @property
    def offset(self) -> int:
        start, tensor = self.tensor.extents[self.index].offset, self.tensor
        return start + self.columns.start * tensor.column_bytes + tensor.type.bytes_for(self.inputs.start)

    @property
    def needs_decoding(self) -> bool:
        return self.tensor.type != self.tensor.held_as and self.tensor.type not in FLOATS

    @property
    def is_made(self) -> bool:
        return self.needs_decoding or bool(self.tensor.recipe)


def load_pieces(runtime: Runtime, pieces: Iterable[Piece]) -> Iterator[int]:
    """Yields the bytes that each batch has filled."""
    with ExitStack() as stack:

        @cache
        def descriptor(path: Path) -> int:
            return stack.enter_context(open(path, "rb", buffering=0)).fileno()

        makers = stack.enter_context(ThreadPoolExecutor(runtime.threads, initializer=partial(_unpin, runtime.cpus)))
        for batch in _batches(pieces):
            plain = [p for p in batch if not p.is_made]
            _read(
                runtime,
                [(p.target, p.tensor.type.number, descriptor(p.path), p.offset, p.tensor.column_bytes) for p in plain],
            )
            parts = [part for piece in batch if piece.is_made for part in _parts_of(piece)]
            for first in range(0, len(parts), runtime.threads):
                _read(runtime, list(makers.map(_made, parts[first : first + runtime.threads])))
            yield sum(piece.size for piece in batch)


class Vectors:
    """Reads them as float32."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._whole = lru_cache(4)(lambda name: all_floats(tensors[name]))

    def read(self, vector: Vector) -> "array[float]":
        whole, values = self._whole(vector.name), array("f")
        for part in vector.parts or [range(len(whole))]:
            values += whole[part.start : part.stop : part.step]
        return values


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Threads share a batch out by pieces of like size, so a large piece is a batch of its own."""
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        if size + piece.size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.size
    yield batch


def _read(runtime: Runtime, sources: Sequence[tuple[Any, ...]]) -> None:
    check(lib.nm_load(runtime.handle, ffi.new("NmSource[]", sources), len(sources)))


def _unpin(cpus: Sequence[int]) -> None:
    """A new thread has the one CPU of the thread that starts it."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)


def _parts_of(piece: Piece) -> Iterator[Piece]:
    most, whole = (_MADE_WEIGHTS // piece.tensor.shape[-1] // lib.NM_PANEL or 1) * lib.NM_PANEL, piece.target
    data = whole.data
    for first in range(0, len(piece.columns), most):
        columns = piece.columns[first : first + most]
        part = ffi.new("NmMatrix *", (data, whole.type, len(columns), whole.depth, whole.stride))
        yield Piece(piece.tensor, piece.index, columns, piece.inputs, part[0], 0)
        data += len(columns) * whole.stride or lib.nm_matrix_bytes(part)


def _made(piece: Piece) -> tuple[Any, ...]:
    """An NmSource in memory. A type that the kernels do not know goes through float32."""
    kind, read = (F32, float_columns) if piece.needs_decoding else (piece.tensor.type, raw_columns)
    data = ffi.from_buffer("uint8_t[]", read(piece.tensor, piece.index, piece.columns).ravel())
    stride = kind.bytes_for(piece.tensor.shape[-1])
    return piece.target, kind.number, -1, kind.bytes_for(piece.inputs.start), stride, data
