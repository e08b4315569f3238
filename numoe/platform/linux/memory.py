"""Private memory, shared memory, and how much of it this process holds."""

import contextlib
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000


def reserve_private(size: int, will_be_filled: bool = False) -> mmap.mmap:
    """Returns zeroed memory, on huge pages where it can. Unless it will be filled, untouched pages cost nothing."""
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    _prefer_huge_pages(region)
    return region


def give_back(region: mmap.mmap, offset: int, size: int) -> None:
    """Frees a range of private memory."""
    region.madvise(mmap.MADV_DONTNEED, offset, size)


@contextlib.contextmanager
def shared_memory() -> Iterator[int]:
    """Opens an empty file in memory, and gives its descriptor. It has no name, so even SIGKILL leaves nothing."""
    descriptor = os.memfd_create("numoe")
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def close_shared(descriptor: int) -> None:
    os.close(descriptor)


def map_shared(descriptor: int, offset: int, size: int, wants_huge_pages: bool) -> mmap.mmap:
    """Maps a range of shared memory, which grows to hold it."""
    # Unlike truncating, this never shrinks a file that another process has grown further.
    os.posix_fallocate(descriptor, offset + size - 1, 1)
    region = mmap.mmap(descriptor, size, offset=offset)
    if wants_huge_pages:
        _prefer_huge_pages(region)
    return region


def _prefer_huge_pages(region: mmap.mmap) -> None:
    """For shared memory, the system obeys only if transparent_hugepage/shmem_enabled says "advise" or more."""
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def resident_by_node(maps: Path = Path("/proc/self/numa_maps")) -> Counter[int]:
    """Returns this process's bytes on each NUMA node. The result is empty on a kernel without NUMA."""
    sizes: Counter[int] = Counter()
    if not maps.exists():
        return sizes
    for line in maps.read_text(errors="replace").splitlines():
        page_size = re.search(r" kernelpagesize_kB=(\d+)$", line)
        if page_size is None:
            continue
        for node, pages in re.findall(r" N(\d+)=(\d+)", line):
            sizes[int(node)] += int(pages) * int(page_size[1]) << 10
    return sizes


def expect_random_reads(mapping: mmap.mmap, offset: int, size: int) -> None:
    start = offset - offset % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_RANDOM, start, offset + size - start)
