"""Private memory, shared memory, and how much of it this process holds.

Memory that has not been touched takes no RAM, but does count against the system's limit of RAM and page file together.
"""

import ctypes
import mmap
import struct
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from numoe.limits import round_up
from numoe.platform.windows.api import NO_FILE, THIS_PROCESS, attempt, call, last_error, quads

HUGE_PAGE_BYTES = 2 << 20

_COMMIT = 0x1000
_RESERVE = 0x2000
_DECOMMIT = 0x4000
_RELEASE = 0x8000
_LARGE_PAGES = 0x20000000
_READ_WRITE = 4
_RESERVED_SECTION = 0x4000000
_MAP_WRITE = 2
_ADJUST_PRIVILEGES = 0x20
_PRIVILEGE_ENABLED = 2


class SystemMemory(NamedTuple):
    total: int
    available: int


class OwnMemory(NamedTuple):
    resident: int
    committed: int


def reserve_private(size: int, will_be_filled: bool = False) -> Any:
    """Large pages are taken at once, from the node of the calling thread."""
    address = None
    if will_be_filled and may_use_large_pages():
        whole_pages = round_up(size, HUGE_PAGE_BYTES)
        address = attempt("VirtualAlloc", None, whole_pages, _RESERVE | _COMMIT | _LARGE_PAGES, _READ_WRITE)
    address = address or call("VirtualAlloc", None, size, _RESERVE | _COMMIT, _READ_WRITE)
    return _region_at(address, size, "VirtualFree", 0, _RELEASE)


def give_back(region: Any, offset: int, size: int) -> None:
    """Large pages stay until their whole region goes."""
    attempt("VirtualFree", ctypes.addressof(region) + offset, size, _DECOMMIT)


@contextmanager
def shared_memory() -> Iterator[int]:
    """The descriptor is a section's handle. A section cannot grow, so it starts with addresses for all the RAM."""
    high, low = divmod(round_up(system_memory().total, HUGE_PAGE_BYTES), 1 << 32)
    handle = call("CreateFileMappingW", NO_FILE, None, _READ_WRITE | _RESERVED_SECTION, high, low, None)
    try:
        yield handle
    finally:
        close_shared(handle)


def close_shared(descriptor: int) -> None:
    call("CloseHandle", descriptor)


def map_shared(descriptor: int, offset: int, size: int, wants_huge_pages: bool) -> Any:
    address = call("MapViewOfFile", descriptor, _MAP_WRITE, *divmod(offset, 1 << 32), size)
    region = _region_at(address, size, "UnmapViewOfFile")
    call("VirtualAlloc", address, size, _COMMIT, _READ_WRITE)
    return region


def resident_bytes() -> int:
    return own_memory().resident


def resident_by_node() -> Counter[int]:
    return Counter()


def expect_random_reads(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Windows takes no such advice for a mapping."""


def system_memory() -> SystemMemory:
    status = quads(8, 64)  # It starts with its own size.
    call("GlobalMemoryStatusEx", status)
    return SystemMemory(total=status[1], available=status[2])


def own_memory() -> OwnMemory:
    counters = quads(9)
    call("K32GetProcessMemoryInfo", THIS_PROCESS, counters, ctypes.sizeof(counters))
    return OwnMemory(resident=counters[2], committed=counters[7])


@cache
def may_use_large_pages() -> bool:
    """This switches on the right to lock pages in memory, if the user has been given it."""
    token = quads(1)
    privilege = quads(1)
    if not attempt("LookupPrivilegeValueW", None, "SeLockMemoryPrivilege", privilege):
        return False
    if not attempt("OpenProcessToken", THIS_PROCESS, _ADJUST_PRIVILEGES, token):
        return False
    request = struct.pack("<IQI", 1, privilege[0], _PRIVILEGE_ENABLED)
    is_granted = attempt("AdjustTokenPrivileges", token[0], False, request, 0, None, None) and not last_error()
    call("CloseHandle", token[0])
    return bool(is_granted)


def _region_at(address: int, size: int, release: str, *arguments: int) -> Any:
    """The region is released with the last reference to it. At exit it is left, since threads may still use it."""
    region = (ctypes.c_char * size).from_address(address)
    weakref.finalize(region, attempt, release, address, *arguments).atexit = False
    return region
