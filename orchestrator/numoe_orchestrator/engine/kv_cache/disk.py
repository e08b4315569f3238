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
_PAGES_AT_ONCE = 16  # One request to the workers saves this many pages. Snapshots are large, and go one at a time.

OnRestored = Callable[[Sequence, int], None]  # It takes the number of pages that the sequence has gained.

log = logging.getLogger(__name__)


class _EntryKind(NamedTuple):
    """One kind of entry, which is pages, the pages of windows, or snapshots."""

    copier: CacheCopier
    digest: bytes  # This is of all that decides an entry's bytes, apart from the tokens.
    locate: Callable[[bytes], Location | None]

    def name(self, key: bytes) -> str:
        return entry_name(self.digest, key)


class DiskTier:
    _pages: _EntryKind
    _states: _EntryKind | None
    _windows: tuple[_EntryKind, WindowPages] | None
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
        """Copies to and from the cluster's workers. `note` and `start_restoring` may be called only inside this."""
        self._pages = self._entry_kind(cluster, "page", cache.locate_page)
        self._states = None
        if cluster.plan.models[0].slots:
            self._states = self._entry_kind(cluster, "state", cache.locate_snapshot)
        self._windows = None
        if cache.windows:
            self._windows = (self._entry_kind(cluster, "window", cache.windows.pool.locate), cache.windows)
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
        kind, windows = self._windows
        return windows.has_last_window(keys, page_count, lambda key: kind.name(key) in self._folder)

    @property
    def _page_kinds(self) -> list[_EntryKind]:
        if not self._windows:
            return [self._pages]
        window_kind, _ = self._windows
        return [self._pages, window_kind]

    def _entry_kind(self, cluster: Cluster, item: CacheItem, locate: Callable[[bytes], Location | None]) -> _EntryKind:
        copier = CacheCopier(cluster, item)
        model = cluster.plan.models[0]
        facts = (self._weights, model.quantize, model.changes, model.key_type, model.value_type, copier.format)
        return _EntryKind(copier, hashlib.sha256(repr(facts).encode()).digest(), locate)

    def _names_of(self, keys: list[bytes]) -> list[str]:
        kinds = [*self._page_kinds, self._states] if self._states else self._page_kinds
        return [kind.name(key) for key in keys for kind in kinds]

    async def _restore(self, sequence: Sequence, keys: list[bytes], first: int) -> None:
        try:
            restored = await self._restore_pages(sequence, keys, first)
        except NumoeError:
            restored = 0  # The engine hears of a lost worker by itself.
        self._on_restored(sequence, restored)

    async def _restore_pages(self, sequence: Sequence, keys: list[bytes], first: int) -> int:
        """Returns how many pages the sequence has gained. It has the pages before `first` already."""
        restored = await self._read(self._pages, keys[first:], sequence.cache.pages[first : len(keys)])
        if not self._states and not self._windows:
            return restored
        # The pages are no use without the window and the state that follow the last of them.
        if first + restored == len(keys) and await self._restore_ending(sequence, keys):
            return restored
        return 0

    async def _restore_ending(self, sequence: Sequence, keys: list[bytes]) -> bool:
        """Restores the last window and the state. The sequence keeps its own window unless both are whole."""
        if not self._windows:
            return await self._restore_state(sequence, keys[-1])
        kind, windows = self._windows
        window = windows.last_window(len(keys))
        if len(window) > windows.pool.available:
            return False
        pages = windows.pool.take(len(window))
        is_whole = False
        try:
            has_window = await self._read(kind, keys[window.start :], pages) == len(window)
            is_whole = has_window and await self._restore_state(sequence, keys[-1])
        finally:
            if is_whole:
                windows.replace(sequence.cache, window.start, pages)
            else:
                windows.pool.release(pages)
        return is_whole

    async def _restore_state(self, sequence: Sequence, key: bytes) -> bool:
        """Returns whether the sequence has the state that it needs, which may be none."""
        if not self._states:
            return True
        return await self._read(self._states, [key], [sequence.recurrent.slot]) == 1

    async def _read(self, kind: _EntryKind, keys: list[bytes], indices: list[int]) -> int:
        """Returns how many entries were whole, from the first on."""
        entries = [
            Entry(index, key, str(self._folder.path / kind.name(key))) for key, index in zip(keys, indices, strict=True)
        ]
        done, failure = await kind.copier.restore(entries)
        if done < len(keys):
            self._warn_once(failure, "Its tokens are computed again.")
            await self._folder.remove(kind.name(keys[done]))
        return done

    async def _keep_saving(self) -> None:
        while True:
            sequence = await self._unsaved.get()
            try:
                keys = self._unsaved_keys.pop(sequence)
                await self._save(keys, is_finished=bool(sequence.finish_reason))
            except OSError as error:
                self._warn_once(str(error.strerror), "New prompts are not kept there while that lasts.")
            except NumoeError:
                pass  # The engine hears of a lost worker by itself.
            finally:
                self._unsaved.task_done()

    async def _save(self, keys: list[bytes], is_finished: bool) -> None:
        keys = keys[: self._most_pages]
        names = self._names_of(keys)
        for kind in self._page_kinds:
            await self._save_missing(kind, keys, names, _PAGES_AT_ONCE)
        if self._states:
            await self._save_missing(self._states, keys, names, at_once=1)
        self._folder.mark_used(names)
        if is_finished:
            await self._folder.store_use(names)

    @property
    def _most_pages(self) -> int:
        """The folder can hold so many pages of one text, beside one snapshot."""
        free_bytes = self._folder.limit
        if self._states:
            free_bytes -= self._states.copier.entry_bytes
        page_bytes = sum(kind.copier.entry_bytes for kind in self._page_kinds)
        return max(0, free_bytes) // page_bytes

    async def _save_missing(self, kind: _EntryKind, keys: list[bytes], kept_names: list[str], at_once: int) -> None:
        """Writes the entries that the workers have and the folder lacks. `kept_names` are evicted last meanwhile."""
        missing = [key for key in keys if kind.name(key) not in self._folder and kind.locate(key)]
        for first in range(0, len(missing), at_once):
            self._folder.mark_used(kept_names)
            await self._write(kind, missing[first : first + at_once])

    async def _write(self, kind: _EntryKind, keys: list[bytes]) -> None:
        """The scheduler does not wait for this. So an entry is dropped if its page was given away meanwhile."""
        locations = {}
        for key in keys:
            location = kind.locate(key)
            if location:
                locations[key] = location
        async with self._folder.new_files(len(locations), kind.copier.entry_bytes) as paths:
            files = dict(zip(locations, paths, strict=True))
            entries = [Entry(locations[key].number, key, str(files[key])) for key in files]
            done, failure = await kind.copier.save(entries)
            whole = [entry.key for entry in entries[:done] if kind.locate(entry.key) == locations[entry.key]]
            await self._folder.add({kind.name(key): files[key] for key in whole}, kind.copier.entry_bytes)
        if failure:
            raise OSError(0, failure)

    def _warn_once(self, failure: str, consequence: str) -> None:
        if failure and failure not in self._warnings:
            self._warnings.add(failure)
            log.warning("The prefix cache in %s: %s. %s", self._folder.path, failure, consequence)
