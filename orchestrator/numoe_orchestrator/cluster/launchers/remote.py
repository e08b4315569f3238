"""Reaches a `numoe worker`: asks what it has, times the link, and gives it its part of the checkpoint."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import grpc

from numoe import rpc
from numoe.checkpoint import Checkpoint
from numoe.checkpoint.pieces import Piece, digests_of, files_of, fingerprint, pieces_of
from numoe.checkpoint.stamps import Stamp, check_unchanged
from numoe.errors import InputError, UnavailableError
from numoe.plan import ModelPlan
from numoe.plan_proto import worker_from_proto
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_orchestrator.cluster.launchers import Connection
from numoe_orchestrator.hardware.machine import Host

ANSWER_SECONDS = 2
_PROBE_BYTES, _CHUNK_BYTES = 256 << 10, 4 << 20

# A lost worker should not make the orchestrator read the whole model again.
_known_digests: dict[tuple[Stamp, ...], dict[Piece, bytes]] = {}


@asynccontextmanager
async def connection_to(name: str, address: str) -> AsyncIterator[Connection]:
    security = Security.from_environment()
    channel: grpc.aio.Channel = security.channel(address, grpc.aio, rpc.WORKER_CHANNEL_OPTIONS)
    async with channel:
        yield Connection(name, worker_pb2_grpc.WorkerStub(channel), rpc.credentials(security.worker_token))


@contextmanager
def errors_of(name: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise UnavailableError(f"Worker {name} does not answer: {error.details()!s:.200}") from None
        raise rpc.error_of(error.code(), f"Worker {name} refuses. {error.details()}") from None


async def describe_host(name: str, address: str, patience: float = 0) -> Host:
    """With `patience`, it waits so long for the worker to start listening."""

    async def timed(padding: int) -> float:
        started = time.perf_counter()
        await worker.stub.Describe(
            pb.DescribeRequest(padding=bytes(padding)), metadata=worker.metadata, timeout=2 * ANSWER_SECONDS
        )
        return time.perf_counter() - started

    async with connection_to(name, address) as worker:
        with errors_of(name):
            reply = await worker.stub.Describe(
                pb.DescribeRequest(),
                metadata=worker.metadata,
                timeout=patience or ANSWER_SECONDS,
                wait_for_ready=bool(patience),
            )
            if reply.protocol != rpc.PROTOCOL:
                raise InputError(
                    f"Worker {name} speaks protocol {reply.protocol}, and this numoe {rpc.PROTOCOL}. "
                    "Install one version on all hosts."
                )
            empty, full = [min([await timed(padding) for _ in range(3)]) for padding in (0, _PROBE_BYTES)]
    own, rates = replace(worker_from_proto(reply.host.worker), name=name, address=address), reply.host.rates
    link = _PROBE_BYTES / max(full - empty, full / 10)
    return Host(own, reply.host.memory, rates.bytes_per_second, rates.int8_ops_per_second, link, empty)


def manifest_for(checkpoint: Checkpoint, model: ModelPlan, worker: int) -> pb.Manifest:
    shards = [shard for shard in model.shards if shard.worker == worker]
    starts = ("rope_freqs", *(f"blk.{shard.layer}." for shard in shards if shard.kind == "attention"))
    starts += ("output",) * any(shard.kind == "output" for shard in shards)
    table_users = ("embeddings",) if "output.weight" in checkpoint.tensors else ("embeddings", "output")
    starts += ("token_embd",) * any(shard.kind in table_users for shard in shards)
    pieces = pieces_of(checkpoint, [name for name in checkpoint.tensors if name.startswith(starts)])
    digests = _known_digests.setdefault(checkpoint.stamps, {})
    unread = [piece for piece in pieces if piece not in digests]
    new_digests = digests_of(unread)
    check_unchanged(checkpoint.stamps)
    digests.update(zip(unread, new_digests, strict=True))
    return pb.Manifest(
        name=os.path.basename(os.path.abspath(checkpoint.path)),
        is_folder=checkpoint.path.is_dir(),
        fingerprint=fingerprint(checkpoint),
        files={file.name: file.stat().st_size for file in files_of(checkpoint.path)},
        pieces=[
            pb.Piece(file=piece.file.name, offset=piece.offset, size=piece.size, digest=digests[piece])
            for piece in pieces
        ],
    )


async def deliver(worker: Connection, checkpoint: Checkpoint, manifest: pb.Manifest) -> int:
    """Returns the bytes that it had to send."""

    async def deliveries() -> AsyncIterator[pb.Delivery]:
        yield pb.Delivery(manifest=manifest, pieces=indices)
        for piece in lacking:
            with open(files[piece.file], "rb") as file:
                for done in range(0, piece.size, _CHUNK_BYTES):
                    size = min(_CHUNK_BYTES, piece.size - done)
                    yield pb.Delivery(chunk=await asyncio.to_thread(os.pread, file.fileno(), size, piece.offset + done))

    files = {file.name: file for file in files_of(checkpoint.path)}
    with errors_of(worker.name):
        indices = (await worker.stub.Lacks(manifest, metadata=worker.metadata)).pieces
        if lacking := [manifest.pieces[index] for index in indices]:
            await worker.stub.Receive(deliveries(), metadata=worker.metadata)
    return sum(piece.size for piece in lacking)
