"""Runs the scheduler's grants on the cluster, and lets each request follow its sequence."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from numoe.errors import BusyError, NumoeError
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster import Cluster
from numoe_orchestrator.scheduler import Grant, Scheduler, Sequence

MAX_WAITING = 1024


@dataclass
class Timeline:
    """A request's moments, on the monotonic clock. 0 means not yet."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


class Engine:
    def __init__(self, cluster: Cluster, max_running: int) -> None:
        model = cluster.plan.models[0]
        self.scheduler = Scheduler(model.pages, model.step_rows, max_running)
        self._cluster = cluster
        self._followers: dict[Sequence, tuple[asyncio.Event, Timeline]] = {}
        self._changed = asyncio.Event()  # A request has come or gone since the last grant was made.
        self._failure: NumoeError | None = None

    async def follow(self, sequence: Sequence, timeline: Timeline) -> AsyncGenerator[None, None]:
        """Yields whenever the sequence has advanced. Closing this cancels it.

        A slow reader holds nothing up: it finds more tokens when it looks again.
        """
        if len(self.scheduler.waiting) >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} requests are waiting already. Try again later.")
        advanced = asyncio.Event()
        self._followers[sequence] = advanced, timeline
        try:
            if not self._failure:
                self.scheduler.waiting.append(sequence)
                self._changed.set()
            while not sequence.finish_reason and not self._failure:
                await advanced.wait()
                advanced.clear()
                yield
            if advanced.is_set():
                yield
            if self._failure and not sequence.finish_reason:
                raise type(self._failure)(str(self._failure))
            if sequence.finish_reason == "error":
                raise NumoeError("The model's logits are not numbers. Its weights may be damaged.")
        finally:
            sequence.finish_reason = sequence.finish_reason or "abort"
            del self._followers[sequence]
            self._changed.set()

    async def complete(self, sequence: Sequence, timeline: Timeline | None = None) -> None:
        async for _ in self.follow(sequence, timeline or Timeline()):
            pass

    async def run(self) -> NumoeError:
        """Works until the cluster fails, then fails every request, and returns the cause."""
        try:
            while True:
                await self._cluster.unless_failed(self._changed.wait(), is_work=False)
                await self._cluster.unless_failed(self._drain())
        except NumoeError as error:
            self.fail(error)
            return error

    def fail(self, error: NumoeError) -> None:
        self._failure = self._failure or error
        self.scheduler.waiting.clear()
        self.scheduler.running.clear()
        for advanced, _ in self._followers.values():
            advanced.set()

    def _next_grant(self) -> Grant | None:
        self._changed.clear()
        return self.scheduler.next_grant()

    async def _drain(self) -> None:
        while grant := self._next_grant():
            followers = {sequence: self._followers[sequence] for sequence in grant.rows}
            for _, timeline in followers.values():
                timeline.scheduled = timeline.scheduled or time.monotonic()
            request = pb.RunRequest(segments=grant.segments(), steps=grant.steps)
            async for report in self._cluster.run(request, self._changed):
                self.scheduler.record(grant, report)
                for (advanced, timeline), result in zip(followers.values(), report.results, strict=True):
                    if result.tokens:
                        timeline.last_token = time.monotonic()
                        timeline.first_token = timeline.first_token or timeline.last_token
                    advanced.set()
