"""The folders in which a remote worker keeps what it is sent. They have a limit, and only their owner can read them.

cache/FINGERPRINT/NAME...    sparse copies of a checkpoint's files
cache/FINGERPRINT/.lock      locked by the worker that uses the folder; its time is that of the last use

Workers may share a cache, but not a folder, since one would write to files that the other reads. A second worker with
the same checkpoint takes FINGERPRINT-1, and so on.
"""

import fcntl
import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from numoe.errors import InputError

_FOLDER_NAME = re.compile(r"[0-9a-f]{64}(-\d+)?")
_OWNER_ONLY = 0o700
_STAT_BLOCK_BYTES = 512


class DiskCache:
    def __init__(self, root: Path, limit: int) -> None:
        self._root, self._limit = root, limit
        self._own: Path | None = None
        self._lock: TextIO | None = None
        for folder in self._folders():
            with suppress(PermissionError):  # It is another user's.
                folder.chmod(_OWNER_ONLY)

    def folder_for(self, fingerprint: str) -> Path:
        """The worker gives up the folder that it had, if that was another checkpoint's."""
        with self.writing():
            if self._own and self._own.name.startswith(fingerprint) and (self._own / ".lock").exists():
                (self._own / ".lock").touch()
                return self._own
            if self._lock:
                self._lock.close()
            self._root.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
            for number in itertools.count():
                self._own = self._root / (f"{fingerprint}-{number}" if number else fingerprint)
                self._own.mkdir(_OWNER_ONLY, exist_ok=True)
                self._lock = _try_lock(self._own)
                if self._lock:
                    break
            assert self._own
            (self._own / ".lock").touch()
            return self._own

    def make_room(self, size: int) -> bool:
        """Removes the folders that were used longest ago, until so many more bytes fit. Returns whether they do."""
        with self.writing():
            for folder in sorted(self._folders(), key=_last_use):
                if self._has_room(size):
                    break
                if folder != self._own and (lock := _try_lock(folder)):
                    with lock:
                        shutil.rmtree(folder)
            return self._has_room(size)

    def start_again(self, size: int) -> None:
        """Empties the worker's own folder, which may hold pieces of earlier plans, to make room for so many bytes."""
        assert self._own
        with self.writing():
            for file in self._own.glob("[!.]*"):
                file.unlink()
        with self.writing(size):
            pass

    @contextmanager
    def writing(self, size: int = 0) -> Iterator[None]:
        """Refuses if so many more bytes do not fit, and explains the file system's errors."""
        try:
            if size and not self._has_room(size):
                raise InputError(
                    f"Its cache, {self._root}, has no room for {size >> 20} MiB within its limit of "
                    f"{self._limit >> 20} MiB and its disk. Raise --cache-size, or give it another --cache."
                )
            yield
        except OSError as error:
            raise InputError(f"It cannot write to its cache, {self._root}: {error.strerror}.") from None

    def _folders(self) -> list[Path]:
        """Nothing else in the cache's folder is ever counted or removed."""
        return [path for path in self._root.glob("*") if _FOLDER_NAME.fullmatch(path.name) and path.is_dir()]

    def _has_room(self, size: int) -> bool:
        blocks = sum(file.stat().st_blocks for folder in self._folders() for file in folder.glob("*"))
        return size <= min(self._limit - blocks * _STAT_BLOCK_BYTES, shutil.disk_usage(self._root).free)


def _try_lock(folder: Path) -> TextIO | None:
    """The lock lasts until the file is closed."""
    (folder / ".lock").touch(mode=0o600)
    lock = (folder / ".lock").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _last_use(folder: Path) -> float:
    return (folder / ".lock").stat().st_mtime if (folder / ".lock").exists() else 0
