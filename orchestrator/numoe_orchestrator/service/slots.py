"""What a process keeps about each of its models."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.services import Services
from numoe_orchestrator.service.setup import Offer


@dataclass(eq=False)
class Stay:
    """One period in which a model is in memory, from when a request first asks for it."""

    slot: "Slot"
    loading: "asyncio.Task[None] | None" = None
    services: Services | None = None  # This is set once there is room for the model.
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)  # Closing this stops the model.
    users: int = 0  # This counts the requests that wait for the model too.
    is_idle: asyncio.Event = field(default_factory=asyncio.Event)
    sleep_timer: asyncio.TimerHandle | None = None

    @property
    def is_leaving(self) -> bool:
        return self.slot.stay is not self

    @property
    def has_failed(self) -> bool:
        """Says whether the model has failed after it was loaded."""
        is_loading = self.loading is not None and not self.loading.done()
        return not is_loading and self.services is not None and self.services.current.failure is not None


@dataclass(eq=False)
class Slot:
    offer: Offer
    stay: Stay | None = None  # New requests go to this stay.
    leaving: Stay | None = None  # This earlier stay is still finishing its requests.
    last_used: float = 0
    loads: int = 0

    @property
    def service(self) -> Service | None:
        stay = self.leaving or self.stay
        return stay.services.current if stay and stay.services else None

    @property
    def name(self) -> str:
        """The name that requests use now, which `apply` may have changed."""
        return self.service.setup.name if self.service else self.offer.name

    @property
    def state(self) -> str:
        if self.service:
            return self.service.state
        return "loading" if self.stay else "unloaded"

    def note_use(self) -> None:
        self.last_used = time.monotonic()

    @property
    def present_offer(self) -> Offer:
        """The offer, with whatever `apply` has changed."""
        service = self.service
        if service is None or service.state == "loading" or not service.context:
            return self.offer
        deployment = service.supervisor.arrangement.deployment
        return Offer(service.setup.name, service.setup.has_alias, deployment, service.applier.flag_keys)
