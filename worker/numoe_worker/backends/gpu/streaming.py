"""Streams experts to the GPU, for `no_host: false`.

The experts stay in the host's memory. The GPU has two buffers, so that it can run one block's experts while the next
block's arrive. A block's turn is its index among the streamed blocks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numoe.checkpoint.tensor import Checkpoint
from numoe.limits import GPU_WORD_BYTES, round_up
from numoe_native import ffi
from numoe_worker.backends.gpu.device import Device, WeightCopy
from numoe_worker.backends.gpu.ops import Memory, Slab
from numoe_worker.backends.gpu.weights import items_per_binding

_BUFFERS = 2


def buffer_of(turn: int) -> int:
    return turn % _BUFFERS


class Streamer:
    """`host` has each tensor's address. A buffer has the same layout, so an expert's place is its number."""

    def __init__(self, device: Device, checkpoint: Checkpoint, host: Mapping[str, Any]) -> None:
        self.sent_bytes = 0
        self._device = device
        self._tensors = checkpoint.tensors
        self._host = host
        self._turns: dict[tuple[str, ...], int] = {}
        self._copies_by_turn: list[list[WeightCopy]] = []
        self._memories: dict[tuple[int, str, int], Memory] = {}  # By buffer, projection and first expert.
        self._turn_in_buffer: dict[int, int] = {}

    def add(self, names: tuple[str, ...], experts: Sequence[int]) -> tuple[int, list[tuple[Slab, ...]]]:
        """Returns a block's turn, and each tensor's slabs. Blocks must be added in the order in which they run."""
        turn = self._turns.setdefault(names, len(self._turns))
        slabs_by_tensor = [self._slabs(name, buffer_of(turn)) for name in names]
        is_new = turn == len(self._copies_by_turn)
        if is_new:
            copies = []
            for name, slabs in zip(names, slabs_by_tensor, strict=True):
                for slab in slabs:
                    copies += self._copies_into(slab, name, experts)
            for copy in copies:
                self._device.pin(copy.data)
            self._copies_by_turn.append(copies)
        return turn, slabs_by_tensor

    def fetch(self, turn: int) -> None:
        """Starts to send a turn's experts, unless there is no such turn or its buffer holds them already."""
        buffer = buffer_of(turn)
        if turn >= len(self._copies_by_turn) or self._turn_in_buffer.get(buffer) == turn:
            return
        self._turn_in_buffer[buffer] = turn
        copies = self._copies_by_turn[turn]
        self._device.stream(buffer, copies)
        self.sent_bytes += sum(len(copy.data) for copy in copies)

    def _slabs(self, name: str, buffer: int) -> tuple[Slab, ...]:
        """Gate, up and down each have memory of their own, which is large enough for any block."""
        tensor = self._tensors[name]
        projection = _projection_of(name)
        count, columns, depth = tensor.shape
        same_projection = [other for other in self._host if _projection_of(other) == projection]
        expert_bytes = max(self._tensors[other].held_bytes for other in same_projection) // count
        capacity = min(count, items_per_binding(self._device, name, expert_bytes))
        slabs = []
        for first in range(0, count, capacity):
            key = (buffer, projection, first)
            if key not in self._memories:
                self._memories[key] = self._device.allocate(min(capacity, count - first) * expert_bytes)
            slabs.append(Slab(self._memories[key], tensor.held_as, columns, depth, first, capacity))
        return tuple(slabs)

    def _copies_into(self, slab: Slab, name: str, experts: Sequence[int]) -> list[WeightCopy]:
        """Returns a copy for each run of consecutive experts, widened to whole words."""
        expert_bytes = slab.columns * slab.column_bytes
        source = self._host[name] + slab.first * expert_bytes
        indices = [expert - slab.first for expert in experts if slab.first <= expert < slab.first + slab.capacity]
        copies = []
        for run in _consecutive_runs(indices):
            start = run.start * expert_bytes // GPU_WORD_BYTES * GPU_WORD_BYTES
            end = round_up(run.stop * expert_bytes, GPU_WORD_BYTES)
            data = memoryview(ffi.buffer(source + start, end - start))
            copies.append(WeightCopy(slab.memory, start, data))
        return copies


def _projection_of(name: str) -> str:
    """Returns "ffn_up_exps" for "blk.3.ffn_up_exps.weight"."""
    return name.split(".")[-2]


def _consecutive_runs(numbers: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
