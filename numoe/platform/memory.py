"""Private memory, shared memory, and how much of it this process holds."""

import contextlib
import fcntl
import io
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000


def reserve_private(size: int) -> mmap.mmap:
    """Returns zeroed memory that costs nothing until it is touched, on huge pages where the system has them."""
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    prefer_huge_pages(region)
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


def map_shared(descriptor: int, offset: int, size: int) -> mmap.mmap:
    """Maps a range of shared memory, which grows to hold it."""
    # Unlike truncating, this never shrinks a file that another process has grown further.
    os.posix_fallocate(descriptor, offset + size - 1, 1)
    return mmap.mmap(descriptor, size, offset=offset)


def prefer_huge_pages(region: mmap.mmap) -> None:
    """For shared memory, the system obeys only if transparent_hugepage/shmem_enabled says "advise" or more."""
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)


def open_uncached(path: Path) -> io.FileIO:
    """Opens a file for aligned reads that leave the system's cache of files alone, where the file system has those."""
    file = io.FileIO(path)
    with contextlib.suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file


def path_of(descriptor: int) -> Path:
    """Returns a path under which this process can open the descriptor's file again."""
    return Path(f"/proc/self/fd/{descriptor}")


def drop_from_cache(descriptor: int, offset: int, size: int) -> None:
    """Lets the system free the memory in which it caches a range of a file."""
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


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
