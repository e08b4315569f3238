"""Finds a place for each weight that a graph names, in the buffer that the plan says."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import map_file
from numoe.checkpoint.tensor import Checkpoint
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.graph.weights import ExpertWeights, Matrix, Vector, Weight
from numoe.plan import Buffer
from numoe_native import ffi, lib
from numoe_worker.backends.host.codebooks import give_to_kernels
from numoe_worker.backends.host.loading import TensorSlice, load_slices
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.vectors import VectorReader


class Weights:
    """`streamed` has the place in shared memory of each tensor that a GPU worker reads too."""

    def __init__(self, checkpoint: Checkpoint, buffer: Buffer = "packed", streamed: Mapping[str, Any] = {}) -> None:
        self.held: Counter[str] = Counter()  # These are bytes, by buffer.
        self.matrices: list[Any] = []  # This has every NmMatrix that has a place.
        self.reader = VectorReader(checkpoint)
        self.tensors = checkpoint.tensors
        self._buffer = buffer
        self._streamed = streamed
        self._arena = Arena()
        self._to_load: list[TensorSlice] = []
        self._placed: dict[Weight, Any] = {}
        self._files: dict[Path, Any] = {}

    @property
    def bytes_to_load(self) -> int:
        return sum(each.size for each in self._to_load)

    def matrix(self, matrix: Matrix) -> Any:
        """Returns an NmMatrix."""
        if matrix not in self._placed:
            self._placed[matrix] = self._place(matrix.name, 0, matrix.columns, matrix.inputs)
        return self._placed[matrix]

    def vector(self, vector: Vector | None) -> Any:
        """Returns an array of floats, with zeros after it to the end of a panel. It is small, and is read at once."""
        if vector is None:
            return ffi.NULL
        if vector not in self._placed:
            values = self.reader.read(vector)
            data = self._arena.allocate(FLOAT_BYTES * stride_of(len(values)), "float")
            ffi.memmove(data, values, FLOAT_BYTES * len(values))
            self._placed[vector] = data[0 : len(values)]
            self.held[self._buffer_for(vector.name)] += FLOAT_BYTES * len(values)
        return self._placed[vector]

    def experts(self, weights: ExpertWeights) -> Any:
        """Returns an array of NmExpert."""
        if weights not in self._placed:
            experts = ffi.new("NmExpert[]", len(weights.slices))
            for index, columns in enumerate(weights.slices):
                if columns:
                    self._place_expert(experts[index], weights, index)
            self._placed[weights] = experts
        return self._placed[weights]

    def load(self, runtime: Runtime) -> Iterator[int]:
        yield from load_slices(runtime, self._to_load)
        self._to_load.clear()

    def _place_expert(self, expert: Any, weights: ExpertWeights, index: int) -> None:
        columns = weights.slices[index]
        gate, up, down = weights.names
        expert.gate = self._place(gate, index, columns, None)
        expert.up = self._place(up, index, columns, None)
        expert.down = self._place(down, index, None, columns)
        if not weights.biases:
            return
        gate_bias, up_bias, down_bias = weights.biases
        expert.gate_bias = self._expert_bias(gate_bias, index, columns)
        expert.up_bias = self._expert_bias(up_bias, index, columns)
        if columns.start == 0:
            expert.down_bias = self._expert_bias(down_bias, index, range(expert.down.columns))

    def _expert_bias(self, name: str, index: int, columns: range) -> Any:
        start = index * self.tensors[name].shape[1]
        return self.vector(Vector(name, (range(start + columns.start, start + columns.stop),)))

    def _buffer_for(self, name: str) -> Buffer:
        if self._buffer == "mapped" and not self.tensors[name].is_mappable:
            return "packed"
        return self._buffer

    def _place(self, name: str, index: int, columns: range | None, inputs: range | None) -> Any:
        tensor = self.tensors[name]
        kind = tensor.held_as
        columns = columns or range(tensor.columns)
        inputs = inputs or range(tensor.shape[-1])
        buffer = self._buffer_for(name)
        give_to_kernels(kind)

        matrix = ffi.new("NmMatrix *", (ffi.NULL, kind.number, len(columns), len(inputs)))
        column_bytes = kind.bytes_for(len(inputs))
        size = lib.nm_matrix_bytes(matrix) if buffer == "packed" else len(columns) * column_bytes
        source = TensorSlice(tensor, index, columns, inputs, matrix[0], size)
        if buffer == "mapped":
            matrix.data = self._mapped(source.path) + source.offset
            matrix.stride = tensor.column_bytes
        elif name in self._streamed:
            matrix.stride = kind.bytes_for(tensor.shape[-1])
            first_column = index * tensor.columns + columns.start
            matrix.data = self._streamed[name] + first_column * matrix.stride + kind.bytes_for(inputs.start)
        else:
            matrix.data = self._arena.allocate(size)
            matrix.stride = 0 if buffer == "packed" else column_bytes

        if buffer != "mapped":
            self._to_load.append(source)
        self.held[buffer] += size
        self.matrices.append(matrix[0])
        return matrix[0]

    def _mapped(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = ffi.from_buffer("uint8_t[]", map_file(path))
        return self._files[path]
