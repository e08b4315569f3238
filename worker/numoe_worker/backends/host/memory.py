"""Memory that costs nothing until it is touched, on huge pages where the system has them."""

import contextlib
import mmap
from typing import Any

from numoe.errors import InputError
from numoe_native import ffi

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
_REGION_BYTES = 256 << 20
_MAP_NORESERVE = 0x4000


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Arena:
    """Hands out zeroed memory, all of which lives as long as the arena does."""

    def __init__(self, huge_pages: bool = True) -> None:
        self.allocated = 0
        self._huge_pages = huge_pages
        self._regions: list[Any] = []
        self._next = self._end = 0

    def allocate(self, size: int, kind: str = "uint8_t") -> Any:
        size = round_up(size, CACHE_LINE)
        if self._next + size > self._end:
            self._grow(max(size, _REGION_BYTES))
        self._next += size
        self.allocated += size
        return ffi.cast(f"{kind} *", self._next - size)

    def _grow(self, size: int) -> None:
        try:
            region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            raise InputError(f"Cannot set aside {size >> 20} MiB: {error.strerror}. Lower -c or -ub.") from None
        if self._huge_pages:
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
        self._regions.append(ffi.from_buffer(region))
        self._next = round_up(int(ffi.cast("uintptr_t", self._regions[-1])), HUGE_PAGE)
        self._end = self._next + size
