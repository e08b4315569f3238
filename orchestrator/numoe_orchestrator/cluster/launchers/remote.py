"""Reaches a `numoe worker`: asks what it has, times the link, and sends it its weights."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

import grpc

from numoe import rpc
from numoe.checkpoint.byte_ranges import ByteRange, digests_of, files_of, fingerprint, ranges_of
from numoe.checkpoint.stamps import Stamp, check_unchanged
from numoe.checkpoint.tensor import Checkpoint
from numoe.errors import InputError, UnavailableError
from numoe.models.model import LanguageModel
from numoe.plan import ModelPlan
from numoe.plan_proto import worker_from_proto
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_orchestrator.cluster.launchers import Connection
from numoe_orchestrator.hardware.machine import Host

ANSWER_SECONDS = 2
_LINK_TRIAL_BYTES = 256 << 10
_LINK_TRIALS = 3
_CHUNK_BYTES = 4 << 20
_SERVICE = secrets.token_hex(16)  # Remote workers know this service by this name.

# The loss of a worker should not make the orchestrator read the whole model again.
_known_digests: dict[tuple[Stamp, ...], dict[ByteRange, bytes]] = {}


@asynccontextmanager
async def connection_to(name: str, address: str) -> AsyncIterator[Connection]:
    security = Security.from_environment()
    channel: grpc.aio.Channel = security.channel(address, grpc.aio, rpc.WORKER_CHANNEL_OPTIONS)
    async with channel:
        yield Connection(name, worker_pb2_grpc.WorkerStub(channel), rpc.credentials(security.worker_token))


@asynccontextmanager
async def claimed(name: str, address: str) -> AsyncIterator[Connection]:
    """No other service can take the worker until the connection is closed."""
    async with connection_to(name, address) as worker:
        claim = worker.stub.Claim(pb.ClaimRequest(service=_SERVICE), metadata=worker.metadata)
        with _errors_of(name):
            await claim.read()
        yield worker


async def describe_host(name: str, address: str, wait_seconds: float = 0) -> Host:
    """Waits up to `wait_seconds` for the worker to start listening."""
    async with connection_to(name, address) as worker:
        with _errors_of(name):
            reply = await worker.stub.Describe(
                pb.DescribeRequest(service=_SERVICE),
                metadata=worker.metadata,
                timeout=wait_seconds or ANSWER_SECONDS,
                wait_for_ready=bool(wait_seconds),
            )
            if reply.protocol != rpc.PROTOCOL:
                raise InputError(
                    f"Worker {name} speaks protocol {reply.protocol}, and this numoe {rpc.PROTOCOL}. "
                    "Install one version on all hosts."
                )
            if reply.is_taken:
                raise UnavailableError(f"Worker {name} serves another service.")
            empty_seconds = await _round_trip_seconds(worker, 0)
            full_seconds = await _round_trip_seconds(worker, _LINK_TRIAL_BYTES)
    # On a fast link, noise can make the difference 0 or less.
    transfer_seconds = max(full_seconds - empty_seconds, full_seconds / 10)
    return Host(
        worker=replace(worker_from_proto(reply.host.worker), name=name, address=address),
        memory=reply.host.memory,
        bandwidth=reply.host.rates.bytes_per_second,
        arithmetic=reply.host.rates.int8_ops_per_second,
        link=_LINK_TRIAL_BYTES / transfer_seconds,
        round_trip=empty_seconds,
    )


def manifest_for(model: LanguageModel, plan: ModelPlan, worker: int) -> pb.Manifest:
    """Lists the bytes of the checkpoint that a worker needs. The first call reads them all, to hash them."""
    checkpoint = model.checkpoint
    ranges = ranges_of(checkpoint, _tensor_names_for(model, plan, worker))
    digests = _known_digests.setdefault(checkpoint.stamps, {})
    unread = [byte_range for byte_range in ranges if byte_range not in digests]
    new_digests = digests_of(unread)
    check_unchanged(checkpoint.stamps)
    digests.update(zip(unread, new_digests, strict=True))
    return pb.Manifest(
        name=os.path.basename(os.path.abspath(checkpoint.path)),
        is_folder=checkpoint.path.is_dir(),
        fingerprint=fingerprint(checkpoint),
        files={file.name: file.stat().st_size for file in files_of(checkpoint.path)},
        ranges=[
            pb.ByteRange(
                file=byte_range.file.name, offset=byte_range.offset, size=byte_range.size, digest=digests[byte_range]
            )
            for byte_range in ranges
        ],
    )


async def deliver(worker: Connection, checkpoint: Checkpoint, manifest: pb.Manifest) -> int:
    """Sends the worker whatever it lacks of the manifest. Returns the number of bytes that it has sent."""
    files = {file.name: file for file in files_of(checkpoint.path)}
    with _errors_of(worker.name):
        reply = await worker.stub.FindMissing(manifest, metadata=worker.metadata)
        missing = list(reply.ranges)
        if missing:
            await worker.stub.Receive(_deliveries(manifest, missing, files), metadata=worker.metadata)
    return sum(manifest.ranges[index].size for index in missing)


@contextmanager
def _errors_of(name: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise UnavailableError(f"Worker {name} does not answer: {error.details()!s:.200}") from None
        raise rpc.error_of(error.code(), f"Worker {name} refuses. {error.details()}") from None


async def _round_trip_seconds(worker: Connection, padding_bytes: int) -> float:
    """Returns the best time of a few trials."""
    request = pb.DescribeRequest(padding=bytes(padding_bytes))
    times = []
    for _ in range(_LINK_TRIALS):
        started = time.perf_counter()
        await worker.stub.Describe(request, metadata=worker.metadata, timeout=2 * ANSWER_SECONDS)
        times.append(time.perf_counter() - started)
    return min(times)


def _tensor_names_for(model: LanguageModel, plan: ModelPlan, worker: int) -> list[str]:
    names: set[str] = set()
    for stage in plan.stages:
        if stage.worker == worker:
            for layer in stage.layers:
                names.update(model.stage_shapes(layer), model.global_shapes(layer))
    for shard in plan.shards:
        if shard.worker == worker:
            names.update(model.module_shapes(shard.kind, shard.layer))
    return [name for name in model.checkpoint.tensors if name in names]


async def _deliveries(manifest: pb.Manifest, indices: list[int], files: dict[str, Path]) -> AsyncIterator[pb.Delivery]:
    yield pb.Delivery(manifest=manifest, ranges=indices)
    for index in indices:
        byte_range = manifest.ranges[index]
        with open(files[byte_range.file], "rb") as file:
            file.seek(byte_range.offset)
            for done in range(0, byte_range.size, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, byte_range.size - done)
                chunk = await asyncio.to_thread(file.read, size)
                yield pb.Delivery(chunk=chunk)
