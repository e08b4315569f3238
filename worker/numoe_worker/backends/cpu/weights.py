"""Finds a place for each weight that a graph names, in the buffer that the plan says."""

import mmap
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import map_file
from numoe.checkpoint.tensor import Checkpoint
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.graph.weights import ExpertWeights, MappedTable, Matrix, Vector, Weight
from numoe.limits import round_up
from numoe.plan import Buffer
from numoe.platform.memory import expect_random_reads
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.expert_store import ExpertStore
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.backends.host.codebooks import give_to_kernels
from numoe_worker.backends.host.loading import TensorSlice, load_slices
from numoe_worker.backends.host.memory import CACHE_LINE_BYTES, Arena
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.vectors import VectorReader


class Weights:
    """`streamed` has the place in shared memory of each tensor that a GPU worker reads too.

    `memory` may hold an earlier plan's weights. Those are used again if they have the same `origin`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        buffer: Buffer = "packed",
        streamed: Mapping[str, Any] = {},
        memory: WeightMemory | None = None,
        origin: Hashable = None,
        resident_fraction: float = 1.0,
    ) -> None:
        self.store = ExpertStore(resident_fraction) if resident_fraction < 1 else None
        self.stored: dict[ExpertWeights, Any] = {}  # These are arrays of NmStoredExpert.
        self.held: Counter[str] = Counter()  # These are bytes, by buffer.
        self.matrices: list[Any] = []  # This has every NmMatrix that has a place.
        self.reader = VectorReader(checkpoint)
        self.tensors = checkpoint.tensors
        self._buffer = buffer
        self._streamed = streamed
        self._memory = memory or WeightMemory()
        self._origin = origin
        self._vector_arena = Arena()
        self._to_load: list[TensorSlice] = []
        self._placed: dict[Weight, Any] = {}
        self._mappings: dict[Path, mmap.mmap] = {}

    @property
    def bytes_to_load(self) -> int:
        return sum(each.size for each in self._to_load)

    def matrix(self, matrix: Matrix) -> Any:
        """Returns an NmMatrix."""
        if matrix not in self._placed:
            source = self._slice(matrix.name, 0, matrix.columns, matrix.inputs)
            self._place(matrix, [(matrix.name, source)])
            self._placed[matrix] = source.target
        return self._placed[matrix]

    def vector(self, vector: Vector | None) -> Any:
        """Returns an array of floats, with zeros after it to the end of a panel. It is small, and is read at once."""
        if vector is None:
            return ffi.NULL
        if vector not in self._placed:
            values = self.reader.read(vector)
            data = self._vector_arena.allocate(FLOAT_BYTES * stride_of(len(values)), "float")
            ffi.memmove(data, values, FLOAT_BYTES * len(values))
            self._placed[vector] = data[0 : len(values)]
            self.held[self._buffer_for(vector.name)] += FLOAT_BYTES * len(values)
        return self._placed[vector]

    def experts(self, weights: ExpertWeights) -> Any:
        """Returns an array of NmExpert."""
        if weights not in self._placed:
            self._placed[weights] = self._place_experts(weights)
        return self._placed[weights]

    def mapped_table(self, table: MappedTable) -> Any:
        """Returns an array of NmMatrix. Its rows are read in no order, so the system is told not to read ahead."""
        if table not in self._placed:
            parts = []
            for tensor in (self.tensors[name] for name in table.names):
                path, offset = tensor.extents[0]
                give_to_kernels(tensor.type)
                data = self._mapped(path) + offset
                expect_random_reads(self._mappings[path], offset, tensor.file_bytes)
                parts.append((data, tensor.type.number, *tensor.shape, tensor.column_bytes))
            self._placed[table] = ffi.new("NmMatrix[]", parts)
        return self._placed[table]

    def load(self, runtime: Runtime) -> Iterator[int]:
        if self.store:
            self.store.allocate()
            self.held["packed"] += self.store.size
        yield from load_slices(runtime, self._to_load)
        self._to_load.clear()

    def _place_experts(self, weights: ExpertWeights) -> Any:
        *inward, down = weights.names
        sources = {}
        for index, columns in enumerate(weights.slices):
            if columns:
                for name in inward:
                    sources[index, name] = self._slice(name, index, columns, None)
                sources[index, down] = self._slice(down, index, None, columns)
        store = self.store if len(self.tensors[down].shape) == 3 else None
        if not store:
            self._place(weights, [(name, source) for (_, name), source in sources.items()])

        experts = ffi.new("NmExpert[]", len(weights.slices))
        for index, columns in enumerate(weights.slices):
            if columns:
                expert = experts[index]
                expert.gate = sources[index, inward[0]].target
                if len(inward) > 1:
                    expert.up = sources[index, inward[1]].target
                expert.down = sources[index, down].target
                self._place_biases(expert, weights, index)
        if store:
            by_expert = {index: [sources[index, name] for name in weights.names] for index, _ in sources}
            self.stored[weights] = store.add_layer(experts, by_expert)
        return experts

    def _place_biases(self, expert: Any, weights: ExpertWeights, index: int) -> None:
        if not weights.biases:
            return
        columns = weights.slices[index]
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

    def _slice(self, name: str, index: int, columns: range | None, inputs: range | None) -> TensorSlice:
        """The slice's target has no data yet."""
        tensor = self.tensors[name]
        kind = tensor.held_as
        columns = columns or range(tensor.columns)
        inputs = inputs or range(tensor.shape[-1])
        give_to_kernels(kind)
        matrix = ffi.new("NmMatrix *", (ffi.NULL, kind.number, len(columns), len(inputs)))
        if self._buffer_for(name) == "packed":
            size = lib.nm_matrix_bytes(matrix)
        else:
            matrix.stride = kind.bytes_for(len(inputs))
            size = len(columns) * matrix.stride
        return TensorSlice(tensor, index, columns, inputs, matrix[0], size)

    def _place(self, weight: Weight, sources: list[tuple[str, TensorSlice]]) -> None:
        """Gives each target its data. Each source comes with its tensor's name."""
        private = []
        for name, source in sources:
            tensor = source.tensor
            target = source.target
            self.matrices.append(target)
            self.held[self._buffer_for(name)] += source.size
            if self._buffer_for(name) == "mapped":
                target.data = self._mapped(source.path) + source.offset
                target.stride = tensor.column_bytes
            elif name in self._streamed:
                target.stride = tensor.held_as.bytes_for(tensor.shape[-1])
                first_column = source.index * tensor.columns + source.columns.start
                offset = first_column * target.stride + tensor.held_as.bytes_for(source.inputs.start)
                target.data = self._streamed[name] + offset
                self._to_load.append(source)
            else:
                private.append(source)
        if private:
            self._place_together(weight, private)

    def _place_together(self, weight: Weight, sources: list[TensorSlice]) -> None:
        sizes = [round_up(source.size, CACHE_LINE_BYTES) for source in sources]
        data, is_filled = self._memory.place((self._origin, self._buffer, weight, len(sources)), sum(sizes))
        for source, size in zip(sources, sizes, strict=True):
            source.target.data = data
            data += size
        if not is_filled:
            self._to_load += sources

    def _mapped(self, path: Path) -> Any:
        if path not in self._mappings:
            self._mappings[path] = map_file(path)
        return ffi.cast("uint8_t *", ffi.from_buffer(self._mappings[path]))
