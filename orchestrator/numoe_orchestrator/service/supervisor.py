"""Gives the engine a cluster, repairs the cluster after a failure, and starts another for each new placement.

Requests wait meanwhile. They go on from what the caches still have, and the rest is computed again from their tokens.
"""

import asyncio
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn

from numoe.checkpoint.stamps import ModelChangedError, check_unchanged
from numoe.errors import NumoeError, UnavailableError
from numoe_orchestrator.cluster.cluster import Cluster, Progress, ignore_progress
from numoe_orchestrator.cluster.launchers.finder import HostFinder
from numoe_orchestrator.config.deployment import Deployment, Worker
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.planner.workers import remote_workers
from numoe_orchestrator.service.arrangement import Arrangement, Placer, arrange, fits_beside

RETRY_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)  # These are the pauses before each attempt to recover.
_ABSENT_SECONDS = 2  # An absent remote worker is asked this often whether it is back.
_LONGEST_ABSENT_SECONDS = 600  # The pause doubles up to this, while a worker answers but cannot be loaded.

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
        self._lost: set[str] = set()  # These workers are being replaced.
        self._has_loaded = False
        self._engine = engine
        self._place = place
        self._on_health_change = on_health_change
        self._finder = HostFinder()
        self._epochs = itertools.count(1 + secrets.randbits(30))  # A remote worker outlives its orchestrators.
        self._moving = asyncio.Lock()
        self._pending_switch: _Switch | None = None
        self._has_pending_switch = asyncio.Event()
        self._standby: Cluster | None = None  # This has a new placement, loaded while the old placement serves.

    @property
    def absent(self) -> list[str]:
        """The names of the remote workers that the plan does without."""
        return [worker.name for worker in self._absent_workers()]

    @property
    def liveness(self) -> dict[str, bool]:
        """Whether each worker is up. A worker counts as up while it is moved, but not while it is replaced."""
        is_running = self._has_loaded and not self.is_down
        workers = self.cluster.plan.workers if self.cluster else ()
        present = {worker.name: is_running and worker.name not in self._lost for worker in workers}
        return present | dict.fromkeys(self.absent, False)

    async def start(self, deployment: Deployment, connect_seconds: float, progress: Progress) -> None:
        hosts = await self._finder.all_of(deployment, connect_seconds)
        self.arrangement = await self._arrange(deployment, hosts, None)
        await self._load(self.arrangement, progress)
        self._has_loaded = True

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
        """Moves to a new placement, unless `approve` raises.

        After an error, the old placement is in force, or is being brought back.
        """
        async with self._arranged(deployment, counts) as new:
            check_unchanged(new.planned.stamps)
            approve(new)
            await self._move(new)

    async def rehearse(self, deployment: Deployment, counts: Profile | None) -> Arrangement:
        """Returns what `apply` would move to."""
        async with self._arranged(deployment, counts) as new:
            return new

    async def take_back_absent_workers(self) -> NoReturn:
        """Takes remote workers into the plan again when they answer again."""
        seconds = _ABSENT_SECONDS
        while True:
            await asyncio.sleep(seconds)
            if not await self._finder.does_any_answer(self._absent_workers()):
                continue
            try:
                async with self._moving:
                    await self._move_to_hosts_that_answer()
                seconds = _ABSENT_SECONDS
            except NumoeError as error:
                log.error("%s", error)
                seconds = min(2 * seconds, _LONGEST_ABSENT_SECONDS)

    async def close(self) -> None:
        for cluster in (self.cluster, self._standby):
            if cluster:
                await cluster.close()
        self._finder.close()

    @asynccontextmanager
    async def _arranged(self, deployment: Deployment, counts: Profile | None) -> AsyncIterator[Arrangement]:
        """Nothing else moves meanwhile. Afterwards, Ray keeps only the workers of the deployment in force."""
        async with self._moving:
            try:
                yield await self._arrange(deployment, await self._finder.all_of(deployment), counts)
            finally:
                await self._finder.keep_only(self.arrangement.deployment)

    def _absent_workers(self) -> list[Worker]:
        present = {worker.name for worker in self.cluster.plan.workers} if self.cluster else set()
        return [worker for worker in remote_workers(self.arrangement.deployment) if worker.name not in present]

    async def _move_to_hosts_that_answer(self) -> None:
        absent = set(self.absent)
        if not absent or not self.cluster or not self.cluster.is_loaded:
            return  # A recovery asks every host anyway.
        new = await self._for_hosts_that_answer(self.arrangement)
        returned = absent.intersection(worker.name for worker in new.planned.plan.workers)
        if not returned:
            raise UnavailableError(f"The plan has no use for {', '.join(sorted(absent))} yet.")
        await self._move(new)
        log.info("%s rejoined.", ", ".join(sorted(returned)))

    async def _move(self, new: Arrangement) -> None:
        if fits_beside(new.planned, self.arrangement.planned):
            self._standby = await self._cluster_for(new)
            try:
                await self._standby.start()
            except NumoeError:
                await self._standby.close()
                self._standby = None
                raise
        # `run` makes the switch, once the engine has paused.
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending_switch = _Switch(new, outcome)
        self._has_pending_switch.set()
        self._engine.pause()
        await outcome

    async def _switch(self) -> None:
        assert self.cluster
        assert self._pending_switch
        new, outcome = self._pending_switch
        self._pending_switch = None
        self._has_pending_switch.clear()
        self._engine.unpause()
        try:
            if self._standby:
                await self.cluster.close()
                self.cluster = self._standby
                self.arrangement = new
                self._standby = None
            else:
                await self._load(new)
        except NumoeError as error:
            if not outcome.cancelled():  # A service that is stopping cancels whoever waits for the switch.
                outcome.set_exception(type(error)(f"{error} The old placement is being brought back."))
            raise
        if not outcome.cancelled():
            outcome.set_result(None)

    async def _recover(self, cause: NumoeError) -> None:
        assert self.cluster
        if self.cluster.is_loaded:
            self._count_restarts(self.cluster)
        for seconds in RETRY_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._has_pending_switch.wait()
            try:
                await self._bring_back(self.cluster)
            except ModelChangedError as error:
                raise UnavailableError(str(error)) from None
            except (NumoeError, OSError) as error:
                cause = UnavailableError(str(error))
                log.error("%s", error)
                self._set_down(True)
                await self.cluster.stop()
                continue
            self._lost.clear()
            self._set_down(False)
            if self.absent:
                log.info("The workers are back, without %s.", ", ".join(self.absent))
            else:
                log.info("The workers are back.")
            return
        raise UnavailableError(f"The workers did not come back in {len(RETRY_SECONDS)} attempts. {cause}")

    async def _bring_back(self, cluster: Cluster) -> None:
        if self._pending_switch:
            await self._switch()  # The new placement may be the cure.
        elif cluster.can_be_repaired:
            await cluster.repair(next(self._epochs))
        else:
            await cluster.stop()
            await self._load(await self._for_hosts_that_answer(self.arrangement))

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
                self._lost.add(worker.name)

    def _set_down(self, is_down: bool) -> None:
        self.is_down = is_down
        self._on_health_change()

    async def _arrange(self, deployment: Deployment, hosts: tuple[Host, ...], counts: Profile | None) -> Arrangement:
        return await asyncio.to_thread(arrange, self._place, deployment, hosts, counts)

    async def _cluster_for(self, arrangement: Arrangement) -> Cluster:
        """The new cluster inherits those of the present cluster's weights that it can use."""
        plan = replace(arrangement.planned.plan, epoch=next(self._epochs))
        cluster = Cluster(plan, arrangement.model, arrangement.planned.stamps)
        if self.cluster:
            await cluster.inherit_weights(self.cluster)
        return cluster

    async def _load(self, arrangement: Arrangement, progress: Progress = ignore_progress) -> None:
        old = self.cluster
        self.cluster = await self._cluster_for(arrangement)
        if old:
            await old.close()
        await self.cluster.start(progress)
        self.arrangement = arrangement
