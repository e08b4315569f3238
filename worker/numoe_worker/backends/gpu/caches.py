"""What a GPU worker keeps of each sequence: pages of keys, values and entries, and slots of states and histories."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from numoe.graph import operations
from numoe.graph.parameters import Entries, History
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.limits import PAGE_TOKENS, PANEL_COLUMNS
from numoe.plan import CacheItem
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.device import Device
from numoe_worker.backends.gpu.player import Player
from numoe_worker.backends.gpu.weights import items_per_binding
from numoe_worker.backends.host.caches import HeldCache, Spans, page_spans, state_spans, whole_spans
from numoe_worker.backends.protocol import CacheSettings


class _Array(NamedTuple):
    """Some of one layer's pages or slots, which are its items."""

    kind: CacheItem
    memory: ops.Memory
    item_bytes: int
    find_spans: Callable[[], Spans]


class DeviceCaches:
    """The first call for a name allocates its memory."""

    def __init__(self, device: Device, settings: CacheSettings) -> None:
        self.allocated = 0
        self._device = device
        self._settings = settings
        self._arrays: dict[str, _Array] = {}

    def kv(self, op: operations.Attend) -> list[ops.Cache]:
        """Each entry has as many KV heads as one binding holds. A value has as much room as a key."""
        settings = self._settings
        kind = settings.kind_of(op.attention)
        types = {"keys": settings.key_type, "values": settings.value_type} if op.values else {"keys": settings.key_type}
        blocks = PAGE_TOKENS * stride_of(op.attention.head_size) // PANEL_COLUMNS
        head_bytes = {half: blocks * ops.cached_block_bytes(types[half]) for half in types}
        largest_head = settings.items_of(kind) * max(head_bytes.values())
        heads_per_binding = items_per_binding(self._device, "the KV cache", largest_head)

        caches = []
        for first in range(0, op.kv_heads, heads_per_binding):
            heads = range(first, min(op.kv_heads, first + heads_per_binding))
            memories = {}
            for half in types:
                name = f"{op.cache} gpu {half}"
                page_bytes = len(heads) * head_bytes[half]
                spans = partial(
                    page_spans, name, op.attention.first_kv_head + first, len(heads), page_bytes, PAGE_TOKENS
                )
                memories[half] = self._array(f"{name} {first}", kind, page_bytes, spans)
            last = "values" if op.values else "keys"
            caches.append(ops.Cache(memories["keys"], memories[last], heads, types["keys"], types[last]))
        return caches

    def entries(self, entries: Entries) -> ops.Memory:
        return self._whole(entries.name, "page", entries.page_bytes)

    def history(self, history: History, stride: int) -> ops.Memory:
        return self._whole(history.name, "state", FLOAT_BYTES * history.rows * stride)

    def states(self, op: operations.Recur) -> ops.Memory:
        slot_bytes = FLOAT_BYTES * ops.slot_floats(op.recurrence.heads, stride_of(op.x.width))
        return self._array(op.cache, "state", slot_bytes, partial(state_spans, f"{op.cache} gpu", op, ops.RING_ROWS))

    def held(self, player: Player) -> list[HeldCache]:
        return [
            HeldCache(
                kind, item_bytes, find_spans(), partial(player.read_range, memory), partial(player.write_range, memory)
            )
            for kind, memory, item_bytes, find_spans in self._arrays.values()
        ]

    def _whole(self, name: str, kind: CacheItem, item_bytes: int) -> ops.Memory:
        return self._array(name, kind, item_bytes, partial(whole_spans, f"{name} gpu", item_bytes))

    def _array(self, name: str, kind: CacheItem, item_bytes: int, find_spans: Callable[[], Spans]) -> ops.Memory:
        if name not in self._arrays:
            size = self._settings.items_of(kind) * item_bytes
            items_per_binding(self._device, "the states" if kind == "state" else "the KV cache", size)
            self._arrays[name] = _Array(kind, self._device.allocate(size), item_bytes, find_spans)
            self.allocated += size
        return self._arrays[name].memory
