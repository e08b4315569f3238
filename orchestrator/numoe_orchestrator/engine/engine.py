"""Runs the scheduler's grants on the cluster, and lets each request follow its sequences."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from numoe.errors import DeadlineError, NumoeError
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.engine.scheduler import SERVED, Grant, Scheduler
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.speculation import Lengths


@dataclass
class Timeline:
    """A sequence's moments, on the monotonic clock. 0 means not yet."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


class Engine:
    def __init__(self, max_running: int, guesses: Lengths) -> None:
        self.scheduler = Scheduler(max_running, guesses)
        self._followers: dict[Sequence, tuple[asyncio.Event, Timeline]] = {}
        # One for each lane: the grant that it runs should end, or there may be one for it.
        self._changes: list[asyncio.Event] = []
        self._idle: set[asyncio.Event] = set()
        self._is_pausing = False
        self._failure: NumoeError | None = None

    @property
    def longest(self) -> int:
        """The most tokens of KV cache that any sequence may come to need."""
        return max((max(s.max_length, len(s.tokens)) - 1 for s in self._followers if not s.finish_reason), default=0)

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
        for change in self._changes:
            change.set()

    def pause(self) -> None:
        """Has `run` return after the current step."""
        self._is_pausing = True
        self.recall()

    async def run(self, cluster: Cluster) -> None:
        """Raises if the cluster fails. Each host has a lane of grants, so that all can work at once."""
        self._changes = [asyncio.Event() for _ in range(1 + len(cluster.plan.later_hosts(SERVED)))]
        self.scheduler.start(cluster.plan.models, len(self._changes))
        try:
            await cluster.unless_failed(*(self._work(cluster, change) for change in self._changes))
            self._is_pausing = False
        finally:
            self._idle.clear()
            for sequence in self.scheduler.stop():
                self._followers[sequence][0].set()

    def fail(self, error: NumoeError) -> None:
        self._failure = self._failure or error
        self.scheduler.waiting.clear()
        self.scheduler.running.clear()
        for advanced, _ in self._followers.values():
            advanced.set()

    async def _work(self, cluster: Cluster, change: asyncio.Event) -> None:
        while not self._is_pausing:
            change.clear()
            if grant := self.scheduler.next_grant():
                await self._run(cluster, grant, change)
                self.scheduler.end(grant)
                for other in self._idle:
                    other.set()
            else:
                self._idle.add(change)
                await change.wait()
                self._idle.remove(change)

    async def _run(self, cluster: Cluster, grant: Grant, change: asyncio.Event) -> None:
        followers, started = [self._followers[sequence] for sequence in grant.rows], time.monotonic()
        for _, timeline in followers:
            timeline.scheduled = timeline.scheduled or started
        async for report in cluster.run(grant.request(), change):
            now = time.monotonic()
            self.scheduler.record(grant, report, now - started)
            started = now
            if grant.is_stale:
                change.set()
            for (advanced, timeline), result in zip(followers, report.results, strict=True):
                if grant.model == SERVED and (result.tokens or result.logprobs):
                    timeline.first_token, timeline.last_token = timeline.first_token or now, now
                    advanced.set()
