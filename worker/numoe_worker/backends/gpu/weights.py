"""Weights in a GPU's memory. They keep the file's layout, and go there through a small staging area."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numoe.checkpoint import Checkpoint, Tensor
from numoe.errors import InputError
from numoe_native import ffi
from numoe_worker.backends.gpu.device import Device, filled
from numoe_worker.backends.gpu.ops import RUN_COLUMNS, Memory, Slab
from numoe_worker.backends.host.loading import BATCH_BYTES, Piece, Vectors, load_pieces
from numoe_worker.backends.host.memory import round_up
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import Matrix, Vector

_MOST_COLUMNS = 1 << 19  # of a slab, for the limit on a dispatch


@dataclass(frozen=True)
class _Load:
    """Matrices that lie one after another in a slab: some columns of each of some of a tensor's."""

    slab: Slab
    offset: int
    tensor: Tensor
    indices: Sequence[int]
    columns: range
    inputs: range

    @property
    def size(self) -> int:
        return len(self.indices) * len(self.columns) * self.slab.column_bytes


class DeviceWeights:
    def __init__(self, device: Device, checkpoint: Checkpoint) -> None:
        self.held = 0  # bytes
        self._device, self._tensors = device, checkpoint.tensors
        self._loads: list[_Load] = []
        self._slabs: dict[object, tuple[Slab, ...]] = {}
        self._reader, self._vectors = Vectors(checkpoint.tensors), dict[Vector, Memory]()

    @property
    def bytes_to_load(self) -> int:
        return sum(load.size for load in self._loads)

    def vector(self, vector: Vector | None) -> Memory:
        if vector and vector not in self._vectors:
            values = self._reader.read(vector)
            self._vectors[vector] = filled(self._device, values)
            self.held += 4 * len(values)
        return vector and self._vectors[vector]

    def biases(self, name: str, experts: Sequence[int]) -> Memory:
        size = self._tensors[name].shape[1]
        return self.vector(Vector(name, tuple(range(expert * size, (expert + 1) * size) for expert in experts)))

    def matrix(self, matrix: Matrix) -> tuple[Slab, ...]:
        if matrix not in self._slabs:
            tensor, slabs = self._tensors[matrix.name], []
            columns, inputs = matrix.columns or range(tensor.shape[0]), matrix.inputs or range(tensor.shape[1])
            size = tensor.held_as.bytes_for(len(inputs))
            room = min(_MOST_COLUMNS, room_for(self._device, matrix.name, size))
            for first, part in _cut(columns, room // RUN_COLUMNS * RUN_COLUMNS or room):
                slabs.append(Slab(self._allocate(len(part) * size), tensor.held_as, len(part), len(inputs), first))
                self._loads += [
                    _Load(slabs[-1], start * size, tensor, (0,), range(some[0], some[-1] + 1), inputs)
                    for start, some in _cut(part, _batch(size))
                ]
            self._slabs[matrix] = tuple(slabs)
        return self._slabs[matrix]

    def experts(self, name: str, held: tuple[int, ...]) -> tuple[Slab, ...]:
        """Their places are their order in `held`."""
        if (name, held) not in self._slabs:
            tensor, slabs = self._tensors[name], []
            count, (columns, depth) = tensor.matrices, tensor.shape[-2:]
            size = tensor.held_bytes // count
            room = min(count, room_for(self._device, name, size))
            for first, part in _cut(held, room):
                slabs.append(Slab(self._allocate(len(part) * size), tensor.held_as, columns, depth, first, room))
                self._loads += [
                    _Load(slabs[-1], start * size, tensor, some, range(columns), range(depth))
                    for start, some in _cut(part, _batch(size))
                ]
            self._slabs[name, held] = tuple(slabs)
        return self._slabs[name, held]

    def load(self, runtime: Runtime) -> Iterator[int]:
        staging = ffi.new("uint8_t[]", max((load.size for load in self._loads), default=0) + 4)
        for load in self._loads:
            pieces, size, slab = [], load.size // len(load.indices), load.slab
            for place, index in enumerate(load.indices):
                fields = (staging + place * size, slab.type.number, len(load.columns), slab.depth, slab.column_bytes)
                target = ffi.new("NmMatrix *", fields)[0]
                pieces.append(Piece(load.tensor, index, load.columns, load.inputs, target, size))
            done = sum(load_pieces(runtime, pieces))
            self._device.write(slab.memory, load.offset, memoryview(ffi.buffer(staging, round_up(done, 4))))
            self._device.finish()
            yield done
        self._loads.clear()

    def _allocate(self, size: int) -> Memory:
        self.held += size
        return self._device.allocate(size)


def room_for(device: Device, name: str, size: int) -> int:
    """How many things of this size one binding holds."""
    if size > device.largest:
        raise InputError(
            f"A part of {name} takes {size >> 20} MiB, but the GPU binds at most {device.largest >> 20} MiB at once. "
            "Lower -c, or keep that part on the CPU."
        )
    return device.largest // size


def _batch(size: int) -> int:
    """A multiple of 4, so that each batch starts on a word."""
    return max(1, BATCH_BYTES // (4 * size)) * 4


def _cut(items: Sequence[int], most: int) -> list[tuple[int, Sequence[int]]]:
    return [(first, items[first : first + most]) for first in range(0, len(items), most)]
