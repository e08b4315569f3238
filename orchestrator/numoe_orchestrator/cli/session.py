"""Runs a service on a thread of its own, so that a command can be a plain blocking client of it."""

import asyncio
import concurrent.futures
import logging
import os
import queue
import threading
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from numoe.errors import UnavailableError
from numoe.security import Security
from numoe_orchestrator.cli.display import loading_bar
from numoe_orchestrator.cluster.cluster import Progress, ignore_progress
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.origins import Origins
from numoe_orchestrator.requests.keyring import Keyring
from numoe_orchestrator.server.grpc_server import start_grpc
from numoe_orchestrator.server.metrics import Metrics
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.setup import Catalog

Result = TypeVar("Result")

# Python handles a signal on the main thread, but does not wake that thread if another thread has taken the signal.
_SIGNAL_SECONDS = 0.2
STOP_SECONDS = 10  # After this, the process ends, whatever its threads are still doing.

log = logging.getLogger(__name__)


class Ports(NamedTuple):
    grpc: Address | None = None
    http: Address | None = None
    metrics: Address | None = None


class Session:
    """Inside `with`, the models answer. On leaving, however that happens, the workers have ended."""

    models: Models

    def __init__(
        self,
        catalog: Catalog,
        ports: Ports | None = None,
        security: Security | None = None,
        keyring: Keyring | None = None,
        origins: Origins | None = None,
        has_page: bool = False,
    ) -> None:
        self.ports = ports or Ports()  # Once the servers listen, this has the real ports in place of any 0.
        self.load_seconds = 0.0
        self._catalog = catalog
        self._has_page = has_page
        self._security = security or Security()
        self._keyring = keyring or Keyring()
        self._origins = origins or Origins(())
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()

    @property
    def service(self) -> Service:
        """This is for commands that have one model, which stays loaded."""
        service = self.models.slots[0].service
        assert service
        return service

    def __enter__(self) -> Self:
        started = time.perf_counter()
        default = self._catalog.default
        with loading_bar(default.name) if default else nullcontext(ignore_progress) as progress:
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self._loop = self._runner.get_loop()
            self._task = self._loop.create_task(self._serve(progress))
            self._thread = threading.Thread(target=self._run_loop, name="service", daemon=True)
            self._thread.start()
            try:
                _result_of(self._ready)
            except BaseException:
                self.__exit__()
                raise
        self.load_seconds = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(RuntimeError):  # The loop is closed if the service never started.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def call(self, job: Coroutine[Any, Any, Result]) -> Result:
        """Runs the job on the service's thread, and waits for it."""
        return _result_of(asyncio.run_coroutine_threadsafe(job, self._loop))

    def wait_for_a_signal_or_failure(self) -> NoReturn:
        """A service that has failed must end, so that whatever has started it can start it again."""
        while self.models.failure is None:
            time.sleep(_SIGNAL_SECONDS)
        raise UnavailableError(str(self.models.failure))

    def _run_loop(self) -> None:
        with self._runner:
            self._runner.run(asyncio.wait([self._task]))

    async def _serve(self, progress: Progress) -> None:
        try:
            # The servers start first, to answer health checks, and stop first, to fail requests cleanly.
            async with AsyncExitStack() as workers, AsyncExitStack() as servers:
                self.models = Models(self._catalog)
                metrics = Metrics(self.models, self._keyring)
                self.ports = await self._start_servers(servers, metrics)
                await self.models.start(workers, progress, metrics.observer_for)
                self._ready.set_result(None)
                await asyncio.Event().wait()  # Leaving the session cancels this.
        except Exception as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    async def _start_servers(self, stack: AsyncExitStack, metrics: Metrics) -> Ports:
        grpc, http, monitoring = self.ports
        if grpc:
            grpc = await start_grpc(stack, self.models, metrics, grpc, self._security, self._keyring)
        if http:
            from numoe_orchestrator.server.http_server import start_http  # This is slow to import.

            http, monitoring = await start_http(
                stack,
                self.models,
                metrics,
                http,
                monitoring,
                self._security,
                self._keyring,
                self._origins,
                self._has_page,
            )
        return Ports(grpc, http, monitoring)


def end_process_in_time(status: int) -> None:
    """Ends the process if it is still there after STOP_SECONDS. Its workers then end by themselves."""

    def end() -> None:
        log.error("The service has not stopped in %d s, and is cut short.", STOP_SECONDS)
        logging.shutdown()
        os._exit(status)

    timer = threading.Timer(STOP_SECONDS, end)
    timer.daemon = True
    timer.start()


def _result_of(future: concurrent.futures.Future[Result]) -> Result:
    """Waits on a queue. Unlike the future's own timed wait, that leaves no lock held when a signal's handler raises."""
    ended = queue.SimpleQueue[concurrent.futures.Future[Result]]()
    future.add_done_callback(ended.put)
    while True:
        with suppress(queue.Empty):
            return ended.get(timeout=_SIGNAL_SECONDS).result()
