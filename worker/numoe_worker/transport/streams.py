"""The transport between hosts: long-lived gRPC streams, on which a step's rows go from one host to the next."""

import queue
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import grpc

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.plan import Plan
from numoe.security import Security
from numoe.step import Step, StepResult
from numoe.step_proto import result_from_proto, step_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc

_PROBE_SECONDS = 2


class HostResult(NamedTuple):
    """What one host's stages give. The last host gives the result, and the others the residual stream."""

    residual: bytes
    result: StepResult
    hosts: int = 1  # This many hosts have had their turn.


class _Stream:
    def __init__(self, stub: worker_pb2_grpc.WorkerStub, metadata: tuple[tuple[str, str], ...]) -> None:
        self.requests: queue.SimpleQueue[pb.PipelineStep | None] = queue.SimpleQueue()  # None ends the stream.
        self.replies = stub.RunStage(iter(self.requests.get, None), metadata=metadata)


class Link:
    """The streams to one remote worker. If the worker dies or is cut off, the channel's pings end them."""

    def __init__(self, plan: Plan, index: int, security: Security) -> None:
        worker = plan.workers[index]
        self._identity = (plan.epoch, index)
        self._name = worker.name
        self._metadata = rpc.credentials(security.worker_token)
        self._channel = security.channel(worker.address, options=rpc.WORKER_CHANNEL_OPTIONS)
        self._stub = worker_pb2_grpc.WorkerStub(self._channel)
        self._idle: list[_Stream] = []
        self._open: list[_Stream] = []

    @cached_property
    def reaches_its_worker(self) -> bool:
        """A plan has the address that the orchestrator uses. From another host it may lead nowhere, or elsewhere."""
        try:
            reply = self._stub.Describe(pb.DescribeRequest(), metadata=self._metadata, timeout=_PROBE_SECONDS)
        except (grpc.RpcError, ValueError):  # The latter means that the link has been closed.
            return False
        return (reply.epoch, reply.worker) == self._identity

    def run(self, step: Step, residual: bytes) -> HostResult:
        """Several threads may call this at once, and each gets a stream of its own."""
        stream = self._take_stream()
        stream.requests.put(pb.PipelineStep(step=step_to_proto(step), residual=residual))
        try:
            reply = next(stream.replies)
        except (grpc.RpcError, StopIteration):
            cause = stream.replies.details()
            raise UnavailableError(f"Worker {self._name} cannot be reached from an earlier host: {cause}") from None
        self._idle.append(stream)
        return HostResult(reply.residual, result_from_proto(reply.result), reply.hosts)

    def close(self) -> None:
        for stream in self._open:
            stream.requests.put(None)
        self._channel.close()

    def _take_stream(self) -> _Stream:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            stream = _Stream(self._stub, self._metadata)
        except ValueError:  # This is how gRPC refuses a call on a channel that has been closed.
            raise UnavailableError(f"The link to worker {self._name} has been closed.") from None
        self._open.append(stream)
        return stream
