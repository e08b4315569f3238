"""What an executor asks of a backend. A backend records a graph's operations once, and they are replayed each step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from numoe.checkpoint.weight_types import F16, WeightType
from numoe.graph.builder import Graph
from numoe.graph.operations import Operation
from numoe.graph.parameters import Attention
from numoe.graph.rows import Rows
from numoe.plan import CacheItem
from numoe_worker.backends.host.caches import HeldCache
from numoe_worker.backends.host.recorder import HostRows
from numoe_worker.backends.host.runtime import Runtime

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply


@dataclass(frozen=True)
class CacheSettings:
    """The KV cache, and the recurrent states."""

    pages: int
    slots: int = 0
    key_type: WeightType = F16
    value_type: WeightType = F16
    is_precise: bool = False  # No weight is quantised, so a coarser attention would be the model's largest error.
    window_pages: int = 0  # With 0, layers that have a window use the same pages as the others.

    def kind_of(self, attention: Attention) -> CacheItem:
        return "window" if attention.window and self.window_pages else "page"

    def items_of(self, kind: CacheItem) -> int:
        return {"page": self.pages, "window": self.window_pages, "state": self.slots}[kind]


class Backend(Protocol):
    """A worker runs one graph at a time, or waits with no value of its own alive. So its graphs share buffers."""

    def start_graph(self, graph: Graph) -> Graph:
        """Returns the graph in the form that is to be recorded next, and assigns buffers to its values."""

    def record(self, operation: Operation) -> None:
        """This also sets memory aside for the operation's weights, which `load` fills."""

    def read_from_host(self, rows: Rows, host: HostRows) -> None:
        """Records that a value which is handed in lies in the host's memory."""

    def write_to_host(self, rows: Rows, host: HostRows) -> None: ...

    @property
    def bytes_to_load(self) -> int: ...

    def load(self, runtime: Runtime) -> Iterator[int]:
        """Yields the bytes of each batch of weights that it has loaded."""

    def memory(self) -> Counter[str]:
        """Returns the bytes of its weights by their buffer, and those of its caches as "context"."""

    def held_caches(self, runtime: Runtime) -> list[HeldCache]: ...

    def add_counters(self, report: "ReportReply") -> None: ...
