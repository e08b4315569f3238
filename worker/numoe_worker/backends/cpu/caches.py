"""What a CPU worker keeps of each sequence: pages of keys, values and entries, and slots of states and histories."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numoe.graph import operations as ops
from numoe.graph.parameters import Entries, History
from numoe.graph.rows import FLOAT_BYTES, Rows, stride_of
from numoe.limits import RING_ROWS
from numoe.plan import CacheItem
from numoe_native import ffi, lib
from numoe_worker.backends.host.caches import HeldCache, Spans, page_spans, state_spans, whole_spans
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.protocol import CacheSettings


class _Array(NamedTuple):
    """One layer's pages or slots, which are its items."""

    kind: CacheItem
    data: Any
    item_bytes: int
    find_spans: Callable[[str], Spans]  # It takes the name that the parts begin with.


class Caches:
    """Each method returns the fields of a struct of the C library. The first call for a name allocates its memory."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._arena = Arena()
        self._arrays: dict[str, _Array] = {}

    @property
    def allocated(self) -> int:
        return self._arena.allocated

    def kv(self, op: ops.Attend) -> Any:
        attention = op.attention
        key_type = self._settings.key_type
        value_type = self._settings.value_type if op.values else key_type
        sizes = (op.kv_heads, attention.head_size, op.cached_value_size)
        has_key_rows = bool(op.choices and op.values)
        cache = ffi.new(
            "NmCache *", (ffi.NULL, *sizes, key_type.number, value_type.number, not op.values, has_key_rows)
        )
        page_bytes = lib.nm_cache_page_bytes(cache)
        cache.data = self._array(
            op.cache,
            self._settings.kind_of(attention),
            page_bytes,
            lambda name: page_spans(name, attention.first_kv_head, op.kv_heads, page_bytes),
        )
        return cache[0]

    def entries(self, entries: Entries) -> tuple[Any, ...]:
        data = self._array(entries.name, "page", entries.page_bytes, lambda name: whole_spans(name, entries.page_bytes))
        return ffi.cast("uint16_t *", data), entries.ratio, entries.size

    def history(self, history: History, rows: Rows) -> tuple[Any, ...]:
        slot_bytes = FLOAT_BYTES * history.rows * stride_of(rows.width)
        data = self._array(history.name, "state", slot_bytes, lambda name: whole_spans(name, slot_bytes))
        return ffi.cast("float *", data), history.rows

    def states(self, op: ops.Recur) -> Any:
        slot_bytes = FLOAT_BYTES * (op.recurrence.heads.state_floats + RING_ROWS * stride_of(op.x.width))
        data = self._array(op.cache, "state", slot_bytes, lambda name: state_spans(name, op, RING_ROWS))
        return ffi.cast("float *", data)

    def held(self, isa: str) -> list[HeldCache]:
        """Each instruction set encodes the pages in the form that it multiplies fastest."""
        return [_held(array, f"{name} {isa}") for name, array in self._arrays.items()]

    def _array(self, name: str, kind: CacheItem, item_bytes: int, find_spans: Callable[[str], Spans]) -> Any:
        if name not in self._arrays:
            data = self._arena.allocate(self._settings.items_of(kind) * item_bytes)
            self._arrays[name] = _Array(kind, data, item_bytes, find_spans)
        return self._arrays[name].data


def _held(array: _Array, name: str) -> HeldCache:
    return HeldCache(
        array.kind,
        array.item_bytes,
        array.find_spans(name),
        read_bytes=lambda offset, size: memoryview(ffi.buffer(array.data + offset, size)),
        write_bytes=lambda offset, data: ffi.memmove(array.data + offset, data, len(data)),
    )
