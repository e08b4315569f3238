"""Memory that costs nothing until it is touched."""

from typing import Any

from numoe.errors import InputError
from numoe.limits import round_up
from numoe.platform.memory import HUGE_PAGE_BYTES, reserve_private
from numoe_native import ffi

_CACHE_LINE_BYTES = 64
_REGION_BYTES = 256 << 20


class Arena:
    """Hands out zeroed memory, all of which lives as long as the arena does."""

    def __init__(self) -> None:
        self.allocated = 0
        self._regions: list[Any] = []
        self._next = 0
        self._end = 0

    def allocate(self, size: int, c_type: str = "uint8_t") -> Any:
        size = round_up(size, _CACHE_LINE_BYTES)
        if self._next + size > self._end:
            self._grow(max(size, _REGION_BYTES))
        address = self._next
        self._next += size
        self.allocated += size
        return ffi.cast(f"{c_type} *", address)

    def _grow(self, size: int) -> None:
        try:
            region = ffi.from_buffer(reserve_private(size + HUGE_PAGE_BYTES))
        except OSError as error:
            raise InputError(f"Cannot set aside {size >> 20} MiB: {error.strerror}. Lower -c or -ub.") from None
        self._regions.append(region)
        self._next = round_up(int(ffi.cast("uintptr_t", region)), HUGE_PAGE_BYTES)
        self._end = self._next + size
