"""Runs the scheduler's batches on the cluster, and lets each request follow its sequences."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from numoe.errors import DeadlineError, NumoeError
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.engine.batch import SERVED, Batch
from numoe_orchestrator.engine.kv_cache.disk import DiskTier
from numoe_orchestrator.engine.pictures import Encoding
from numoe_orchestrator.engine.scheduler import Scheduler
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.engine.turns import Turns


@dataclass
class Timeline:
    """When things happened to a sequence, on the monotonic clock. 0 means not yet."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


class _Follower(NamedTuple):
    advanced: asyncio.Event  # All the sequences of a request have the same event.
    timeline: Timeline


def timed_out(seconds: float) -> DeadlineError:
    return DeadlineError(f"The request took more than the service's limit of {seconds:g} s.")


class Engine:
    """Runs a lane for each host, so that all can work at once. A lane is a loop that keeps one batch in flight."""

    def __init__(
        self, max_running: int, draft_lengths: DraftLengths, disk: DiskTier | None, turns: Turns, most_outputs: int
    ) -> None:
        self._turns = turns
        self.scheduler = Scheduler(max_running, draft_lengths, disk, most_outputs)
        self._disk = disk
        self._followers: dict[Sequence, _Follower] = {}
        # Each lane has an event. Setting it ends the lane's multi-step, or wakes the lane if it is idle.
        self._lane_events: list[asyncio.Event] = []
        self._idle_lanes: set[asyncio.Event] = set()
        self._is_pausing = False
        self._failure: NumoeError | None = None

    @property
    def needed_context(self) -> int:
        """The most tokens of KV cache that any sequence may come to need."""
        unfinished = _unfinished(self._followers)
        return max((sequence.policy.max_input_count(sequence) for sequence in unfinished), default=0)

    async def follow(
        self, timelines: Mapping[Sequence, Timeline], seconds: float | None = None
    ) -> AsyncGenerator[None, None]:
        """Runs the sequences, and yields whenever any has advanced. Closing the generator cancels them.

        They fail if they take more than `seconds`. A slow caller holds nothing up: it just finds more new tokens.
        """
        advanced = asyncio.Event()
        timer = None
        if seconds:
            timer = asyncio.get_running_loop().call_later(seconds, self._time_out, timelines, seconds)
        for sequence, timeline in timelines.items():
            self._followers[sequence] = _Follower(advanced, timeline)
        try:
            if not self._failure:
                self.scheduler.add(timelines)
                self.reschedule()
            while advanced.is_set() or _unfinished(timelines):
                if self._failure and _unfinished(timelines):
                    # Each request raises an exception of its own, so that their tracebacks do not pile up.
                    raise type(self._failure)(str(self._failure))
                await advanced.wait()
                advanced.clear()
                for sequence in timelines:
                    if sequence.error:
                        raise sequence.error
                yield
        finally:
            if timer:
                timer.cancel()
            for sequence in timelines:
                sequence.finish_reason = sequence.finish_reason or "abort"
                del self._followers[sequence]
            self.reschedule()

    async def complete(self, sequence: Sequence, seconds: float | None = None) -> None:
        async for _ in self.follow({sequence: Timeline()}, seconds):
            pass

    def reschedule(self) -> None:
        """Has the scheduler look again after the current step."""
        for event in self._lane_events:
            event.set()

    def pause(self) -> None:
        """Has `run` return after the current step."""
        self._is_pausing = True
        self.reschedule()

    def unpause(self) -> None:
        self._is_pausing = False

    async def run(self, cluster: Cluster) -> None:
        """Runs steps until it is paused. Raises if the cluster fails."""
        lanes = 1 + len(cluster.plan.later_hosts(SERVED))
        self._lane_events = [asyncio.Event() for _ in range(lanes)]
        self.scheduler.start(cluster.plan.models, lanes, cluster.has_kept_caches, cluster.plan.encoder)
        try:
            async with self._using_disk(cluster):
                await cluster.unless_failed(*(self._run_lane(cluster, event) for event in self._lane_events))
        finally:
            self._turns.give_up(self._lane_events[0])
            self._idle_lanes.clear()
            for failed in self.scheduler.stop():
                self._followers[failed].advanced.set()

    def fail(self, error: NumoeError) -> None:
        """Fails every sequence, now and from now on."""
        self._failure = self._failure or error
        self.scheduler.clear()
        for follower in self._followers.values():
            follower.advanced.set()

    def _using_disk(self, cluster: Cluster) -> AbstractAsyncContextManager[None]:
        if self._disk is None:
            return nullcontext()
        return self._disk.attached(cluster, self.scheduler.admission.cache, self._on_restored)

    def _on_restored(self, sequence: Sequence, page_count: int) -> None:
        self.scheduler.end_restoring(sequence, page_count)
        self.reschedule()

    def _time_out(self, sequences: Collection[Sequence], seconds: float) -> None:
        for sequence in sequences:
            if not sequence.finish_reason:
                sequence.fail(timed_out(seconds))
            self._followers[sequence].advanced.set()
        self.reschedule()

    async def _run_lane(self, cluster: Cluster, event: asyncio.Event) -> None:
        while not self._is_pausing:
            event.clear()
            batch = self.scheduler.next_batch()
            if batch is None:
                self._turns.give_up(event)
                self._idle_lanes.add(event)
                await event.wait()
                self._idle_lanes.remove(event)
                continue
            if len(self._lane_events) == 1:  # A model that has several hosts is loaded alone.
                await self._turns.take(event)
            if isinstance(batch, Encoding):
                await self._run_encoding(cluster, batch)
            else:
                await self._run_batch(cluster, batch, event)
                self.scheduler.end(batch)
            for idle_lane in self._idle_lanes:
                idle_lane.set()

    async def _run_encoding(self, cluster: Cluster, encoding: Encoding) -> None:
        follower = self._followers.get(encoding.sequence)
        if follower:
            follower.timeline.scheduled = follower.timeline.scheduled or time.monotonic()
        is_done = await cluster.encode(encoding.work)
        self.scheduler.end_encoding(encoding, is_done)

    async def _run_batch(self, cluster: Cluster, batch: Batch, interrupt: asyncio.Event) -> None:
        # A request may have left while the batch waited for its turn.
        followers = [self._followers.get(each) or _Follower(asyncio.Event(), Timeline()) for each in batch.rows]
        started = time.monotonic()
        for follower in followers:
            follower.timeline.scheduled = follower.timeline.scheduled or started

        async for step_result in cluster.run(batch.to_step(), interrupt):
            now = time.monotonic()
            self.scheduler.record(batch, step_result, now - started)
            started = now
            if batch.is_stale:
                interrupt.set()
            if batch.model != SERVED:
                continue
            for (advanced, timeline), result in zip(followers, step_result, strict=True):
                if result.tokens or result.logprobs:
                    timeline.first_token = timeline.first_token or now
                    timeline.last_token = now
                advanced.set()


def _unfinished(sequences: Collection[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if not sequence.finish_reason]
