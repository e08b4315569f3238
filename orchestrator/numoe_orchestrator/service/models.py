"""Gives each request the model that it names. Models load on demand, and leave when they are idle or in the way."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from numoe.errors import BusyError, InputError, NumoeError, UnavailableError
from numoe.v1 import control_pb2
from numoe_orchestrator.cluster.cluster import Progress, ignore_progress
from numoe_orchestrator.config.deployment_writer import deployment_text
from numoe_orchestrator.config.model_list import known_name
from numoe_orchestrator.engine.turns import Turns
from numoe_orchestrator.planner.workers import remote_workers
from numoe_orchestrator.requests.observer import RequestObserver
from numoe_orchestrator.service.arrangement import fit_together
from numoe_orchestrator.service.service import LOADING, STOPPING, Service
from numoe_orchestrator.service.services import Services
from numoe_orchestrator.service.setup import Catalog, Setup
from numoe_orchestrator.service.slots import Slot, Stay

log = logging.getLogger(__name__)


class Models:
    _observer_for: Callable[[Service], RequestObserver]

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.slots = [Slot(offer) for offer in catalog.offers]
        self.health_changed = asyncio.Event()
        self._turns = Turns()
        self._in_memory: list[Stay] = []
        # Models load and leave one at a time, in the order in which they were asked to.
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._applying: set[asyncio.Task[None]] = set()
        self._waiting = 0
        self._has_started = False
        self._is_closed = False
        if catalog.default:
            self.slots[0].stay = Stay(self.slots[0])
            self._enter(self.slots[0].stay, catalog.default)

    @property
    def has_several(self) -> bool:
        return len(self.slots) > 1

    @property
    def state(self) -> str:
        """With one model, this is that model's state. With several, it is the state of the process."""
        if not self.has_several and self.slots[0].service and not self._tasks:
            return self.slots[0].state
        if self._is_closed:
            return "draining"
        return "serving" if self._has_started else "loading"

    @property
    def is_healthy(self) -> bool:
        """A reload that goes well is only a pause."""
        return self.state in ("serving", "reloading")

    @property
    def failure(self) -> NumoeError | None:
        """The failure of the only model. With several, a model that has failed is loaded again for its next request."""
        service = self.slots[0].service
        return service.failure if service and not self.has_several else None

    async def start(
        self, stack: AsyncExitStack, progress: Progress, observer_for: Callable[[Service], RequestObserver]
    ) -> None:
        """Returns once the default model, if there is one, has answered. Closing the stack stops everything."""
        self._observer_for = observer_for
        stack.push_async_callback(self._close)
        stay = self.slots[0].stay
        if stay:
            await self._start(stay, progress)
            stay.slot.note_use()
            self._become_idle(stay)
        self._has_started = True
        self.health_changed.set()

    def slot_for(self, name: str) -> Slot:
        """A request's name is only compared with the catalog's names. It is never used as a path."""
        if not self.has_several or (not name and self.catalog.default):
            return self.slots[0]
        by_name = {slot.name: slot for slot in self.slots}
        return by_name[known_name(name, by_name)]

    def slot_to_show(self, name: str) -> Slot:
        if name or self.catalog.default:
            return self.slot_for(name)
        return max(self.slots, key=lambda slot: (slot.service is not None, slot.last_used))

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[Service]:
        """Gives the model's service, and loads it if need be. The model stays until the call has ended."""
        async with self.holding(name) as services:
            with services.using() as service:
                yield service

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[Services]:
        """Keeps the model in memory, even if `apply` replaces its service meanwhile."""
        stay = self._stay_for(self.slot_for(name))
        stay.users += 1
        stay.is_idle.clear()
        stay.slot.note_use()
        if stay.sleep_timer:
            stay.sleep_timer.cancel()
        try:
            await self._wait_for(stay)
            assert stay.services
            yield stay.services
        finally:
            stay.users -= 1
            stay.slot.note_use()
            if not stay.users:
                self._become_idle(stay)

    async def apply(self, request: control_pb2.ApplyRequest) -> None:
        """The change goes on even if its caller goes away, and so the model is held until it has ended."""

        async def hold_and_apply() -> None:
            async with self.holding(request.model) as services:
                await services.apply(request)

        task = asyncio.create_task(hold_and_apply())
        self._applying.add(task)
        task.add_done_callback(self._on_applied)
        await asyncio.shield(task)

    def let_go(self, name: str) -> None:
        """Unloads a model if it is idle. A service's only model stays, unless it may sleep."""
        stay = self.slot_for(name).stay
        if stay and self._has_started and (self.has_several or self.catalog.idle_seconds):
            self._spawn(self._leave_if_idle(stay))

    async def status(self, name: str, locate_pages: bool = True) -> control_pb2.StatusReply:
        slot = self.slot_to_show(name)
        reply = control_pb2.StatusReply(model=slot.name, state=slot.state)
        if slot.service:
            reply = await slot.service.status(locate_pages)
        reply.models.extend(control_pb2.ModelStatus(name=each.name, state=each.state) for each in self.slots)
        return reply

    async def routing(self, name: str) -> list[list[int]]:
        slot = self.slot_to_show(name)
        if slot.service is None:
            raise UnavailableError(f"{slot.name} is not loaded, so it has no counts.")
        return await slot.service.routing()

    def export(self, name: str) -> str:
        if self.has_several and not name:
            return deployment_text(self.catalog.deployment)
        slot = self.slot_for(name)
        return slot.service.export() if slot.service else deployment_text(slot.offer.deployment)

    async def drain(self, seconds: float) -> None:
        """Takes no more requests. Those that wait for a model are refused, and the others get `seconds` to finish."""
        self._refuse_requests()
        await asyncio.gather(*(stay.services.drain(seconds) for stay in self._in_memory if stay.services))

    def end(self, cause: NumoeError) -> None:
        self._refuse_requests()
        for stay in self._in_memory:
            assert stay.services
            stay.services.end(cause)

    def _refuse_requests(self) -> None:
        if not self._is_closed:  # A second cancellation would cut a task's clean-up short.
            for task in self._tasks:
                task.cancel()
        self._is_closed = True
        self.health_changed.set()

    def _stay_for(self, slot: Slot) -> Stay:
        if self._is_closed:
            raise UnavailableError(str(self.failure or STOPPING))
        if not self._has_started:
            raise UnavailableError(LOADING)
        if self.has_several and slot.stay and slot.stay.has_failed:
            self._send_away(slot.stay)
        if slot.stay is None:
            slot.stay = Stay(slot)
            slot.stay.loading = self._spawn(self._load(slot.stay))
        return slot.stay

    async def _wait_for(self, stay: Stay) -> None:
        """The loading goes on even if its caller goes away."""
        if stay.loading is None:
            return
        if not stay.loading.done():
            if self._waiting >= self.catalog.max_waiting:
                raise BusyError(f"{self._waiting} requests wait for models to load. Try again later.")
            self._waiting += 1
            try:
                await asyncio.wait([stay.loading])
            finally:
                self._waiting -= 1
        if stay.loading.cancelled():
            raise UnavailableError(STOPPING)
        error = stay.loading.exception()
        if isinstance(error, NumoeError):
            kind = NumoeError if isinstance(error, InputError) else type(error)  # The fault is not the request's.
            raise kind(f"{stay.slot.name} cannot be loaded. {error}")
        stay.loading.result()

    def _become_idle(self, stay: Stay) -> None:
        stay.is_idle.set()
        if self.catalog.idle_seconds and not stay.is_leaving and not self._is_closed:
            if stay.sleep_timer:
                stay.sleep_timer.cancel()
            stay.sleep_timer = asyncio.get_running_loop().call_later(
                self.catalog.idle_seconds, lambda: self._spawn(self._leave_if_idle(stay))
            )

    async def _load(self, stay: Stay) -> None:
        is_loaded = False
        try:
            async with self._changing:
                if stay.users:  # Its requests may all have gone while other models were loading.
                    await self._load_with_room(stay)
                    is_loaded = True
        finally:
            if not is_loaded:
                stay.slot.stay = None

    async def _load_with_room(self, stay: Stay) -> None:
        if stay.slot.leaving:
            await self._unload(stay.slot.leaving)
        setup = await asyncio.to_thread(self.catalog.setup_for, stay.slot.offer)
        await self._make_room(setup)
        log.info("Loading %r.", setup.name)
        self._enter(stay, setup)
        try:
            await self._start(stay, ignore_progress)
        except BaseException:
            await stay.stack.aclose()
            self._in_memory.remove(stay)
            raise

    def _enter(self, stay: Stay, setup: Setup) -> None:
        stay.services = Services(setup, self.health_changed, self._turns)
        self._in_memory.append(stay)

    async def _start(self, stay: Stay, progress: Progress) -> None:
        assert stay.services
        await stay.services.start(stay.stack, progress, self._observer_for)
        stay.slot.loads += 1

    async def _make_room(self, setup: Setup) -> None:
        """Idle models leave before busy ones, the least recently used first. A busy model finishes its requests."""
        planned = None
        if self._in_memory and not remote_workers(setup.deployment):
            planned = await asyncio.to_thread(setup.place, setup.deployment)
        while self._in_memory:
            loaded = [stay.services.current.supervisor.arrangement.planned for stay in self._in_memory if stay.services]
            if len(loaded) < self.catalog.max_loaded and planned and fit_together(planned, loaded):
                return
            await self._unload(min(self._in_memory, key=lambda stay: (stay.users > 0, stay.slot.last_used)))

    async def _leave_if_idle(self, stay: Stay) -> None:
        async with self._changing:
            if stay in self._in_memory and not stay.users:
                await self._unload(stay)

    def _send_away(self, stay: Stay) -> None:
        """From now on, a request for this model waits for the model to be loaded again."""
        if not stay.is_leaving:
            stay.slot.stay = None
            stay.slot.leaving = stay

    async def _unload(self, stay: Stay) -> None:
        assert stay.services
        self._send_away(stay)
        await stay.is_idle.wait()
        log.info("Unloading %r.", stay.slot.name)
        stay.slot.offer = stay.slot.present_offer
        closing = asyncio.create_task(stay.stack.aclose())
        try:
            await asyncio.shield(closing)
        finally:
            await closing  # Even a service that is stopping must see the workers end.
            self._in_memory.remove(stay)
            stay.slot.leaving = None

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self.health_changed.set()
        error = None if task.cancelled() else task.exception()
        if error:
            log.error("%s", error, exc_info=None if isinstance(error, NumoeError) else error)

    def _on_applied(self, task: asyncio.Task[None]) -> None:
        self._applying.remove(task)
        if not task.cancelled():
            task.exception()  # The change has logged its own failure.

    async def _close(self) -> None:
        self._refuse_requests()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for stay in self._in_memory:
            await stay.stack.aclose()
