"""`no_host: false`: experts stay in the host's memory, and pass through two slots on the GPU, a block ahead."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from numoe.checkpoint import Checkpoint
from numoe_native import ffi
from numoe_worker.backends.gpu.device import Copy, Device
from numoe_worker.backends.gpu.ops import Memory, Slab
from numoe_worker.backends.gpu.weights import room_for
from numoe_worker.backends.host.memory import round_up

SLOTS = 2


class Streamer:
    """`host` has each tensor's place. A slot has the same layout, so an expert's place is its number."""

    def __init__(self, device: Device, checkpoint: Checkpoint, host: Mapping[str, Any]) -> None:
        self.sent_bytes = 0
        self._device, self._tensors, self._host = device, checkpoint.tensors, host
        self._turns: dict[tuple[str, ...], int] = {}
        self._copies: list[list[Copy]] = []
        self._memories: dict[tuple[int, str, int], Memory] = {}
        self._holding: list[int | None] = [None] * SLOTS

    def add(self, names: tuple[str, ...], experts: Sequence[int]) -> tuple[int, list[tuple[Slab, ...]]]:
        """Blocks must be added in the order in which they run. Returns this one's turn, and each tensor's slabs."""
        turn = self._turns.setdefault(names, len(self._turns))
        slabs = [self._slabs(name, turn % SLOTS) for name in names]
        if turn == len(self._copies):
            pairs = [(name, slab) for name, own in zip(names, slabs, strict=True) for slab in own]
            self._copies.append([copy for name, slab in pairs for copy in self._copies_for(name, slab, experts)])
            for *_, data in self._copies[turn]:
                self._device.pin(data)
        return turn, slabs

    def fetch(self, turn: int) -> None:
        """Does nothing if there is no such turn, or if its slot holds it already."""
        if turn < len(self._copies) and self._holding[turn % SLOTS] != turn:
            self._holding[turn % SLOTS] = turn
            self._device.stream(turn % SLOTS, self._copies[turn])
            self.sent_bytes += sum(len(data) for *_, data in self._copies[turn])

    def _slabs(self, name: str, slot: int) -> tuple[Slab, ...]:
        """Gate, up and down each have room for the largest of any block."""
        tensor, role = self._tensors[name], name.split(".")[-2]
        count, columns, depth = tensor.shape
        size = max(self._tensors[other].held_bytes for other in self._host if other.split(".")[-2] == role) // count
        room, slabs = min(count, room_for(self._device, name, size)), []
        for first in range(0, count, room):
            if (slot, role, first) not in self._memories:
                self._memories[slot, role, first] = self._device.allocate(min(room, count - first) * size)
            slabs.append(Slab(self._memories[slot, role, first], tensor.held_as, columns, depth, first, room))
        return tuple(slabs)

    def _copies_for(self, name: str, slab: Slab, experts: Sequence[int]) -> list[Copy]:
        """One for each run of experts, widened to whole words."""
        size, copies = slab.columns * slab.column_bytes, []
        places = [expert - slab.first for expert in experts if 0 <= expert - slab.first < slab.room]
        for _, pairs in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
            run = [place for _, place in pairs]
            start, end = run[0] * size // 4 * 4, round_up((run[-1] + 1) * size, 4)
            copies.append(
                (slab.memory, start, memoryview(ffi.buffer(self._host[name] + slab.first * size + start, end - start)))
            )
        return copies
