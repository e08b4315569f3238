"""Carries out an `apply` that changes the model. The old model's service finishes its requests beside the new one."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

from numoe.errors import BusyError, InputError, NumoeError
from numoe.v1 import control_pb2
from numoe_orchestrator.cluster.cluster import Progress, ignore_progress
from numoe_orchestrator.config import yaml_file
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.config.model_list import one_model
from numoe_orchestrator.engine.turns import Turns
from numoe_orchestrator.planner.description import moves_between
from numoe_orchestrator.planner.workers import remote_workers
from numoe_orchestrator.requests.observer import RequestObserver
from numoe_orchestrator.service import applied_deployment
from numoe_orchestrator.service.arrangement import fits_beside
from numoe_orchestrator.service.service import Service, cancel_and_wait
from numoe_orchestrator.service.setup import Setup, name_of

_IDLE_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class Services:
    _observer_for: Callable[[Service], RequestObserver]

    def __init__(self, setup: Setup, health_changed: asyncio.Event, turns: Turns) -> None:
        self.health_changed = health_changed
        self._turns = turns
        self.current = Service(setup, health_changed, turns)
        self._stacks = {self.current: AsyncExitStack()}  # Closing a service's stack stops it.
        self._calls: Counter[Service] = Counter()
        self._change: asyncio.Task[None] | None = None  # This is the latest change of model, which may have ended.
        self._retirement: asyncio.Task[None] | None = None

    async def start(
        self, stack: AsyncExitStack, progress: Progress, observer_for: Callable[[Service], RequestObserver]
    ) -> None:
        """Returns once the model has answered. Closing the stack stops everything."""
        self._observer_for = observer_for
        stack.push_async_callback(self._close)
        await self.current.start(self._stacks[self.current], progress, observer_for(self.current))

    @contextmanager
    def using(self) -> Iterator[Service]:
        """Gives the current service, which keeps running for this call even if the model changes."""
        service = self.current
        self._calls[service] += 1
        try:
            yield service
        finally:
            self._calls[service] -= 1

    async def apply(self, request: control_pb2.ApplyRequest) -> None:
        """The change goes on even if its caller goes away."""
        asked, counts = await self._read(request)
        if self._change and not self._change.done():
            raise BusyError("Another model is being loaded.")
        if asked is None or not self._is_another_model(asked):
            await self.current.applier.apply(asked, counts)
            return
        if len(self._stacks) > 1 or self.current.applier.is_moving:
            raise BusyError("An earlier apply has not ended yet.")
        self._change = asyncio.create_task(self._change_model(asked))
        self._change.add_done_callback(_log_change)
        await asyncio.shield(self._change)

    async def rehearse(self, request: control_pb2.ApplyRequest) -> list[str]:
        """Returns a sentence for each thing that `apply` would move."""
        asked, counts = await self._read(request)
        if asked and self._is_another_model(asked):
            setup = await asyncio.to_thread(self._plan_other_model, asked)
            return [f"{setup.deployment.model.source} is loaded beside the present model, and takes its place."]
        new = await self.current.applier.rehearse(asked, counts)
        return moves_between(self.current.supervisor.arrangement.planned.plan, new.planned.plan)

    async def drain(self, seconds: float) -> None:
        await cancel_and_wait(self._change)
        await asyncio.gather(*(service.drain(seconds) for service in self._stacks))

    def end(self, cause: NumoeError) -> None:
        for service in self._stacks:
            service.end(cause)
        if self._change:
            self._change.cancel()

    async def _read(self, request: control_pb2.ApplyRequest) -> tuple[Deployment | None, Profile | None]:
        self.current.check_open()
        asked = yaml_file.parse(request.deployment, "The deployment", Deployment) if request.deployment else None
        if asked:
            asked = one_model(asked, self.current.setup.name)
        counts = tuple(map(tuple, await self.current.routing())) if request.rebalance else None
        return asked, counts

    def _is_another_model(self, asked: Deployment) -> bool:
        return applied_deployment.is_another_model(self.current.supervisor.arrangement.deployment, asked)

    def _plan_other_model(self, asked: Deployment) -> Setup:
        old = self.current
        deployment = old.applier.deployment_for(asked)
        if "context" not in asked.model.model_fields_set:
            # The context in force may have been chosen for the old model.
            deployment = deployment.changed(model=deployment.model.changed(context=old.setup.deployment.model.context))
        refusal = InputError(
            "Another model needs room beside the present one, on local CPU workers. Start the service again instead."
        )
        if remote_workers(deployment):
            raise refusal
        planned = old.setup.place(deployment)
        if not fits_beside(planned, old.supervisor.arrangement.planned):
            raise refusal
        return replace(
            old.setup,
            name=old.setup.name if old.setup.has_alias else name_of(deployment.model.source),
            model=old.setup.place.model(deployment.model),
            deployment=deployment,
            flag_keys=old.applier.flag_keys_after(asked),
        )

    async def _change_model(self, asked: Deployment) -> None:
        setup = await asyncio.to_thread(self._plan_other_model, asked)
        new = Service(setup, self.health_changed, self._turns)
        async with AsyncExitStack() as stack:
            await new.start(stack, ignore_progress, self._observer_for(new))
            self._stacks[new] = stack.pop_all()
        old = self.current
        self.current = new
        self.health_changed.set()
        self._retirement = asyncio.create_task(self._retire(old))

    async def _retire(self, service: Service) -> None:
        while self._calls[service]:  # A model changes rarely, and its calls end at any time.
            await asyncio.sleep(_IDLE_POLL_SECONDS)
        await self._stacks[service].aclose()
        del self._stacks[service]
        del self._calls[service]

    async def _close(self) -> None:
        await cancel_and_wait(self._change)
        await cancel_and_wait(self._retirement)
        for stack in self._stacks.values():
            await stack.aclose()


def _log_change(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.info("%s", task.exception() or "The new model is in force.")
