"""Weights in a GPU's memory. They keep the file's layout, and go there through a small staging area."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.errors import InputError
from numoe.graph.rows import FLOAT_BYTES
from numoe.graph.weights import Matrix, Vector
from numoe.limits import GPU_WORD_BYTES, round_up
from numoe_native import ffi
from numoe_worker.backends.gpu.device import Device, filled
from numoe_worker.backends.gpu.ops import RUN_COLUMNS, Memory, Slab
from numoe_worker.backends.host.loading import BATCH_BYTES, TensorSlice, load_slices
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.vectors import VectorReader

_MAX_SLAB_COLUMNS = 1 << 19  # A wider slab would exceed the limit on a dispatch's size.


@dataclass(frozen=True)
class _Upload:
    """The same columns and inputs of some of a tensor's matrices. They lie one after another in the slab."""

    slab: Slab
    offset: int  # In bytes, within the slab.
    tensor: Tensor
    matrices: Sequence[int]
    columns: range
    inputs: range

    @property
    def matrix_bytes(self) -> int:
        return len(self.columns) * self.slab.column_bytes

    @property
    def size(self) -> int:
        return len(self.matrices) * self.matrix_bytes

    def slices_into(self, staging: Any) -> list[TensorSlice]:
        slab = self.slab
        slices = []
        for index, matrix in enumerate(self.matrices):
            data = staging + index * self.matrix_bytes
            fields = (data, slab.type.number, len(self.columns), slab.depth, slab.column_bytes)
            target = ffi.new("NmMatrix *", fields)[0]
            slices.append(TensorSlice(self.tensor, matrix, self.columns, self.inputs, target, self.matrix_bytes))
        return slices


class DeviceWeights:
    """Asking for a matrix reserves its memory, and `load` fills that later. Vectors are small, and go at once."""

    def __init__(self, device: Device, checkpoint: Checkpoint) -> None:
        self.held = 0  # In bytes.
        self._device = device
        self._tensors = checkpoint.tensors
        self._vector_reader = VectorReader(checkpoint)
        self._vectors: dict[Vector, Memory] = {}
        self._matrices: dict[Matrix, tuple[Slab, ...]] = {}
        self._experts: dict[tuple[str, tuple[int, ...]], tuple[Slab, ...]] = {}
        self._uploads: list[_Upload] = []

    @property
    def bytes_to_load(self) -> int:
        return sum(upload.size for upload in self._uploads)

    def vector(self, vector: Vector | None) -> Memory:
        if vector is None:
            return None
        if vector not in self._vectors:
            values = self._vector_reader.read(vector)
            self._vectors[vector] = filled(self._device, values)
            self.held += FLOAT_BYTES * len(values)
        return self._vectors[vector]

    def biases(self, name: str, experts: Sequence[int]) -> Memory:
        """Returns those experts' biases, one after another."""
        size = self._tensors[name].shape[1]
        spans = tuple(range(expert * size, (expert + 1) * size) for expert in experts)
        return self.vector(Vector(name, spans))

    def matrix(self, matrix: Matrix) -> tuple[Slab, ...]:
        if matrix not in self._matrices:
            self._matrices[matrix] = self._reserve_matrix(matrix)
        return self._matrices[matrix]

    def experts(self, name: str, held: tuple[int, ...]) -> tuple[Slab, ...]:
        """An expert's place in the slabs is its index in `held`."""
        if (name, held) not in self._experts:
            self._experts[name, held] = self._reserve_experts(name, held)
        return self._experts[name, held]

    def load(self, runtime: Runtime) -> Iterator[int]:
        """Fills all that has been reserved, and yields the size of each upload when it is done."""
        largest = max((upload.size for upload in self._uploads), default=0)
        staging = ffi.new("uint8_t[]", largest + GPU_WORD_BYTES)  # A write is rounded up to whole words.
        for upload in self._uploads:
            size = sum(load_slices(runtime, upload.slices_into(staging)))
            data = memoryview(ffi.buffer(staging, round_up(size, GPU_WORD_BYTES)))
            self._device.write(upload.slab.memory, upload.offset, data)
            self._device.finish()
            yield size
        self._uploads.clear()

    def _reserve_matrix(self, matrix: Matrix) -> tuple[Slab, ...]:
        tensor = self._tensors[matrix.name]
        columns = matrix.columns or range(tensor.shape[0])
        inputs = matrix.inputs or range(tensor.shape[1])
        column_bytes = tensor.held_as.bytes_for(len(inputs))
        capacity = min(_MAX_SLAB_COLUMNS, items_per_binding(self._device, matrix.name, column_bytes))
        if capacity >= RUN_COLUMNS:
            capacity -= capacity % RUN_COLUMNS
        slabs = []
        for first, slab_columns in _chunks(columns, capacity):
            memory = self._allocate(len(slab_columns) * column_bytes)
            slab = Slab(memory, tensor.held_as, len(slab_columns), len(inputs), first)
            slabs.append(slab)
            for start, batch in _chunks(slab_columns, _items_per_upload(column_bytes)):
                batch_columns = range(batch[0], batch[-1] + 1)
                self._uploads.append(_Upload(slab, start * column_bytes, tensor, (0,), batch_columns, inputs))
        return tuple(slabs)

    def _reserve_experts(self, name: str, held: tuple[int, ...]) -> tuple[Slab, ...]:
        tensor = self._tensors[name]
        columns, depth = tensor.shape[-2:]
        expert_bytes = tensor.held_bytes // tensor.matrices
        capacity = min(tensor.matrices, items_per_binding(self._device, name, expert_bytes))
        slabs = []
        for first, slab_experts in _chunks(held, capacity):
            memory = self._allocate(len(slab_experts) * expert_bytes)
            slab = Slab(memory, tensor.held_as, columns, depth, first, capacity)
            slabs.append(slab)
            for start, batch in _chunks(slab_experts, _items_per_upload(expert_bytes)):
                self._uploads.append(_Upload(slab, start * expert_bytes, tensor, batch, range(columns), range(depth)))
        return tuple(slabs)

    def _allocate(self, size: int) -> Memory:
        self.held += size
        return self._device.allocate(size)


def items_per_binding(device: Device, name: str, size: int) -> int:
    """Returns how many items of `size` bytes one binding holds, and refuses if it holds none."""
    if size > device.largest:
        raise InputError(
            f"A part of {name} takes {size >> 20} MiB, but the GPU binds at most {device.largest >> 20} MiB at once. "
            "Lower -c, or keep that part on the CPU."
        )
    return device.largest // size


def _items_per_upload(item_bytes: int) -> int:
    """Returns a multiple of a word's size, so that each upload starts on a word."""
    return max(1, BATCH_BYTES // (GPU_WORD_BYTES * item_bytes)) * GPU_WORD_BYTES


def _chunks(items: Sequence[int], size: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Yields up to `size` items at a time, each time with the index of the first."""
    for first in range(0, len(items), size):
        yield first, items[first : first + size]
