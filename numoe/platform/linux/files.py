"""What numoe needs of files, beyond reading and writing."""

import fcntl
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from numoe.platform.linux.memory import shared_memory

_BLOCK_BYTES = 512


def native_file(file: IO[bytes]) -> int:
    """Returns the number by which the C library reads an open file."""
    return file.fileno()


def open_uncached(path: Path) -> io.FileIO:
    """Opens a file for aligned reads that leave the system's cache of files alone, if the file system allows it."""
    file = io.FileIO(path)
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file


def drop_from_cache(file: IO[bytes], offset: int, size: int) -> None:
    """Lets the system free the memory in which it caches a range of a file."""
    os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def grow_sparse(file: IO[bytes], size: int) -> None:
    """Gives a file this size. What it gains takes no room on the disk."""
    file.truncate(size)


def bytes_on_disk(path: Path) -> int:
    return path.stat().st_blocks * _BLOCK_BYTES


def try_to_lock(file: IO[Any]) -> bool:
    """Returns False if the file is locked already. Closing the file gives the lock up."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def scratch_file() -> Iterator[Path]:
    """Gives the path of a file that only this process uses."""
    with shared_memory() as descriptor:
        yield Path(f"/proc/self/fd/{descriptor}")


def own_user(feature: str) -> int:
    """Returns the `st_uid` of this user's files. `feature` is what needs to know that."""
    return os.geteuid()


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
