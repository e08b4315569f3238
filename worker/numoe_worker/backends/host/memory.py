"""Memory that costs nothing until it is touched."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numoe.errors import InputError
from numoe.limits import round_up
from numoe.platform.memory import HUGE_PAGE_BYTES, give_back, reserve_private
from numoe_native import ffi

CACHE_LINE_BYTES = 64
_REGION_BYTES = 256 << 20


class _Region(NamedTuple):
    mapping: Any
    addresses: range


class Arena:
    """Hands out zeroed memory, which lives as long as the arena does."""

    def __init__(self, will_be_filled: bool = False) -> None:
        self._will_be_filled = will_be_filled
        self.allocated = 0
        self._regions: list[_Region] = []
        self._next = 0
        self._end = 0

    def allocate(self, size: int, c_type: str = "uint8_t") -> Any:
        size = round_up(size, CACHE_LINE_BYTES)
        if self._next + size > self._end:
            self._grow(max(size, _REGION_BYTES))
        address = self._next
        self._next += size
        self.allocated += size
        return ffi.cast(f"{c_type} *", address)

    def keep_only(self, kept: Iterable[range]) -> None:
        """Frees every huge page that holds none of these addresses. Later allocations start in a new region."""
        in_order = sorted(kept, key=lambda addresses: addresses.start)
        used_regions = []
        for region in self._regions:
            inside = [addresses for addresses in in_order if addresses.start in region.addresses]
            if inside:
                used_regions.append(region)
                _free_around(region, inside)
        self._regions = used_regions
        self._next = self._end = 0

    def _grow(self, size: int) -> None:
        try:
            mapping = reserve_private(size + HUGE_PAGE_BYTES, self._will_be_filled)
        except OSError as error:
            raise InputError(f"Cannot set aside {size >> 20} MiB: {error.strerror}. Lower -c or -ub.") from None
        start = address_of(ffi.from_buffer(mapping))
        self._regions.append(_Region(mapping, range(start, start + len(mapping))))
        self._next = round_up(start, HUGE_PAGE_BYTES)
        self._end = self._next + size


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def _free_around(region: _Region, kept: list[range]) -> None:
    gap_starts = [region.addresses.start, *(addresses.stop for addresses in kept)]
    gap_stops = [*(addresses.start for addresses in kept), region.addresses.stop]
    for gap_start, gap_stop in zip(gap_starts, gap_stops, strict=True):
        start = round_up(gap_start, HUGE_PAGE_BYTES)
        stop = gap_stop // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        if start < stop:
            give_back(region.mapping, start - region.addresses.start, stop - start)
