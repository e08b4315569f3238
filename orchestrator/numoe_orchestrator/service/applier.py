"""Carries out `apply`, which moves a running service to a new placement."""

import asyncio
import logging

from numoe.checkpoint.stamps import ModelChangedError, check_unchanged
from numoe.errors import BusyError, InputError
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.service import applied_deployment
from numoe_orchestrator.service.arrangement import Arrangement
from numoe_orchestrator.service.setup import Setup
from numoe_orchestrator.service.supervisor import Supervisor

log = logging.getLogger(__name__)


class Applier:
    def __init__(self, setup: Setup, engine: Engine, supervisor: Supervisor) -> None:
        self.task: asyncio.Task[None] | None = None  # This is the latest move, which may have ended.
        self.next_context: int | None = None  # During a move, new requests must also fit this context.
        self._stamps = setup.model.checkpoint.stamps
        self.flag_keys = setup.flag_keys
        self._engine = engine
        self._supervisor = supervisor

    @property
    def is_moving(self) -> bool:
        return self.task is not None and not self.task.done()

    def flag_keys_after(self, asked: Deployment | None) -> frozenset[str]:
        """Returns the keys that flags still decide after a move, which are those that `asked` does not state."""
        return self.flag_keys - applied_deployment.stated_keys(asked) if asked else self.flag_keys

    def deployment_for(self, asked: Deployment | None) -> Deployment:
        """Returns what the deployment in force becomes."""
        current = self._supervisor.arrangement.deployment
        return applied_deployment.merged(current, asked, self.flag_keys) if asked else current

    async def rehearse(self, asked: Deployment | None, new_counts: Profile | None) -> Arrangement:
        """Returns what `apply` would move to."""
        check_unchanged(self._stamps)
        return await self._supervisor.rehearse(self.deployment_for(asked), self._counts_for(asked, new_counts))

    async def apply(self, asked: Deployment | None, new_counts: Profile | None) -> None:
        """Moves to a deployment of the same model, or without one plans the deployment in force again.

        `new_counts` has how often each expert was used, to rebalance by. The move goes on even if its caller goes away.
        """
        check_unchanged(self._stamps)
        deployment = self.deployment_for(asked)
        counts = self._counts_for(asked, new_counts)
        if self.is_moving:
            raise BusyError("Another placement is being applied.")

        self.task = asyncio.create_task(self._move(deployment, counts, self.flag_keys_after(asked)))
        self.task.add_done_callback(self._on_moved)
        await asyncio.shield(self.task)

    def _counts_for(self, asked: Deployment | None, new_counts: Profile | None) -> Profile | None:
        if new_counts is None and asked is None:
            return self._supervisor.arrangement.counts
        return new_counts

    async def _move(self, deployment: Deployment, counts: Profile | None, flag_keys: frozenset[str]) -> None:
        await self._supervisor.apply(deployment, counts, self._approve)
        self.flag_keys = flag_keys

    def _approve(self, new: Arrangement) -> None:
        if new.model.checkpoint.stamps != self._stamps:  # A hub's name may lead to newer files by now.
            raise ModelChangedError.for_file(new.model.checkpoint.path)
        old = self._supervisor.arrangement.planned
        encoder = new.planned.encoder
        if old.encoder and (encoder is None or encoder.checkpoint.stamps != old.encoder.checkpoint.stamps):
            raise InputError(
                "The new placement would not have the same image encoder. To drop that, say mmproj: false."
            )
        if new.model.diffusion and new.planned.plan.models[0].step_rows < old.plan.models[0].step_rows:
            raise InputError("The new placement has smaller steps, which a diffusion model's canvases may not fit.")
        needed = self._engine.needed_context
        if needed > new.context:
            raise InputError(
                f"A request may grow to {needed} tokens, but the new context holds {new.context}. Try later."
            )
        self.next_context = new.context

    def _on_moved(self, task: asyncio.Task[None]) -> None:
        self.next_context = None
        if not task.cancelled():
            log.info("%s", task.exception() or "The new placement is in force.")
