"""The memory that a worker needs, in bytes."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Usage:
    buffers: Counter[str] = field(default_factory=Counter)  # These are the weights, by buffer.
    page: int = 0  # Each page of the KV cache takes this much.
    compute: int = 0
    states: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.buffers + other.buffers,
            self.page + other.page,
            self.compute + other.compute,
            self.states + other.states,
        )

    def context(self, pages: int) -> int:
        return pages * self.page + self.states

    def need(self, pages: int) -> int:
        """Mapped weights are left out, because the system drops them when it must."""
        return self.buffers.total() - self.buffers["mapped"] + self.compute + self.context(pages)
