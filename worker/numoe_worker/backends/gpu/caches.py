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
        """Returns a cache for each run of KV heads that one binding holds. A value has as much room as a key."""
        settings = self._settings
        kind = settings.kind_of(op.attention)
        types = {"keys": settings.key_type}
        if op.values:
            types["values"] = settings.value_type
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
                first_in_layer = op.attention.first_kv_head + first
                spans = partial(page_spans, name, first_in_layer, len(heads), page_bytes, PAGE_TOKENS)
                memories[half] = self._array(f"{name} {first}", kind, page_bytes, spans)
            values = "values" if op.values else "keys"  # In latent attention, the keys are the values too.
            caches.append(ops.Cache(memories["keys"], memories[values], heads, types["keys"], types[values]))
        return caches

    def entries(self, entries: Entries) -> ops.Memory:
        return self._whole(entries.name, "page", entries.page_bytes)

    def history(self, history: History, stride: int) -> ops.Memory:
        return self._whole(history.name, "state", FLOAT_BYTES * history.rows * stride)

    def states(self, op: operations.Recur) -> ops.Memory:
        slot_bytes = FLOAT_BYTES * ops.slot_floats(op.recurrence.heads, stride_of(op.x.width))
        return self._array(op.cache, "state", slot_bytes, partial(state_spans, f"{op.cache} gpu", op, ops.RING_ROWS))

    def held(self, player: Player) -> list[HeldCache]:
        caches = []
        for array in self._arrays.values():
            read = partial(player.read_range, array.memory)
            write = partial(player.write_range, array.memory)
            caches.append(HeldCache(array.kind, array.item_bytes, array.find_spans(), read, write))
        return caches

    def _whole(self, name: str, kind: CacheItem, item_bytes: int) -> ops.Memory:
        return self._array(name, kind, item_bytes, partial(whole_spans, f"{name} gpu", item_bytes))

    def _array(self, name: str, kind: CacheItem, item_bytes: int, find_spans: Callable[[], Spans]) -> ops.Memory:
        if name not in self._arrays:
            size = self._settings.items_of(kind) * item_bytes
            items_per_binding(self._device, "the states" if kind == "state" else "the KV cache", size)  # It may refuse.
            self._arrays[name] = _Array(kind, self._device.allocate(size), item_bytes, find_spans)
            self.allocated += size
        return self._arrays[name].memory
