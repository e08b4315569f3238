"""A plan's workers. This starts them, runs steps on them, fails when any is lost, and replaces the lost ones."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from numoe import rpc
from numoe.checkpoint.stamps import Stamp, check_unchanged
from numoe.errors import UnavailableError
from numoe.models.model import LanguageModel
from numoe.plan import Plan
from numoe.platform.core_claims import claiming
from numoe.platform.memory import shared_memory
from numoe.step import PictureWork, Step, StepResult
from numoe.step_proto import result_from_proto, step_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.launchers import Connection
from numoe_orchestrator.cluster.launchers.local import LocalWorker
from numoe_orchestrator.cluster.members import Member
from numoe_orchestrator.cluster.watchdog import Watchdog
from numoe_orchestrator.hardware.number_lists import format_list

REPORT_SECONDS = 1
LOCATE_SECONDS = 5  # A report that locates pages has to walk the page tables.
_EXPLANATION_SECONDS = 0.5  # A broken connection is seen a moment before the death that explains it.

Progress = Callable[[int, int], None]  # It takes the bytes that are loaded, and the bytes in all.

log = logging.getLogger(__name__)


def ignore_progress(done: int, total: int) -> None:
    pass


class Cluster:
    """Each start and each repair has a new epoch, so that workers ignore late calls from before it.

    `stamps` describe the models' files as they were planned.
    """

    _shared_memory: int

    def __init__(self, plan: Plan, model: LanguageModel, stamps: Iterable[Stamp]) -> None:
        self.plan = plan
        self.is_loaded = False
        self.has_kept_caches = False  # The latest repair has lost no page and no state.
        # Here and below, a worker's number is its index in the plan.
        self.members = [Member(worker, index) for index, worker in enumerate(plan.workers)]
        self.lost: set[int] = set()
        self.reports = [pb.ReportReply() for _ in plan.workers]
        self._model = model
        self._stamps = tuple(stamps)
        self._failure: asyncio.Future[UnavailableError] = asyncio.get_running_loop().create_future()
        self._step_numbers = itertools.count(1)
        self._watchers: list[asyncio.Task[None]] = []
        self._stack = ExitStack()

    @property
    def workers(self) -> dict[int, Connection]:
        return {index: member.connection for index, member in enumerate(self.members) if member.connection}

    @property
    def can_be_repaired(self) -> bool:
        """A repair will not do if a remote worker may be at fault, since the plan may have to do without its host."""
        suspects = self.lost or range(len(self.members))
        return self.is_loaded and not any(self.plan.workers[index].address for index in suspects)

    async def inherit_weights(self, old: "Cluster") -> None:
        """Lets `start` load only the weights that the old cluster's workers lack. The old cluster is not changed."""
        for member, old_member in itertools.product(self.members, old.members):
            await member.inherit_weights(old_member)

    async def start(self, progress: Progress = ignore_progress) -> None:
        """Returns once every worker has loaded. Whatever happens, the cluster must be closed in the end."""
        try:
            self._claim_cores()
            self._shared_memory = self._stack.enter_context(shared_memory())
            await self._start_members(range(len(self.members)), progress)
        except OSError as error:
            raise UnavailableError(f"Cannot start the workers: {error}.") from None
        self.is_loaded = True

    async def repair(self, epoch: int) -> None:
        """Replaces the lost workers, or all if no one is to blame. The others keep their weights and caches."""
        self._stop_watching()
        everyone = set(range(len(self.members)))
        survivors = sorted(everyone - self.lost) if self.lost else []
        have_halted = await asyncio.gather(*(self.members[index].halt() for index in survivors))
        survivors = list(itertools.compress(survivors, have_halted))
        replaced = everyone.difference(survivors)
        await asyncio.gather(*(self.members[index].kill() for index in replaced))

        self.has_kept_caches = not any(self.members[index].caches.holds_any for index in replaced)
        self.plan = replace(self.plan, epoch=epoch)
        self.lost = set()
        self._failure = asyncio.get_running_loop().create_future()
        await self.unless_failed(*map(self._resume, survivors))
        await self._start_members(replaced, ignore_progress)
        self.is_loaded = True

    async def stop(self) -> None:
        """Ends the local workers. Their weights stay, for another cluster to inherit."""
        self._stop_watching()
        await asyncio.gather(*(member.stop() for member in self.members))

    async def close(self) -> None:
        self._stop_watching()
        await asyncio.gather(*(member.close() for member in self.members))
        self._stack.close()

    async def run(self, step: Step, interrupt: asyncio.Event) -> AsyncIterator[StepResult]:
        """Yields results as the worker reports them. Setting `interrupt` ends a multi-step after its current step."""
        worker = self.workers[self.plan.models[step.model].stages[0].worker]
        request = step_to_proto(step)
        request.epoch = self.plan.epoch
        request.number = next(self._step_numbers)

        async def pass_on_interrupt() -> None:
            await interrupt.wait()
            interruption = pb.InterruptRequest(number=request.number, epoch=request.epoch)
            with suppress(grpc.RpcError):  # The step's own call reports a lost worker.
                await worker.stub.Interrupt(interruption, metadata=worker.metadata)

        interrupter = asyncio.create_task(pass_on_interrupt())
        try:
            async with self.errors():
                async for report in worker.stub.Run(request, metadata=worker.metadata):
                    yield result_from_proto(report)
        finally:
            interrupter.cancel()

    async def encode(self, work: PictureWork) -> bool:
        """Returns whether the picture is done."""
        worker = self.workers[self.plan.models[0].stages[0].worker]
        async with self.errors():
            reply: pb.EncodeReply = await worker.stub.Encode(pb.PictureWork(**vars(work)), metadata=worker.metadata)
        return reply.is_done

    async def refresh_reports(self, locate_pages: bool = False) -> None:
        """A worker that does not answer keeps its last report."""
        request = pb.ReportRequest(locate_pages=locate_pages)
        seconds = LOCATE_SECONDS if locate_pages else REPORT_SECONDS

        async def refresh(index: int, worker: Connection) -> None:
            with suppress(grpc.RpcError, grpc.aio.UsageError):
                self.reports[index] = await worker.stub.Report(request, metadata=worker.metadata, timeout=seconds)

        # Closing a channel cancels its calls, which must not cancel the caller.
        await asyncio.gather(*itertools.starmap(refresh, self.workers.items()), return_exceptions=True)

    async def measure_limits(self) -> dict[str, pb.PeakRates]:
        """Measures all CPU workers at once, since they may share the memory's bandwidth."""
        calls = {}
        async with self.errors():
            for index, worker in self.workers.items():
                if not self.plan.workers[index].is_gpu:
                    calls[worker.name] = worker.stub.Measure(pb.MeasureRequest(), metadata=worker.metadata)
            return {name: await call for name, call in calls.items()}

    async def unless_failed(self, *jobs: Coroutine[Any, Any, object]) -> None:
        """Runs the jobs together. The loss of a worker, or an error in any job, ends them all and is raised."""
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            pending: set[asyncio.Future[Any]] = {*tasks, self._failure}
            while pending != {self._failure}:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if self._failure.done():
                    raise self._failure.result()
                for task in done:
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @asynccontextmanager
    async def errors(self) -> AsyncIterator[None]:
        """Turns gRPC's errors into numoe's."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                await asyncio.wait([self._failure], timeout=_EXPLANATION_SECONDS)
            raise rpc.error_of(error.code(), error.details() or "") from None

    def _claim_cores(self) -> None:
        """Threads that spin on another process's cores would only keep each other waiting."""
        spinning: list[int] = []
        for worker in self.plan.workers:
            if worker.exclusive and not worker.address:
                spinning += worker.cpus
        taken = self._stack.enter_context(claiming(spinning))
        if not taken:
            return
        log.warning(
            "Another numoe is using CPUs %s, so the threads here will not spin, and both will be slower. Give each its "
            "own with --cpu-range, or serve all the models from one with --models-dir.",
            format_list(taken),
        )
        workers = tuple(each if each.address else replace(each, exclusive=False) for each in self.plan.workers)
        self.plan = replace(self.plan, workers=workers)

    async def _start_members(self, indices: Iterable[int], progress: Progress) -> None:
        latest = {index: pb.LoadProgress() for index in indices}

        def note(index: int, update: pb.LoadProgress) -> None:
            for notice in update.notices:
                log.warning("%s", notice)
            latest[index] = update
            total_bytes = sum(each.total_bytes for each in latest.values())
            progress(sum(each.done_bytes for each in latest.values()), total_bytes)

        async def start(index: int) -> None:
            member = self.members[index]
            on_progress = partial(note, index)
            connection = await member.connect(self.plan, self._shared_memory, on_progress)
            self._watch(index, connection)
            async with self.errors():
                await member.load(self.plan, self._model, on_progress)

        # Workers open the files by name, so those must be the planned files both before and after.
        is_mapped = any(model.buffer == "mapped" for model in self.plan.models)
        reads_files = is_mapped or not all(self.members[index].has_weights_held for index in latest)
        stamps = self._stamps if reads_files else ()
        check_unchanged(stamps)
        await self.unless_failed(*map(start, latest))
        check_unchanged(stamps)

    async def _resume(self, index: int) -> None:
        self._watch(index, self.workers[index])
        async with self.errors():
            await self.members[index].resume(self.plan.epoch)

    def _watch(self, index: int, worker: Connection) -> None:
        is_gpu = self.plan.workers[index].is_gpu
        watchdog = Watchdog(is_gpu, self.plan.epoch, lambda: self.is_loaded, partial(self._lose, index))
        self._watchers.append(asyncio.create_task(watchdog.watch_heartbeat(worker)))
        if isinstance(worker, LocalWorker):
            self._watchers.append(asyncio.create_task(watchdog.watch_process(worker)))

    def _stop_watching(self) -> None:
        self.is_loaded = False
        while self._watchers:
            self._watchers.pop().cancel()

    def _lose(self, index: int, message: str) -> None:
        """Only the first loss counts, since it may cause others."""
        if not self._failure.done():
            self.lost.add(index)
            self._failure.set_result(UnavailableError(message))
