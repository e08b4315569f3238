"""What a GPU has done. Routing stays on the GPU, so its counts are fetched only when a report asks for them."""

from array import array
from collections import Counter
from collections.abc import Hashable

from numoe_worker.backends.gpu.device import Device
from numoe_worker.backends.gpu.ops import Memory

_COUNTER_RANGE = 1 << 32  # The GPU's counters have 32 bits, and wrap.


class Tally:
    def __init__(self, device: Device) -> None:
        self.events: Counter[str] = Counter()  # What the host counts.
        self.totals: dict[Hashable, list[int]] = {}  # What the GPU counts, as of the last refresh.
        self._device = device
        self._memories: dict[Hashable, Memory] = {}

    def counters(self, key: Hashable, count: int) -> Memory:
        """Returns the memory of `count` int32 counters, which kernels add to."""
        if key not in self._memories:
            self._memories[key] = self._device.allocate(4 * count)
            self.totals[key] = [0] * count
        return self._memories[key]

    def refresh(self) -> None:
        contents = self._device.read(list(self._memories.values()))
        for key, data in zip(self._memories, contents, strict=True):
            readings = array("I", data)  # The device's padding makes this longer than the totals.
            pairs = zip(self.totals[key], readings, strict=False)
            self.totals[key] = [total + (reading - total) % _COUNTER_RANGE for total, reading in pairs]
