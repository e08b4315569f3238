"""Finds a place for each weight that a recording names, in the buffer that the plan says."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.files import map_file
from numoe.plan import Buffer, Share
from numoe_native import ffi, lib
from numoe_worker.backend import Matrix
from numoe_worker.cpu.loading import Piece, load_pieces, read_vector
from numoe_worker.cpu.memory import Arena
from numoe_worker.cpu.runtime import Runtime


class Weights:
    """`streamed` has the place in shared memory of each tensor that a GPU worker reads too."""

    def __init__(self, checkpoint: Checkpoint, buffer: Buffer = "packed", streamed: Mapping[str, Any] = {}) -> None:
        self.held: Counter[str] = Counter()  # bytes, by buffer
        self._checkpoint, self._buffer, self._streamed = checkpoint, buffer, streamed
        self._arena = Arena()
        self._pieces: list[Piece] = []
        self._placed: dict[object, Any] = {}
        self._files: dict[Path, Any] = {}

    @property
    def bytes_to_load(self) -> int:
        return sum(piece.size for piece in self._pieces)

    def matrix(self, matrix: Matrix) -> Any:
        if matrix not in self._placed:
            self._placed[matrix] = self._place(matrix.name, 0, matrix.columns, matrix.inputs)
        return self._placed[matrix]

    def vector(self, name: str) -> tuple[Any, int]:
        """Its floats and their number. Vectors are small, so it is read at once."""
        tensor = self._checkpoint.tensors[name]
        if name not in self._placed:
            self._placed[name] = self._arena.allocate(tensor.held_bytes, "float")
            ffi.memmove(self._placed[name], read_vector(name, tensor), tensor.held_bytes)
            self.held[self._buffer_for(name)] += tensor.held_bytes
        return self._placed[name], tensor.shape[0]

    def experts(self, gate: str, up: str, down: str, share: Share) -> Any:
        if share not in self._placed:
            experts = self._placed[share] = ffi.new("NmExpert[]", len(share.parts))
            for index, (expert, part) in enumerate(zip(experts, share.parts, strict=True)):
                if part:
                    expert.gate = self._place(gate, index, part, None)
                    expert.up = self._place(up, index, part, None)
                    expert.down = self._place(down, index, None, part)
        return self._placed[share]

    def load(self, runtime: Runtime) -> Iterator[int]:
        yield from load_pieces(runtime, self._pieces)
        self._pieces.clear()

    def _buffer_for(self, name: str) -> Buffer:
        tensor = self._checkpoint.tensors[name]
        return "packed" if self._buffer == "mapped" and tensor.type != tensor.held_as else self._buffer

    def _place(self, name: str, index: int, columns: range | None, inputs: range | None) -> Any:
        tensor, buffer = self._checkpoint.tensors[name], self._buffer_for(name)
        columns, inputs, kind = columns or range(tensor.shape[-2]), inputs or range(tensor.shape[-1]), tensor.held_as
        matrix = ffi.new("NmMatrix *", (ffi.NULL, kind.number, len(columns), len(inputs)))
        size = lib.nm_matrix_bytes(matrix) if buffer == "packed" else len(columns) * kind.bytes_for(len(inputs))
        piece = Piece(tensor, tensor.extents[index], columns, inputs, matrix[0], size)
        if buffer == "mapped":
            matrix.data, matrix.stride = self._mapped(piece.extent.path) + piece.offset, piece.stride
        elif name in self._streamed:
            matrix.stride = kind.bytes_for(tensor.shape[-1])
            before = (index * tensor.shape[-2] + columns.start) * matrix.stride + kind.bytes_for(inputs.start)
            matrix.data = self._streamed[name] + before
        else:
            matrix.data, matrix.stride = self._arena.allocate(size), 0 if buffer == "packed" else size // len(columns)
        self._pieces += [piece] if buffer != "mapped" else []
        self.held[buffer] += size
        return matrix[0]

    def _mapped(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = ffi.from_buffer("uint8_t[]", map_file(path))
        return self._files[path]
