"""What numoe needs of files, beyond reading and writing."""

import ctypes
import io
import msvcrt
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from numoe.errors import InputError
from numoe.platform.windows.api import attempt, call, quads

_READ = 0x80000000
_SHARE_READS_AND_WRITES = 3
_OPEN_EXISTING = 3
_NO_BUFFERING = 0x20000000
_SET_SPARSE = 0x900C4
_END_OF_FILE = 6


def native_file(file: IO[bytes]) -> int:
    """The library has a C runtime of its own, which does not know Python's descriptors. So this is a handle."""
    return msvcrt.get_osfhandle(file.fileno())


def open_uncached(path: Path) -> io.FileIO:
    handle = call("CreateFileW", str(path), _READ, _SHARE_READS_AND_WRITES, None, _OPEN_EXISTING, _NO_BUFFERING, 0)
    return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))


def drop_from_cache(file: IO[bytes], offset: int, size: int) -> None:
    """Windows takes cached pages back by itself."""


def grow_sparse(file: IO[bytes], size: int) -> None:
    """Python's own `truncate` would write all the zeros."""
    file.flush()
    attempt("DeviceIoControl", native_file(file), _SET_SPARSE, None, 0, None, 0, quads(1), None)
    end = quads(1, size)
    call("SetFileInformationByHandle", native_file(file), _END_OF_FILE, end, ctypes.sizeof(end))


def bytes_on_disk(path: Path) -> int:
    high = ctypes.c_uint32()
    low: int = attempt("GetCompressedFileSizeW", str(path), ctypes.byref(high))
    return min(high.value << 32 | low, path.stat().st_size)


def try_to_lock(file: IO[Any]) -> bool:
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


@contextmanager
def scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="numoe-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, "scratch")


def own_user(feature: str) -> int:
    raise InputError(f"{feature} is not available on Windows, where numoe cannot tell whose a file is.")


def cache_home() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
