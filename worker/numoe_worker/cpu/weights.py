"""Sets memory aside for each weight that a recording names, and then fills it."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from numoe.checkpoint import Checkpoint, Extent, Tensor
from numoe.checkpoint.files import map_file
from numoe.checkpoint.weight_types import BF16, F16, F32, FLOATS
from numoe.errors import InputError
from numoe.plan import Share
from numoe_native import ffi, lib
from numoe_worker.backend import Matrix
from numoe_worker.cpu.memory import Arena
from numoe_worker.cpu.runtime import Runtime, check

_BATCH_BYTES = 32 << 20  # How much is loaded between two reports of progress.
_DECODED_COLUMNS = 32 * lib.NM_PANEL  # How much of a converted matrix is float32 at a time.


@dataclass(slots=True)
class _Piece:
    """Some columns and inputs of one matrix in a file, and the packed matrix that they fill."""

    tensor: Tensor
    extent: Extent
    columns: range
    inputs: range
    packed: Any
    size: int

    @property
    def stride(self) -> int:
        return self.tensor.type.bytes_for(self.tensor.shape[-1])

    @property
    def needs_decoding(self) -> bool:
        return self.tensor.type is not self.tensor.held_as and self.tensor.type not in FLOATS


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.arena = Arena()
        self._checkpoint = checkpoint
        self._pieces: list[_Piece] = []
        self._matrices: dict[Matrix, Any] = {}

    def matrix(self, matrix: Matrix) -> Any:
        if matrix not in self._matrices:
            tensor = self._checkpoint.tensors[matrix.name]
            self._matrices[matrix] = self._reserve(tensor, 0, matrix.columns, matrix.inputs)
        return self._matrices[matrix]

    def vector(self, name: str) -> tuple[Any, int]:
        """Its floats and their number. Vectors are small, so it is read at once."""
        tensor = self._checkpoint.tensors[name]
        floats = self.arena.allocate(tensor.held_bytes, "float")
        ffi.memmove(floats, _read_vector(name, tensor), tensor.held_bytes)
        return floats, tensor.shape[0]

    def experts(self, gate: str, up: str, down: str, share: Share) -> Any:
        tensors, granule = self._checkpoint.tensors, self._checkpoint.granule(down)
        count, width, _ = tensors[gate].shape
        experts = ffi.new("NmExpert[]", count)
        for index, expert in enumerate(experts):
            if part := share.columns_of(index, width, granule):
                expert.gate = self._reserve(tensors[gate], index, part, None)
                expert.up = self._reserve(tensors[up], index, part, None)
                expert.down = self._reserve(tensors[down], index, None, part)
        return experts

    def load(self, runtime: Runtime) -> Iterator[int]:
        """Yields the bytes that each batch has filled."""
        with ExitStack() as files:

            @cache
            def descriptor(path: Path) -> int:
                return files.enter_context(open(path, "rb", buffering=0)).fileno()

            for batch in self._batches():
                _read(runtime, [_source(p, descriptor(p.extent.path)) for p in batch if not p.needs_decoding])
                for piece in batch:
                    if piece.needs_decoding:
                        _decode(runtime, piece, descriptor(piece.extent.path))
                yield sum(piece.size for piece in batch)
        self._pieces.clear()

    def _batches(self) -> Iterator[list[_Piece]]:
        """Threads share a batch out by pieces of like size, so a large piece is a batch of its own."""
        batch: list[_Piece] = []
        size = 0
        for piece in self._pieces:
            if size + piece.size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.size
        yield batch

    def _reserve(self, tensor: Tensor, index: int, columns: range | None, inputs: range | None) -> Any:
        columns, inputs = columns or range(tensor.shape[-2]), inputs or range(tensor.shape[-1])
        packed = ffi.new("NmMatrix *", (ffi.NULL, tensor.held_as.number, len(columns), len(inputs)))
        size = lib.nm_matrix_bytes(packed)
        packed.data = self.arena.allocate(size)
        self._pieces.append(_Piece(tensor, tensor.extents[index], columns, inputs, packed[0], size))
        return packed[0]


def _read_vector(name: str, tensor: Tensor) -> bytes:
    (extent,), (count,) = tensor.extents, tensor.shape
    with map_file(extent.path) as file:
        raw = file[extent.offset : extent.offset + tensor.file_bytes]
    if len(raw) < tensor.file_bytes:
        check(lib.NM_READ_FAILED)
    if tensor.type == BF16:
        return struct.pack(f"<{count}I", *(bits << 16 for bits in struct.unpack(f"<{count}H", raw)))
    if tensor.type == F16:
        return struct.pack(f"<{count}f", *struct.unpack(f"<{count}e", raw))
    if tensor.type != F32:
        raise InputError(f"{extent.path}: the norm {name} is {tensor.type.name}, but must be a float type.")
    return raw


def _source(piece: _Piece, file: int) -> tuple[Any, ...]:
    kind = piece.tensor.type
    offset = piece.extent.offset + piece.columns.start * piece.stride + kind.bytes_for(piece.inputs.start)
    return piece.packed, kind.number, file, offset, piece.stride


def _read(runtime: Runtime, sources: Sequence[tuple[Any, ...]]) -> None:
    check(lib.nm_load(runtime.handle, ffi.new("NmSource[]", sources), len(sources)))


def _decode(runtime: Runtime, piece: _Piece, file: int) -> None:
    """A type that the kernels do not know goes through float32, by way of the gguf package."""
    import gguf
    import numpy as np

    kind, data = gguf.GGMLQuantizationType(piece.tensor.type.number), piece.packed.data
    with open(os.memfd_create("decoded"), "wb", buffering=0) as decoded:
        for first in range(0, len(piece.columns), _DECODED_COLUMNS):
            columns = piece.columns[first : first + _DECODED_COLUMNS]
            raw = os.pread(file, len(columns) * piece.stride, piece.extent.offset + columns.start * piece.stride)
            if len(raw) < len(columns) * piece.stride:
                check(lib.NM_READ_FAILED)
            floats = gguf.dequantize(np.frombuffer(raw, np.uint8).reshape(len(columns), -1), kind)
            os.pwrite(decoded.fileno(), floats[:, piece.inputs.start : piece.inputs.stop].tobytes(), 0)
            part = ffi.new("NmMatrix *", (data, piece.packed.type, len(columns), len(piece.inputs)))
            _read(runtime, [(part[0], F32.number, decoded.fileno(), 0, F32.bytes_for(len(piece.inputs)))])
            data += lib.nm_matrix_bytes(part)
