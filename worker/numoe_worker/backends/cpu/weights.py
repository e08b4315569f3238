"""Finds a place for each weight that a recording names, in the buffer that the plan says."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.files import map_file
from numoe.plan import Buffer, Shard
from numoe_native import ffi, lib
from numoe_worker.backends.host.codebooks import give_to_kernels
from numoe_worker.backends.host.loading import Piece, Vectors, load_pieces
from numoe_worker.backends.host.memory import Arena, round_up
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import Experts, Matrix, Vector


class Weights:
    """`streamed` has the place in shared memory of each tensor that a GPU worker reads too."""

    def __init__(self, checkpoint: Checkpoint, buffer: Buffer = "packed", streamed: Mapping[str, Any] = {}) -> None:
        self.held: Counter[str] = Counter()  # bytes, by buffer
        self.matrices: list[Any] = []  # every NmMatrix that has a place
        self._checkpoint, self._buffer, self._streamed = checkpoint, buffer, streamed
        self._arena, self._vectors = Arena(), Vectors(checkpoint.tensors)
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

    def vector(self, vector: Vector | None) -> Any:
        """An array, with zeros after it to the end of a panel. Vectors are small, so it is read at once."""
        if vector and vector not in self._placed:
            values = self._vectors.read(vector)
            self._placed[vector] = self._arena.allocate(4 * round_up(len(values), lib.NM_PANEL), "float")[
                0 : len(values)
            ]
            ffi.memmove(self._placed[vector], values, 4 * len(values))
            self.held[self._buffer_for(vector.name)] += 4 * len(values)
        return self._placed[vector] if vector else ffi.NULL

    def experts(self, experts: Experts, shard: Shard) -> Any:
        if shard not in self._placed:
            (gate, up, down), held = experts.names, ffi.new("NmExpert[]", len(shard.parts))
            for index, (expert, part) in enumerate(zip(held, shard.parts, strict=True)):
                if part:
                    expert.gate, expert.up = (self._place(name, index, part, None) for name in (gate, up))
                    expert.down = self._place(down, index, None, part)
                if part and experts.biases:
                    expert.gate_bias, expert.up_bias = (self._bias(name, index, part) for name in experts.biases[:2])
                    expert.down_bias = ffi.NULL if part.start else self._bias(experts.biases[2], index, slice(None))
            self._placed[shard] = held
        return self._placed[shard]

    def load(self, runtime: Runtime) -> Iterator[int]:
        yield from load_pieces(runtime, self._pieces)
        self._pieces.clear()

    def _bias(self, name: str, index: int, part: range | slice) -> Any:
        size = self._checkpoint.tensors[name].shape[1]
        return self.vector(Vector(name, (range(index * size, (index + 1) * size)[part.start : part.stop],)))

    def _buffer_for(self, name: str) -> Buffer:
        return "packed" if self._buffer == "mapped" and not self._checkpoint.tensors[name].is_mappable else self._buffer

    def _place(self, name: str, index: int, columns: range | None, inputs: range | None) -> Any:
        tensor, buffer = self._checkpoint.tensors[name], self._buffer_for(name)
        columns, inputs, kind = columns or range(tensor.shape[-2]), inputs or range(tensor.shape[-1]), tensor.held_as
        give_to_kernels(kind)
        matrix = ffi.new("NmMatrix *", (ffi.NULL, kind.number, len(columns), len(inputs)))
        size = lib.nm_matrix_bytes(matrix) if buffer == "packed" else len(columns) * kind.bytes_for(len(inputs))
        piece = Piece(tensor, index, columns, inputs, matrix[0], size)
        if buffer == "mapped":
            matrix.data, matrix.stride = self._mapped(piece.path) + piece.offset, tensor.column_bytes
        elif name in self._streamed:
            matrix.stride = kind.bytes_for(tensor.shape[-1])
            before = (index * tensor.shape[-2] + columns.start) * matrix.stride + kind.bytes_for(inputs.start)
            matrix.data = self._streamed[name] + before
        else:
            matrix.data, matrix.stride = self._arena.allocate(size), 0 if buffer == "packed" else size // len(columns)
        self._pieces += [piece] if buffer != "mapped" else []
        self.held[buffer] += size
        self.matrices.append(matrix[0])
        return matrix[0]

    def _mapped(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = ffi.from_buffer("uint8_t[]", map_file(path))
        return self._files[path]
