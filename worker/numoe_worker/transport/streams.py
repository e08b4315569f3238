"""Runs a grant whose stages are on several hosts. The first stage's worker takes each step to the others in turn.

Each grant has a thread and streams of its own. So while one is away, this host computes the next.
"""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.plan import WorkerPlan
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor.steps import REPORT_SECONDS

_Stream = tuple[queue.SimpleQueue[pb.Leg | None], Any]


class Link:
    """Long-lived streams to one remote worker. If it dies or is cut off, the channel's pings end them."""

    def __init__(self, worker: WorkerPlan, security: Security) -> None:
        self._name, self._metadata = worker.name, rpc.credentials(security.worker_token)
        self._channel = security.channel(worker.address, options=rpc.WORKER_CHANNEL_OPTIONS)
        self._stub = worker_pb2_grpc.WorkerStub(self._channel)
        self._idle: list[_Stream] = []
        self._open: list[_Stream] = []

    def run(self, leg: pb.Leg) -> pb.LegResult:
        try:
            stream = self._idle.pop()
        except IndexError:
            requests = queue.SimpleQueue[pb.Leg | None]()
            stream = requests, self._stub.Pass(iter(requests.get, None), metadata=self._metadata)
            self._open.append(stream)
        stream[0].put(leg)
        try:
            result: pb.LegResult = next(stream[1])
        except (grpc.RpcError, StopIteration):
            raise UnavailableError(
                f"Worker {self._name} cannot be reached from the first: {stream[1].details()}"
            ) from None
        self._idle.append(stream)
        return result

    def close(self) -> None:
        for requests, _ in self._open:
            requests.put(None)
        self._channel.close()


def run_across(
    grant: pb.RunRequest, legs: Sequence[Callable[[pb.Leg], pb.LegResult]], is_recalled: Callable[[], bool]
) -> Iterator[pb.RunReport]:
    leg, reported = pb.Leg(step=grant), 0.0
    leg.step.steps = 1
    report = pb.RunReport(results=[pb.SegmentResult() for _ in grant.segments])
    for done in range(grant.steps):
        for segment, asked in zip(leg.step.segments, grant.segments, strict=True):
            segment.forced[:] = asked.forced[done : done + 1]
        for run in legs:
            leg.rows = (result := run(leg)).rows
        is_over = done + 1 == grant.steps or is_recalled()
        for segment, new, whole in zip(leg.step.segments, result.report.results, report.results, strict=True):
            whole.MergeFrom(new)
            is_over = is_over or not _advance(segment, new.tokens[0])
        if is_over or time.monotonic() > reported + REPORT_SECONDS:
            yield report
            report, reported = pb.RunReport(results=[pb.SegmentResult() for _ in grant.segments]), time.monotonic()
        if is_over:
            return


def _advance(segment: pb.Segment, token: int) -> bool:
    """As grant.c does within one host. Says whether the sequence goes on."""
    segment.position += len(segment.tokens)
    segment.tokens[:] = [token]
    segment.state.source, segment.state.settled = segment.state.slot, min(segment.position, segment.state.settles)
    if segment.recent:
        segment.recent[:] = [*segment.recent, token][-segment.sampling.repeat_last_n :]
    return token >= 0 and token not in segment.stop_tokens
