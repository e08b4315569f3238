"""The prefix cache's tier on disk. It saves full pages and snapshots in the background, and restores them on demand."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from numoe.checkpoint.byte_ranges import fingerprint
from numoe.checkpoint.tensor import Checkpoint
from numoe.errors import NumoeError
from numoe.limits import PAGE_TOKENS
from numoe.plan import CacheItem
from numoe_orchestrator.cluster.cache_copies import CacheCopier, Entry
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder, entry_name
from numoe_orchestrator.engine.kv_cache.pages import PagedCache, keys_of, reusable_keys
from numoe_orchestrator.engine.kv_cache.pool import Location
from numoe_orchestrator.engine.kv_cache.windows import WindowPages
from numoe_orchestrator.engine.sequence import Sequence

FLUSH_SECONDS = 3  # Saving may delay a new placement, or the service's end, by this much.
_ENTRIES_AT_ONCE = 16

OnRestored = Callable[[Sequence, int], None]  # It takes the number of pages that the sequence has gained.

log = logging.getLogger(__name__)


class _Shelf(NamedTuple):
    """One kind of entry, which is pages, the pages of windows, or snapshots."""

    copier: CacheCopier
    kind: bytes
    locate: Callable[[bytes], Location | None]

    def name(self, key: bytes) -> str:
        return entry_name(self.kind, key)


class DiskTier:
    _pages: _Shelf
    _states: _Shelf | None
    _windows: tuple[_Shelf, WindowPages] | None
    _on_restored: OnRestored

    def __init__(self, folder: EntryFolder, checkpoint: Checkpoint) -> None:
        self._folder = folder
        # The fingerprint samples the weights. An edit elsewhere in a file shows in that file's time.
        self._weights = (fingerprint(checkpoint), [(stamp.size, stamp.modified_ns) for stamp in checkpoint.stamps])
        self._unsaved: asyncio.Queue[Sequence] = asyncio.Queue()
        self._unsaved_keys: dict[Sequence, list[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._warnings: set[str] = set()

    @asynccontextmanager
    async def attached(self, cluster: Cluster, cache: PagedCache, on_restored: OnRestored) -> AsyncIterator[None]:
        """Only inside this may `note` and `start_restoring` be called."""
        self._pages = self._shelf(cluster, "page", cache.locate_page)
        self._states = None
        if cluster.plan.models[0].slots:
            self._states = self._shelf(cluster, "state", cache.locate_snapshot)
        self._windows = None
        if cache.windows:
            self._windows = (self._shelf(cluster, "window", cache.windows.pool.locate), cache.windows)
        self._on_restored = on_restored
        self._tasks = {asyncio.create_task(self._keep_saving())}
        try:
            yield
            await self.flush()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def flush(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                await self._unsaved.join()

    def note(self, sequence: Sequence) -> None:
        """Has the sequence's full pages and its snapshots saved, and counted as used."""
        if sequence not in self._unsaved_keys:
            self._unsaved.put_nowait(sequence)
        self._unsaved_keys[sequence] = keys_of(sequence, sequence.cache.computed)

    def start_restoring(self, sequence: Sequence) -> bool:
        """Returns whether the disk has more of a newly admitted sequence. If so, it must wait for `on_restored`."""
        keys = reusable_keys(sequence)
        first = sequence.cache.computed // PAGE_TOKENS
        end = first
        while end < len(keys) and self._pages.name(keys[end]) in self._folder:
            end += 1
        while end > first and not self._can_go_on_from(keys, end):
            end -= 1
        if end == first:
            return False
        self._folder.mark_used(self._names_of(keys[:end]))
        task = asyncio.create_task(self._restore(sequence, keys[:end], first))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return True

    def _can_go_on_from(self, keys: list[bytes], page_count: int) -> bool:
        if self._states and self._states.name(keys[page_count - 1]) not in self._folder:
            return False
        if not self._windows:
            return True
        shelf, windows = self._windows
        return windows.has_last_window(keys, page_count, lambda key: shelf.name(key) in self._folder)

    @property
    def _page_shelves(self) -> list[_Shelf]:
        return [self._pages, self._windows[0]] if self._windows else [self._pages]

    def _shelf(self, cluster: Cluster, item: CacheItem, locate: Callable[[bytes], Location | None]) -> _Shelf:
        """Its kind is a digest of all that decides an entry's bytes, apart from the tokens."""
        copier = CacheCopier(cluster, item)
        model = cluster.plan.models[0]
        facts = (self._weights, model.quantize, model.changes, model.key_type, model.value_type, copier.format)
        return _Shelf(copier, hashlib.sha256(repr(facts).encode()).digest(), locate)

    def _names_of(self, keys: list[bytes]) -> list[str]:
        shelves = [*self._page_shelves, self._states] if self._states else self._page_shelves
        return [shelf.name(key) for key in keys for shelf in shelves]

    async def _restore(self, sequence: Sequence, keys: list[bytes], first: int) -> None:
        """The sequence has the pages before `first` already."""
        try:
            restored = await self._read(self._pages, keys[first:], sequence.cache.pages[first : len(keys)])
            if self._states or self._windows:  # Pages are then no use without what follows the last of them.
                is_whole = first + restored == len(keys) and await self._restore_ending(sequence, keys)
                restored = restored if is_whole else 0
        except NumoeError:
            restored = 0  # The engine hears of a lost worker by itself.
        self._on_restored(sequence, restored)

    async def _restore_ending(self, sequence: Sequence, keys: list[bytes]) -> bool:
        """Restores the last window and the state. The sequence keeps its own window unless both are whole."""
        if not self._windows:
            return await self._restore_state(sequence, keys[-1])
        shelf, windows = self._windows
        window = windows.last_window(len(keys))
        if len(window) > windows.pool.available:
            return False
        pages = windows.pool.take(len(window))
        is_whole = False
        try:
            has_window = await self._read(shelf, keys[window.start :], pages) == len(window)
            is_whole = has_window and await self._restore_state(sequence, keys[-1])
        finally:
            if is_whole:
                windows.replace(sequence.cache, window.start, pages)
            else:
                windows.pool.release(pages)
        return is_whole

    async def _restore_state(self, sequence: Sequence, key: bytes) -> bool:
        return not self._states or await self._read(self._states, [key], [sequence.recurrent.slot]) == 1

    async def _read(self, shelf: _Shelf, keys: list[bytes], indices: list[int]) -> int:
        """Returns how many entries were whole, from the first on."""
        entries = [
            Entry(index, key, str(self._folder.path / shelf.name(key)))
            for key, index in zip(keys, indices, strict=True)
        ]
        done, failure = await shelf.copier.restore(entries)
        if done < len(keys):
            self._warn_once(failure, "Its tokens are computed again.")
            await self._folder.remove(shelf.name(keys[done]))
        return done

    async def _keep_saving(self) -> None:
        while True:
            sequence = await self._unsaved.get()
            try:
                await self._save(self._unsaved_keys.pop(sequence), is_last_time=bool(sequence.finish_reason))
            except OSError as error:
                self._warn_once(str(error.strerror), "New prompts are not kept there while that lasts.")
            except NumoeError:
                pass  # The engine hears of a lost worker by itself.
            finally:
                self._unsaved.task_done()

    async def _save(self, keys: list[bytes], is_last_time: bool) -> None:
        room = self._folder.limit - (self._states.copier.entry_bytes if self._states else 0)  # A longer text is cut.
        keys = keys[: max(0, room) // sum(shelf.copier.entry_bytes for shelf in self._page_shelves)]
        names = self._names_of(keys)
        for shelf, at_once in (*((shelf, _ENTRIES_AT_ONCE) for shelf in self._page_shelves), (self._states, 1)):
            if shelf is None:
                continue
            missing = [key for key in keys if shelf.name(key) not in self._folder and shelf.locate(key)]
            for first in range(0, len(missing), at_once):
                self._folder.mark_used(names)
                await self._write(shelf, missing[first : first + at_once])
        self._folder.mark_used(names)
        if is_last_time:
            await self._folder.store_use(names)

    async def _write(self, shelf: _Shelf, keys: list[bytes]) -> None:
        """The scheduler does not wait for this. So an entry is dropped if its page was given away meanwhile."""
        locations = {key: location for key in keys if (location := shelf.locate(key))}
        async with self._folder.new_files(len(locations), shelf.copier.entry_bytes) as paths:
            files = dict(zip(locations, paths, strict=True))
            entries = [Entry(locations[key].number, key, str(files[key])) for key in files]
            done, failure = await shelf.copier.save(entries)
            whole = [key for key in list(files)[:done] if shelf.locate(key) == locations[key]]
            await self._folder.add({shelf.name(key): files[key] for key in whole}, shelf.copier.entry_bytes)
        if failure:
            raise OSError(0, failure)

    def _warn_once(self, failure: str, consequence: str) -> None:
        if failure and failure not in self._warnings:
            self._warnings.add(failure)
            log.warning("The prefix cache in %s: %s. %s", self._folder.path, failure, consequence)
