"""Keeps a cluster under the engine: the first, one after each failure, and one for each new placement.

Requests wait while there is none, and are then replayed from their tokens.
"""

import asyncio
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Protocol

from numoe.checkpoint.stamps import ModelChangedError, check_unchanged
from numoe.errors import NumoeError, UnavailableError
from numoe.plan import PAGE_TOKENS
from numoe_orchestrator.cluster.cluster import Cluster, Progress
from numoe_orchestrator.cluster.launchers.finder import Finder
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.hardware.sysfs import read_hardware
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.planner.workers import remote_workers

RETRY_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)  # before each attempt to come back
_SPARE_BYTES = 1 << 30  # beside two placements

log = logging.getLogger(__name__)


class Placer(Protocol):
    def __call__(self, deployment: Deployment, hosts: tuple[Host, ...] = (), counts: Profile | None = None) -> Planned:
        """For this machine as it was before anything was loaded."""


@dataclass(frozen=True)
class Arrangement:
    deployment: Deployment  # with its context set
    planned: Planned
    counts: Profile | None = None  # of experts, if it was rebalanced

    @property
    def context(self) -> int:
        return self.deployment.model.context or self.planned.plan.models[0].pages * PAGE_TOKENS


class Supervisor:
    arrangement: Arrangement

    def __init__(self, engine: Engine, place: Placer, on_health: Callable[[], None]) -> None:
        self.cluster: Cluster | None = None
        self.restarts: Counter[str] = Counter()
        self._engine, self._place, self._finder = engine, place, Finder()
        self._epochs = itertools.count(1 + secrets.randbits(30))  # A remote worker outlives its orchestrators.
        self._switch: Callable[[], Awaitable[None]] | None = None
        self._beside: Cluster | None = None
        self.is_down = False  # An attempt to bring the workers back has failed, and none has succeeded since.
        self._on_health = on_health

    @property
    def absent(self) -> list[str]:
        """Remote workers whose part has been planned onto the rest."""
        present = {worker.name for worker in self.cluster.plan.workers} if self.cluster else set()
        return [worker.name for worker in remote_workers(self.arrangement.deployment) if worker.name not in present]

    async def start(self, deployment: Deployment, patience: float, progress: Progress) -> None:
        hosts = await self._finder.all_of(deployment, patience)
        self.arrangement = await self._arrange(deployment, hosts, None)
        await self._load(self.arrangement, progress)

    async def run(self, has_answered: Callable[[], bool]) -> None:
        """Ends only by raising: when the workers cannot be brought back, or fail before they have ever answered."""
        while True:
            assert self.cluster
            try:
                await self._engine.run(self.cluster)
                assert self._switch
                switch, self._switch = self._switch, None
                await switch()
            except NumoeError as error:
                if not has_answered():
                    raise
                log.error("%s Requests wait while the workers are replaced.", error)
                await self._recover(error)

    async def apply(self, deployment: Deployment, counts: Profile | None, check: Callable[[Arrangement], None]) -> None:
        """One at a time. If it raises, the old placement is in force, or is being brought back."""
        try:
            new = await self._arrange(deployment, await self._finder.all_of(deployment), counts)
            check_unchanged(new.planned.stamps)
            check(new)
            if self._fits_beside(new.planned):
                self._beside = self._cluster_for(new)
                await _start(self._beside, new)
            await self._switch_to(new)
        except NumoeError:
            self._beside = None  # It has stopped its workers.
            raise
        finally:
            await self._finder.keep_only(self.arrangement.deployment)

    async def close(self) -> None:
        for cluster in filter(None, (self.cluster, self._beside)):
            await cluster.close()
        self._finder.close()

    async def _switch_to(self, new: Arrangement) -> None:
        """`run` does it, once the engine has paused."""
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def switch() -> None:
            assert self.cluster
            try:
                await self.cluster.close()
                if self._beside:
                    self.cluster, self.arrangement, self._beside = self._beside, new, None
                else:
                    await self._load(new)
            except NumoeError as error:
                outcome.set_exception(type(error)(f"{error} The old placement is being brought back."))
                raise
            outcome.set_result(None)

        self._switch = switch
        self._engine.pause()
        await outcome

    async def _arrange(self, deployment: Deployment, hosts: tuple[Host, ...], counts: Profile | None) -> Arrangement:
        """The context is then fixed, so that every request that was taken will also fit a plan without some host."""
        arrangement = Arrangement(deployment, await asyncio.to_thread(self._place, deployment, hosts, counts), counts)
        return replace(
            arrangement, deployment=deployment.changed(model=deployment.model.changed(context=arrangement.context))
        )

    def _cluster_for(self, arrangement: Arrangement) -> Cluster:
        return Cluster(replace(arrangement.planned.plan, epoch=next(self._epochs)))

    async def _load(self, arrangement: Arrangement, progress: Progress = lambda done, total: None) -> None:
        self.cluster = self._cluster_for(arrangement)
        await _start(self.cluster, arrangement, progress)
        self.arrangement = arrangement

    async def _recover(self, error: NumoeError) -> None:
        assert self.cluster
        old, workers = self.arrangement, self.cluster.plan.workers
        if self.cluster.is_loaded:
            self.restarts.update(workers[index].name for index in self.cluster.lost or range(len(workers)))
        await self.cluster.close()
        for seconds in RETRY_SECONDS:
            await asyncio.sleep(seconds)
            try:
                hosts = await self._finder.those_that_answer(old.deployment)
                await self._load(
                    await self._arrange(old.deployment, hosts, old.counts) if remote_workers(old.deployment) else old
                )
            except ModelChangedError as change:
                raise UnavailableError(str(change)) from None
            except NumoeError as again:
                log.error("%s", error := again)
                self._set_down(True)
            else:
                self._set_down(False)
                log.info("The workers are back%s.", f", without {', '.join(self.absent)}" if self.absent else "")
                return
        raise UnavailableError(f"The workers did not come back in {len(RETRY_SECONDS)} attempts. {error}")

    def _set_down(self, is_down: bool) -> None:
        self.is_down = is_down
        self._on_health()

    def _fits_beside(self, planned: Planned) -> bool:
        """A remote worker holds one plan, and GPUs are filled."""
        workers = (*planned.plan.workers, *self.arrangement.planned.plan.workers)
        if any(worker.address or worker.is_gpu for worker in workers):
            return False
        hardware, needs = read_hardware(), [usage.need(0) for usage in planned.usage]
        needs_on = {node: sum(needs[w] for w in planned.problem.crew.on_node(node.number)) for node in hardware.nodes}
        held = sum(
            usage.need(self.arrangement.planned.plan.models[0].pages) for usage in self.arrangement.planned.usage
        )
        room = min(
            hardware.memory, planned.problem.crew.hardware.memory - held
        )  # A cgroup's limit does not shrink with use.
        return sum(needs) + _SPARE_BYTES <= room and all(
            need <= node.memory for node, need in needs_on.items() if node.memory
        )


async def _start(cluster: Cluster, arrangement: Arrangement, progress: Progress = lambda done, total: None) -> None:
    """The workers open the files by name, so those must be the planned ones both before and after."""
    check_unchanged(arrangement.planned.stamps)
    await cluster.start(arrangement.planned.problem.subject.checkpoint, progress)
    try:
        check_unchanged(arrangement.planned.stamps)
    except NumoeError:
        await cluster.close()
        raise
