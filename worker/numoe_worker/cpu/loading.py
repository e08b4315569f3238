"""Fills matrices from a checkpoint's files, converting their type where that is asked for."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from numoe.checkpoint import Extent, Tensor
from numoe.checkpoint.files import map_file
from numoe.checkpoint.weight_types import BF16, F16, F32, FLOATS
from numoe.errors import InputError
from numoe_native import ffi, lib
from numoe_worker.cpu.runtime import Runtime, check

BATCH_BYTES = 32 << 20  # How much is loaded between two reports of progress.
_DECODED_COLUMNS = 32 * lib.NM_PANEL  # How much of a converted matrix is float32 at a time.


@dataclass(slots=True)
class Piece:
    """Some columns and inputs of one matrix in a file, and the matrix in memory that they fill."""

    tensor: Tensor
    extent: Extent
    columns: range
    inputs: range
    target: Any  # NmMatrix
    size: int

    @property
    def stride(self) -> int:
        return self.tensor.type.bytes_for(self.tensor.shape[-1])

    @property
    def offset(self) -> int:
        return self.extent.offset + self.columns.start * self.stride + self.tensor.type.bytes_for(self.inputs.start)

    @property
    def needs_decoding(self) -> bool:
        return self.tensor.type is not self.tensor.held_as and self.tensor.type not in FLOATS


def load_pieces(runtime: Runtime, pieces: Iterable[Piece]) -> Iterator[int]:
    """Yields the bytes that each batch has filled."""
    with ExitStack() as files:

        @cache
        def descriptor(path: Path) -> int:
            return files.enter_context(open(path, "rb", buffering=0)).fileno()

        for batch in _batches(pieces):
            plain = [p for p in batch if not p.needs_decoding]
            _read(
                runtime,
                [(p.target, p.tensor.type.number, descriptor(p.extent.path), p.offset, p.stride) for p in plain],
            )
            for piece in batch:
                if piece.needs_decoding:
                    _decode(runtime, piece, descriptor(piece.extent.path))
            yield sum(piece.size for piece in batch)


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


def read_vector(name: str, tensor: Tensor) -> bytes:
    """As float32."""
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


def _read(runtime: Runtime, sources: Sequence[tuple[Any, ...]]) -> None:
    check(lib.nm_load(runtime.handle, ffi.new("NmSource[]", sources), len(sources)))


def _decode(runtime: Runtime, piece: Piece, file: int) -> None:
    """A type that the kernels do not know goes through float32, by way of the gguf package."""
    import gguf
    import numpy as np

    kind, data = gguf.GGMLQuantizationType(piece.tensor.type.number), piece.target.data
    with open(os.memfd_create("decoded"), "wb", buffering=0) as decoded:
        for first in range(0, len(piece.columns), _DECODED_COLUMNS):
            columns = piece.columns[first : first + _DECODED_COLUMNS]
            raw = os.pread(file, len(columns) * piece.stride, piece.extent.offset + columns.start * piece.stride)
            if len(raw) < len(columns) * piece.stride:
                check(lib.NM_READ_FAILED)
            floats = gguf.dequantize(np.frombuffer(raw, np.uint8).reshape(len(columns), -1), kind)
            os.pwrite(decoded.fileno(), floats[:, piece.inputs.start : piece.inputs.stop].tobytes(), 0)
            part = ffi.new(
                "NmMatrix *", (data, piece.target.type, len(columns), len(piece.inputs), piece.target.stride)
            )
            _read(runtime, [(part[0], F32.number, decoded.fileno(), 0, F32.bytes_for(len(piece.inputs)))])
            data += len(columns) * part.stride or lib.nm_matrix_bytes(part)
