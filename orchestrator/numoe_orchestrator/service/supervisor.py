"""Keeps a cluster under the engine: the first, another after each failure, and another for each new placement.

Requests wait while there is no cluster, and are then computed again from their tokens.
"""

import asyncio
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from numoe.checkpoint.stamps import ModelChangedError, check_unchanged
from numoe.errors import NumoeError, UnavailableError
from numoe_orchestrator.cluster.cluster import Cluster, Progress, ignore_progress
from numoe_orchestrator.cluster.launchers.finder import HostFinder
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.planner.workers import remote_workers
from numoe_orchestrator.service.arrangement import Arrangement, Placer, arrange, fits_beside

RETRY_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)  # These are the pauses before each attempt to recover.

log = logging.getLogger(__name__)


class _Switch(NamedTuple):
    """A new arrangement that waits for the engine to pause."""

    arrangement: Arrangement
    outcome: asyncio.Future[None]


class Supervisor:
    arrangement: Arrangement

    def __init__(self, engine: Engine, place: Placer, on_health_change: Callable[[], None]) -> None:
        self.cluster: Cluster | None = None
        self.restarts: Counter[str] = Counter()  # The keys are the workers' names.
        self.is_down = False  # An attempt to bring the workers back has failed, and none has succeeded since.
        self._engine = engine
        self._place = place
        self._on_health_change = on_health_change
        self._finder = HostFinder()
        self._epochs = itertools.count(1 + secrets.randbits(30))  # A remote worker outlives its orchestrators.
        self._pending_switch: _Switch | None = None
        self._standby: Cluster | None = None  # This has a new placement, loaded while the old placement serves.

    @property
    def absent(self) -> list[str]:
        """The names of the remote workers that the plan does without."""
        present = {worker.name for worker in self.cluster.plan.workers} if self.cluster else set()
        return [worker.name for worker in remote_workers(self.arrangement.deployment) if worker.name not in present]

    async def start(self, deployment: Deployment, connect_seconds: float, progress: Progress) -> None:
        hosts = await self._finder.all_of(deployment, connect_seconds)
        self.arrangement = await self._arrange(deployment, hosts, None)
        await self._load(self.arrangement, progress)

    async def run(self, has_answered: Callable[[], bool]) -> None:
        """Ends only by raising: when the workers cannot be brought back, or fail before they have ever answered."""
        while True:
            assert self.cluster
            try:
                await self._engine.run(self.cluster)
                await self._switch()
            except NumoeError as error:
                if not has_answered():
                    raise
                log.error("%s Requests wait while the workers are replaced.", error)
                await self._recover(error)

    async def apply(
        self, deployment: Deployment, counts: Profile | None, approve: Callable[[Arrangement], None]
    ) -> None:
        """Moves to a new placement, unless `approve` raises. Only one call may run at a time.

        After an error, the old placement is in force, or is being brought back.
        """
        try:
            hosts = await self._finder.all_of(deployment)
            new = await self._arrange(deployment, hosts, counts)
            check_unchanged(new.planned.stamps)
            approve(new)
            if fits_beside(new.planned, self.arrangement.planned):
                self._standby = self._cluster_for(new)
                await _start(self._standby, new)
            # `run` makes the switch, once the engine has paused.
            outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._pending_switch = _Switch(new, outcome)
            self._engine.pause()
            await outcome
        except NumoeError:
            self._standby = None  # A cluster that fails to start has stopped its workers.
            raise
        finally:
            await self._finder.keep_only(self.arrangement.deployment)

    async def close(self) -> None:
        for cluster in (self.cluster, self._standby):
            if cluster:
                await cluster.close()
        self._finder.close()

    async def _switch(self) -> None:
        assert self.cluster
        assert self._pending_switch
        new, outcome = self._pending_switch
        self._pending_switch = None
        try:
            await self.cluster.close()
            if self._standby:
                self.cluster = self._standby
                self.arrangement = new
                self._standby = None
            else:
                await self._load(new)
        except NumoeError as error:
            outcome.set_exception(type(error)(f"{error} The old placement is being brought back."))
            raise
        outcome.set_result(None)

    async def _recover(self, cause: NumoeError) -> None:
        assert self.cluster
        if self.cluster.is_loaded:
            self._count_restarts(self.cluster)
        await self.cluster.close()
        old = self.arrangement
        for seconds in RETRY_SECONDS:
            await asyncio.sleep(seconds)
            try:
                await self._load(await self._for_hosts_that_answer(old))
            except ModelChangedError as error:
                raise UnavailableError(str(error)) from None
            except NumoeError as error:
                cause = error
                log.error("%s", error)
                self._set_down(True)
                continue
            self._set_down(False)
            if self.absent:
                log.info("The workers are back, without %s.", ", ".join(self.absent))
            else:
                log.info("The workers are back.")
            return
        raise UnavailableError(f"The workers did not come back in {len(RETRY_SECONDS)} attempts. {cause}")

    async def _for_hosts_that_answer(self, old: Arrangement) -> Arrangement:
        if not remote_workers(old.deployment):
            return old
        hosts = await self._finder.those_that_answer(old.deployment)
        return await self._arrange(old.deployment, hosts, old.counts)

    def _count_restarts(self, cluster: Cluster) -> None:
        """A failure that no one worker caused counts for them all."""
        for index, worker in enumerate(cluster.plan.workers):
            if index in cluster.lost or not cluster.lost:
                self.restarts[worker.name] += 1

    def _set_down(self, is_down: bool) -> None:
        self.is_down = is_down
        self._on_health_change()

    async def _arrange(self, deployment: Deployment, hosts: tuple[Host, ...], counts: Profile | None) -> Arrangement:
        return await asyncio.to_thread(arrange, self._place, deployment, hosts, counts)

    def _cluster_for(self, arrangement: Arrangement) -> Cluster:
        return Cluster(replace(arrangement.planned.plan, epoch=next(self._epochs)))

    async def _load(self, arrangement: Arrangement, progress: Progress = ignore_progress) -> None:
        self.cluster = self._cluster_for(arrangement)
        await _start(self.cluster, arrangement, progress)
        self.arrangement = arrangement


async def _start(cluster: Cluster, arrangement: Arrangement, progress: Progress = ignore_progress) -> None:
    """The workers open the model's files by name, so those must be the planned files both before and after."""
    check_unchanged(arrangement.planned.stamps)
    await cluster.start(arrangement.model, progress)
    try:
        check_unchanged(arrangement.planned.stamps)
    except NumoeError:
        await cluster.close()
        raise
