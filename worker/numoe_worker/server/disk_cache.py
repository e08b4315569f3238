"""The folders in which a remote worker keeps what it is sent. They have a limit, and only their owner can read them.

    cache/FINGERPRINT/NAME...    sparse copies of a checkpoint's files
    cache/FINGERPRINT/.lock      locked by the worker that uses the folder; its time is that of the last use

Workers may share a cache, but not a folder, since one worker would write to files that the other reads. A second worker
with the same checkpoint takes FINGERPRINT-1, and so on.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from numoe.errors import InputError
from numoe.platform.files import bytes_on_disk, try_to_lock

_FOLDER_NAME = re.compile(r"[0-9a-f]{64}(-\d+)?")
_LOCK_NAME = ".lock"
_OWNER_ONLY = 0o700


class DiskCache:
    def __init__(self, root: Path, limit: int) -> None:
        self._root = root
        self._limit = limit  # In bytes.
        self._own_folder: Path | None = None
        self._lock: TextIO | None = None
        for folder in self._folders():
            with suppress(PermissionError):  # The folder is another user's.
                folder.chmod(_OWNER_ONLY)

    def folder_for(self, fingerprint: str) -> Path:
        """Returns this worker's folder for a checkpoint. It gives up its folder for any other checkpoint."""
        with self.writing():
            folder = self._own_folder
            if folder is None or not folder.name.startswith(fingerprint) or not (folder / _LOCK_NAME).exists():
                folder = self._take_folder(fingerprint)
            (folder / _LOCK_NAME).touch()
            return folder

    def make_room(self, size: int) -> bool:
        """Removes the least recently used folders until `size` more bytes fit. Returns whether they do."""
        with self.writing():
            for folder in sorted(self._folders(), key=_last_use):
                if self._fits(size):
                    break
                if folder != self._own_folder:
                    _remove_unless_in_use(folder)
            return self._fits(size)

    def start_again(self, size: int) -> None:
        """Empties the worker's own folder, which may hold ranges of earlier plans, to make room for `size` bytes."""
        assert self._own_folder
        with self.writing():
            for file in self._own_folder.glob("[!.]*"):
                file.unlink()
            self._check_fits(size)

    @contextmanager
    def writing(self, size: int = 0) -> Iterator[None]:
        """Refuses if `size` more bytes do not fit, and explains the file system's errors."""
        try:
            self._check_fits(size)
            yield
        except OSError as error:
            raise InputError(f"It cannot write to its cache, {self._root}: {error.strerror}.") from None

    def _take_folder(self, fingerprint: str) -> Path:
        """Locks the first of the checkpoint's folders that no other worker has."""
        if self._lock:
            self._lock.close()
        self._own_folder = None
        self._root.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        folder = self._root / fingerprint
        number = 0
        while True:
            folder.mkdir(_OWNER_ONLY, exist_ok=True)
            self._lock = _try_lock(folder)
            if self._lock:
                self._own_folder = folder
                return folder
            number += 1
            folder = self._root / f"{fingerprint}-{number}"

    def _folders(self) -> list[Path]:
        """Nothing else under the cache's root is ever counted or removed."""
        return [path for path in self._root.glob("*") if _FOLDER_NAME.fullmatch(path.name) and path.is_dir()]

    def _check_fits(self, size: int) -> None:
        if size > 0 and not self._fits(size):
            raise InputError(
                f"Its cache, {self._root}, has no room for {size >> 20} MiB within its limit of "
                f"{self._limit >> 20} MiB and its disk. Raise --cache-size, or give it another --cache."
            )

    def _fits(self, size: int) -> bool:
        used = sum(_bytes_on_disk(folder) for folder in self._folders())
        return size <= min(self._limit - used, shutil.disk_usage(self._root).free)


def _bytes_on_disk(folder: Path) -> int:
    """The files are sparse, so their lengths would say too much."""
    return sum(map(bytes_on_disk, folder.glob("*")))


def _remove_unless_in_use(folder: Path) -> None:
    lock = _try_lock(folder)
    if lock is not None:
        with lock:
            shutil.rmtree(folder, ignore_errors=True)  # Some systems keep the lock's own file, since it is open.


def _try_lock(folder: Path) -> TextIO | None:
    """Returns None if another worker has the folder. Otherwise, the lock lasts until the returned file is closed."""
    path = folder / _LOCK_NAME
    path.touch(mode=0o600)
    lock = path.open("a")
    if not try_to_lock(lock):
        lock.close()
        return None
    return lock


def _last_use(folder: Path) -> float:
    path = folder / _LOCK_NAME
    return path.stat().st_mtime if path.exists() else 0
