"""Holds a worker's current plan, and has the compute thread run its steps, on this host or across several."""

import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from numoe.errors import InputError, UnavailableError
from numoe.plan import Plan
from numoe.platform.memory import shared_memory
from numoe.security import Security
from numoe.step import PictureWork, Step, StepResult
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.backends.host.runtime import check
from numoe_worker.executor.compute_thread import ComputeThread
from numoe_worker.executor.executor import Executor, LoadProgress
from numoe_worker.executor.pipeline import run_across_hosts
from numoe_worker.transport.streams import HostResult, Link

T = TypeVar("T")


class Runner:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self._thread = ComputeThread()
        self._weight_memory = WeightMemory()
        self._cache_lock = threading.Lock()
        self._links: dict[int, Link] = {}
        self._next_host: int | None = None  # This is set on a remote worker that passes rows on to another.

    @property
    def current(self) -> Executor | None:
        return self._thread.executor

    @property
    def executor(self) -> Executor:
        executor = self.current
        if executor is None:
            raise UnavailableError("This worker holds no plan yet.")
        return executor

    def load_once(self, plan: Plan, worker: int, descriptor: int) -> Iterator[LoadProgress]:
        """This is for a worker of the orchestrator's host. The descriptor is that host's shared memory."""

        def load() -> Iterator[LoadProgress]:
            if self.current:
                raise InputError("This worker already holds a plan.")
            return self._load(plan, worker, descriptor)

        return self._thread.stream(load)

    def replace_plan(self, plan: Plan, worker: int) -> Iterator[LoadProgress]:
        """This is for a remote worker, which is alone on its host. It keeps only the weights that both plans have."""

        def load() -> Iterator[LoadProgress]:
            self._thread.executor = None
            gc.collect()
            with shared_memory() as descriptor:
                return self._load(plan, worker, descriptor)

        self.halt()
        return self._thread.stream(load)

    def halt(self) -> None:
        """Returns once no step runs."""
        self._thread.stop_executor()
        self._thread.call(self.close_links)

    def resume(self, executor: Executor, epoch: int) -> None:
        """Lets an executor run under a new epoch. It has either been halted, or been loaded by a holder."""

        def resume() -> None:
            with self._cache_lock:  # No transfer of the old epoch may still be writing to a page.
                executor.resume(epoch)
            self._thread.executor = executor
            self._open_links(executor.plan, executor.index)

        self._thread.call(resume)

    def with_caches(self, job: Callable[[Executor], T]) -> T:
        """Runs a job that reads or writes the caches: beside the steps on a CPU, and between them on a GPU."""
        if self.executor.device:
            return self._thread.call(lambda: job(self.executor))
        with self._cache_lock:
            return job(self.executor)

    def run(self, step: Step, is_wanted: Callable[[], bool]) -> Iterator[StepResult]:
        """A multi-step across hosts ends once its results are no longer wanted."""
        later_hosts = [self._link_to(worker).run for worker in self.executor.later_hosts(step)]
        if not later_hosts:
            return self._thread.stream(lambda: self.executor.run(step))

        def is_interrupted() -> bool:
            return self.executor.is_interrupted(step.number) or not is_wanted()

        return run_across_hosts(step, [self.run_stages, *later_hosts], is_interrupted)

    def encode(self, work: PictureWork) -> bool:
        return self._thread.call(lambda: self.executor.encode(work))

    def run_stages(self, step: Step, residual: bytes) -> HostResult:
        return self._thread.call(lambda: self.executor.run_stages(step, residual))

    def run_and_pass_on(self, step: Step, residual: bytes) -> HostResult:
        """Sends the rows straight to the next host. If that is out of reach, they go back the way that they came."""
        own = self.run_stages(step, residual)
        link = None if self._next_host is None else self._links.get(self._next_host)
        if link is None or not link.reaches_its_worker:
            return own
        later = link.run(step, own.residual)
        return later._replace(hosts=1 + later.hosts)

    def measure_peak_rates(self) -> tuple[float, float]:
        """Returns the bytes and the int8 operations a second that the worker's threads reach at best."""

        def measure() -> tuple[float, float]:
            rates = ffi.new("NmPeakRates *")
            check(lib.nm_measure_peak_rates(self.executor.runtime.handle, rates))
            return rates.bytes_per_second, rates.int8_ops_per_second

        return self._thread.call(measure)

    def stop(self) -> None:
        self._thread.stop()

    def close_links(self) -> None:
        while self._links:
            _, link = self._links.popitem()
            link.close()

    def _load(self, plan: Plan, worker: int, descriptor: int) -> Iterator[LoadProgress]:
        executor = Executor(plan, worker, descriptor, self._weight_memory)
        executor.resume(plan.epoch)  # It may take the place of a lost worker, whose calls are still there.
        self._thread.executor = executor
        self._open_links(plan, worker)
        return executor.load()

    def _open_links(self, plan: Plan, worker: int) -> None:
        """The first stage's worker links to all later hosts. Each of those links only to the host after it."""
        security = Security.from_environment()
        later_hosts = plan.later_hosts(0)
        self._next_host = dict(itertools.pairwise(later_hosts)).get(worker)
        if security.certificate and not security.ca:
            self._next_host = None  # The hosts use TLS, but without an authority this worker would send in the clear.
        has_first_stage = worker == plan.models[0].stages[0].worker
        for index in later_hosts:
            if has_first_stage or index == self._next_host:
                self._links[index] = Link(plan, index, security)

    def _link_to(self, worker: int) -> Link:
        link = self._links.get(worker)
        if link is None:  # A step may arrive after `halt` has closed the links.
            raise UnavailableError("The worker is stopping.")
        return link
