"""Has a cluster's workers copy pages or recurrent states to entries on disk, and back."""

import asyncio
import hashlib
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import NamedTuple

from numoe.cache_entries import HEADER, DamagedEntryError, failure_text, lay_out, read_parts, write_parts
from numoe.plan import CacheItem
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.cluster.launchers import Connection

_MESSAGE_BYTES = 8 << 20  # A remote worker's parts travel in messages of about this size.

_Sizes = dict[str, int]  # The keys are the names of parts.


class Entry(NamedTuple):
    number: int  # This names a page or a slot.
    key: bytes
    path: str

    def message(self) -> pb.CacheEntry:
        return pb.CacheEntry(index=self.number, key=self.key, path=self.path)


class Outcome(NamedTuple):
    done: int  # This many entries were copied, from the first on.
    failure: str = ""  # This is for the user. It is empty if a file was gone.


class CacheCopier:
    """A local worker opens the files itself. For a remote worker, the orchestrator does."""

    def __init__(self, cluster: Cluster, kind: CacheItem) -> None:
        self._cluster = cluster
        self._caches: dict[int, list[_Sizes]] = {}  # The keys are the workers' numbers.
        self._savers: dict[str, int] = {}  # Where several workers hold a part, the first saves it.
        sizes: _Sizes = {}
        for index, member in enumerate(cluster.members):
            for cache in member.caches.caches:
                if cache.kind == kind:
                    self._caches.setdefault(index, []).append(dict(cache.parts))
                    for name in cache.parts:
                        self._savers.setdefault(name, index)
                    sizes.update(cache.parts)
        self._offsets, self.entry_bytes = lay_out(sizes)
        # Only a copier with the same format can read these entries.
        self.format = hashlib.sha256(HEADER + repr((kind, sorted(sizes.items()))).encode()).digest()

    async def save(self, entries: Sequence[Entry]) -> Outcome:
        """The entries' files must exist."""
        return await _all_of((self._save_on(index, entries) for index in set(self._savers.values())), len(entries))

    async def restore(self, entries: Sequence[Entry]) -> Outcome:
        return await _all_of((self._restore_on(index, entries) for index in self._caches), len(entries))

    async def _save_on(self, index: int, entries: Sequence[Entry]) -> Outcome:
        worker = self._cluster.workers[index]
        async with self._cluster.errors():
            if self._cluster.plan.workers[index].address:
                return await self._save_from_remote(worker, self._caches[index], entries)
            names = [name for name, saver in self._savers.items() if saver == index]
            transfer = self._transfer(names, map(Entry.message, entries))
            reply = await worker.stub.SaveCache(transfer, metadata=worker.metadata)
        return Outcome(reply.done, reply.failure)

    async def _restore_on(self, index: int, entries: Sequence[Entry]) -> Outcome:
        worker = self._cluster.workers[index]
        async with self._cluster.errors():
            if self._cluster.plan.workers[index].address:
                return await self._restore_to_remote(worker, self._caches[index], entries)
            names = [name for cache in self._caches[index] for name in cache]
            transfer = self._transfer(names, map(Entry.message, entries))
            reply = await worker.stub.RestoreCache(transfer, metadata=worker.metadata)
        return Outcome(reply.done, reply.failure)

    async def _save_from_remote(self, worker: Connection, caches: list[_Sizes], entries: Sequence[Entry]) -> Outcome:
        for done, entry in enumerate(entries):
            for sizes in _in_messages(caches):
                transfer = self._transfer(sizes, [pb.CacheEntry(index=entry.number)])
                reply = await worker.stub.SaveCache(transfer, metadata=worker.metadata)
                parts = {name: reply.parts[name] for name in sizes}
                try:
                    await asyncio.to_thread(write_parts, entry.path, entry.key, self._offsets, parts)
                except OSError as error:
                    return Outcome(done, failure_text(error))
        return Outcome(len(entries))

    async def _restore_to_remote(self, worker: Connection, caches: list[_Sizes], entries: Sequence[Entry]) -> Outcome:
        for done, entry in enumerate(entries):
            for sizes in _in_messages(caches):
                try:
                    parts = await asyncio.to_thread(read_parts, entry.path, entry.key, self._offsets, sizes)
                except (OSError, DamagedEntryError) as error:
                    return Outcome(done, failure_text(error))
                transfer = self._transfer(sizes, [pb.CacheEntry(index=entry.number, parts=parts)])
                await worker.stub.RestoreCache(transfer, metadata=worker.metadata)
        return Outcome(len(entries))

    def _transfer(self, names: Iterable[str], entries: Iterable[pb.CacheEntry]) -> pb.CacheTransfer:
        offsets = {name: self._offsets[name] for name in names}
        return pb.CacheTransfer(epoch=self._cluster.plan.epoch, offsets=offsets, entries=entries)


async def _all_of(copies: Iterable[Awaitable[Outcome]], entry_count: int) -> Outcome:
    """Returns the worst of the workers' outcomes.

    It waits for every worker, even after one has failed, since each may still be writing to a page.
    """
    outcomes = []
    for outcome in await asyncio.gather(*copies, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        outcomes.append(outcome)
    # There are no copies if no worker has this kind of cache, as when every layer has a window.
    return min(outcomes, default=Outcome(entry_count))


def _in_messages(caches: list[_Sizes]) -> Iterator[_Sizes]:
    """No cache is divided between two messages."""
    message: _Sizes = {}
    for cache in caches:
        if message and sum(message.values()) + sum(cache.values()) > _MESSAGE_BYTES:
            yield message
            message = {}
        message = message | cache
    yield message
