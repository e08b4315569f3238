"""The folder of the prefix cache on disk. It knows which entries there are, and evicts the least recently used."""

import asyncio
import os
import re
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from numoe.errors import InputError
from numoe.platform.files import own_user

_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{40}\.kv")
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.kv-unfinished")
_OWNER_ONLY = 0o600

_Files = TypeVar("_Files")


def entry_name(digest: bytes, key: bytes) -> str:
    """`digest` is of the model and of the entry's format."""
    return f"{digest[:16].hex()}-{key.hex()}.kv"


class EntryFolder:
    """Files that are not entries are left alone. An entry's modification time is that of its last use."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path.absolute()
        self.limit = limit
        self._user = own_user("--cache-dir")
        self._thread = ThreadPoolExecutor(1, "cache-folder")
        self._sizes: OrderedDict[str, int] = OrderedDict()  # The least recently used entry is first.
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scan()
        except OSError as error:
            raise InputError(f"Cannot use {path} as --cache-dir: {error.strerror}.") from None
        if not os.access(self.path, os.W_OK):
            raise InputError(f"Cannot use {path} as --cache-dir: it cannot be written to.")
        self._used = sum(self._sizes.values())
        _delete(self._evict_for(0))

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def mark_used(self, names: Sequence[str]) -> None:
        """The last of the names will be evicted first, since a page is no use without those before it."""
        for name in reversed(names):
            if name in self._sizes:
                self._sizes.move_to_end(name)

    async def store_use(self, names: Sequence[str]) -> None:
        """Lets a later service know what `mark_used` was told."""
        await self._on_disk(_touch, [self.path / name for name in names if name in self._sizes])

    @asynccontextmanager
    async def new_files(self, count: int, size: int) -> AsyncIterator[list[Path]]:
        """Makes room, and gives empty files. Those that `add` has not taken in the end are deleted."""
        paths = [self.path / f"{secrets.token_hex(16)}.kv-unfinished" for _ in range(count)]
        try:
            await self._on_disk(_delete, self._evict_for(count * size))
            await self._on_disk(_create, paths)
            yield paths
        finally:
            await self._on_disk(_delete, paths)

    async def add(self, files: dict[str, Path], size: int) -> None:
        """A file gets its name only once it is whole. After a loss of power, its checksums tell whether it still is."""
        try:
            await self._on_disk(_rename, {file: self.path / name for name, file in files.items()})
        finally:  # A file that is not counted would never be evicted, while one that is missing does no harm.
            for name in files:
                self._used += size - self._sizes.get(name, 0)
                self._sizes[name] = size

    async def remove(self, name: str) -> None:
        self._used -= self._sizes.pop(name, 0)
        await self._on_disk(_delete, [self.path / name])

    async def _on_disk(self, job: Callable[[_Files], None], files: _Files) -> None:
        """Jobs run in order, and also if their callers are cancelled. So the folder stays as it is counted."""
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, job, files))

    def _scan(self) -> None:
        found = []
        for file in os.scandir(self.path):
            with suppress(FileNotFoundError):  # Another service may share the folder.
                if _UNFINISHED.fullmatch(file.name):
                    _delete([Path(file)])
                elif _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    status = file.stat()
                    if status.st_uid == self._user:  # Another user's entry could put words into a prompt.
                        found.append((status.st_mtime_ns, file.name, status.st_size))
        self._sizes.update((name, size) for _, name, size in sorted(found))

    def _evict_for(self, size: int) -> list[Path]:
        """Returns the files that must be deleted."""
        evicted = []
        while self._sizes and self._used + size > self.limit:
            name, freed = self._sizes.popitem(last=False)
            self._used -= freed
            evicted.append(self.path / name)
        return evicted


def _create(paths: Iterable[Path]) -> None:
    for path in paths:
        path.touch(mode=_OWNER_ONLY, exist_ok=False)


def _rename(new_paths: dict[Path, Path]) -> None:
    for path, new_path in new_paths.items():
        path.rename(new_path)


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _touch(paths: Sequence[Path]) -> None:
    """Sets the files' times to now. Each is a microsecond older than the file before it, to keep their order."""
    now = time.time_ns()
    for index, path in enumerate(paths):
        with suppress(OSError):
            os.utime(path, ns=(now, now - 1000 * index))
