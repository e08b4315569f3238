"""Runs the scheduler's grants on the cluster, and lets each request follow its sequences."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from numoe.errors import DeadlineError, NumoeError
from numoe_orchestrator.cluster import Cluster
from numoe_orchestrator.scheduling.scheduler import SERVED, Grant, Scheduler
from numoe_orchestrator.scheduling.sequence import Sequence


@dataclass
class Timeline:
    """A sequence's moments, on the monotonic clock. 0 means not yet."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


class Engine:
    def __init__(self, cluster: Cluster, scheduler: Scheduler) -> None:
        self.scheduler, self._cluster = scheduler, cluster
        self._followers: dict[Sequence, tuple[asyncio.Event, Timeline]] = {}
        self._changed = asyncio.Event()  # The grant that is running should end, or there should be one.
        self._failure: NumoeError | None = None

    async def follow(
        self, timelines: Mapping[Sequence, Timeline], seconds: float | None = None
    ) -> AsyncGenerator[None, None]:
        """Yields whenever a sequence has advanced. Closing this cancels them, and so does the end of the time.

        A slow reader holds nothing up: it finds more tokens when it looks again.
        """

        def time_out() -> None:
            for sequence in (sequence for sequence in timelines if not sequence.finish_reason):
                sequence.fail(DeadlineError(f"The request took more than the service's limit of {seconds:g} s."))
            advanced.set()
            self.recall()

        advanced = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(seconds, time_out) if seconds else None
        self._followers |= {sequence: (advanced, timeline) for sequence, timeline in timelines.items()}
        try:
            if not self._failure:
                self.scheduler.waiting += timelines
                self.recall()
            while advanced.is_set() or not all(sequence.finish_reason for sequence in timelines):
                if self._failure and not all(sequence.finish_reason for sequence in timelines):
                    raise type(self._failure)(str(self._failure))
                await advanced.wait()
                advanced.clear()
                if error := next((sequence.error for sequence in timelines if sequence.error), None):
                    raise error
                yield
        finally:
            if timer:
                timer.cancel()
            for sequence in timelines:
                sequence.finish_reason = sequence.finish_reason or "abort"
                del self._followers[sequence]
            self.recall()

    async def complete(self, sequence: Sequence, seconds: float | None = None) -> None:
        async for _ in self.follow({sequence: Timeline()}, seconds):
            pass

    def recall(self) -> None:
        """Has the scheduler look again after the current step."""
        self._changed.set()

    async def run(self) -> NumoeError:
        """Works until the cluster fails, then fails every request, and returns the cause."""
        try:
            while True:
                await self._cluster.unless_failed(self._changed.wait(), is_work=False)
                await self._cluster.unless_failed(self._work())
        except NumoeError as error:
            self.fail(error)
            return error

    def fail(self, error: NumoeError) -> None:
        self._failure = self._failure or error
        self.scheduler.waiting.clear()
        self.scheduler.running.clear()
        for advanced, _ in self._followers.values():
            advanced.set()

    async def _work(self) -> None:
        while True:
            self._changed.clear()
            if not (grant := self.scheduler.next_grant()):
                return
            await self._run(grant)

    async def _run(self, grant: Grant) -> None:
        followers, started = [self._followers[sequence] for sequence in grant.rows], time.monotonic()
        for _, timeline in followers:
            timeline.scheduled = timeline.scheduled or started
        async for report in self._cluster.run(grant.request(), self._changed):
            now = time.monotonic()
            self.scheduler.record(grant, report, now - started)
            started = now
            if grant.is_stale:
                self.recall()
            for (advanced, timeline), result in zip(followers, report.results, strict=True):
                if grant.model == SERVED and (result.tokens or result.logprobs):
                    timeline.first_token, timeline.last_token = timeline.first_token or now, now
                    advanced.set()
