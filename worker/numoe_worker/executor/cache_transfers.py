"""Copies a worker's parts of pages and recurrent states to entries of the prefix cache on disk, and back."""

from collections.abc import Callable

from numoe.cache_entries import DamagedEntryError, failure_text, read_parts, write_parts
from numoe.errors import InputError, UnavailableError
from numoe.v1 import worker_pb2 as pb
from numoe_worker.backends.host.caches import HeldCache
from numoe_worker.executor.executor import Executor


def list_caches(executor: Executor) -> pb.HeldCaches:
    caches = [pb.HeldCache(kind=cache.kind, parts=cache.part_sizes) for cache in executor.held_caches]
    holds_any = any(recorded.backend.memory()["context"] for recorded in executor.models)
    return pb.HeldCaches(caches=caches, holds_any=holds_any)


def save(executor: Executor, transfer: pb.CacheTransfer) -> pb.CacheTransferReply:
    caches = _checked_caches(executor, transfer)
    offsets = dict(transfer.offsets)
    reply = pb.CacheTransferReply()

    def save_one(entry: pb.CacheEntry) -> None:
        parts = {}
        for cache in caches:
            parts.update(cache.read(entry.index))
        wanted = {name: data for name, data in parts.items() if name in offsets}
        if entry.path:
            write_parts(entry.path, entry.key, offsets, wanted)
        else:
            reply.parts.update(wanted)

    return _for_each_entry(transfer, save_one, reply)


def restore(executor: Executor, transfer: pb.CacheTransfer) -> pb.CacheTransferReply:
    caches = _checked_caches(executor, transfer)
    offsets = dict(transfer.offsets)
    sizes = {name: size for cache in caches for name, size in cache.part_sizes.items()}

    def restore_one(entry: pb.CacheEntry) -> None:
        parts = read_parts(entry.path, entry.key, offsets, sizes) if entry.path else dict(entry.parts)
        if {name: len(data) for name, data in parts.items()} != sizes:
            raise InputError("The entry's parts do not fit the plan.")
        for cache in caches:
            cache.write(entry.index, parts)

    return _for_each_entry(transfer, restore_one, pb.CacheTransferReply())


def _for_each_entry(
    transfer: pb.CacheTransfer, copy: Callable[[pb.CacheEntry], None], reply: pb.CacheTransferReply
) -> pb.CacheTransferReply:
    try:
        for entry in transfer.entries:
            copy(entry)
            reply.done += 1
    except (OSError, DamagedEntryError) as error:
        reply.failure = failure_text(error)
    return reply


def _checked_caches(executor: Executor, transfer: pb.CacheTransfer) -> list[HeldCache]:
    """Returns the caches that the transfer names parts of."""
    if transfer.epoch != executor.plan.epoch:
        raise UnavailableError("The transfer is for another plan than the worker holds.")
    caches = [cache for cache in executor.held_caches if any(name in transfer.offsets for name in cache.spans)]
    for cache in caches:
        count = executor.models[0].cache_settings.items_of(cache.kind)
        if not all(0 <= entry.index < count for entry in transfer.entries):
            raise InputError("The transfer's pages or slots do not fit the plan.")
    return caches
