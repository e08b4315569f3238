"""What a GPU has done. Routing stays on the GPU, so its counts are fetched only when they are asked for."""

from array import array
from collections import Counter
from collections.abc import Hashable

from numoe_worker.backends.gpu.device import Device
from numoe_worker.backends.gpu.ops import Memory


class Tally:
    def __init__(self, device: Device) -> None:
        self.events: Counter[str] = Counter()
        self.totals: dict[Hashable, list[int]] = {}
        self._device = device
        self._memories: dict[Hashable, Memory] = {}

    def counters(self, key: Hashable, count: int) -> Memory:
        if key not in self._memories:
            self._memories[key], self.totals[key] = self._device.allocate(4 * count), [0] * count
        return self._memories[key]

    def refresh(self) -> None:
        """The GPU's counters have 32 bits, and wrap."""
        for key, data in zip(self._memories, self._device.read(list(self._memories.values())), strict=True):
            pairs = zip(self.totals[key], array("I", data), strict=False)
            self.totals[key] = [total + (now - total) % (1 << 32) for total, now in pairs]
