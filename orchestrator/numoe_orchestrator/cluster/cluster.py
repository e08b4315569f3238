"""A plan's workers. This starts them, loads them, runs steps on them, and fails when any is lost."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.models.model import LanguageModel
from numoe.plan import Plan
from numoe.plan_proto import plan_to_proto
from numoe.platform.memory import shared_memory
from numoe.step import Step, StepResult
from numoe.step_proto import result_from_proto, step_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.launchers import Connection, remote
from numoe_orchestrator.cluster.launchers.local import local_worker
from numoe_orchestrator.cluster.watchdog import Watchdog
from numoe_orchestrator.hardware.units import size_text

REPORT_SECONDS = 1
LOCATE_SECONDS = 5  # A report that locates pages has to walk the page tables.
_EXPLANATION_SECONDS = 0.5  # A broken connection is seen a moment before the death that explains it.

Progress = Callable[[int, int], None]  # It takes the bytes that are loaded, and the bytes in all.

log = logging.getLogger(__name__)


def ignore_progress(done: int, total: int) -> None:
    pass


class Cluster:
    """A cluster serves once. After a failure another is made, with a new epoch, so that nothing late is heard."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_loaded = False
        self.workers: dict[int, Connection] = {}  # Here and below, a worker's number is its index in the plan.
        self.lost: set[int] = set()
        self.reports = [pb.ReportReply() for _ in plan.workers]
        self._failure: asyncio.Future[UnavailableError] = asyncio.get_running_loop().create_future()
        self._step_numbers = itertools.count(1)
        self._stack = AsyncExitStack()

    async def start(self, model: LanguageModel, progress: Progress = ignore_progress) -> None:
        """Returns once every worker has loaded. If it raises, the workers have been stopped."""
        descriptor = self._stack.enter_context(shared_memory())
        latest = [pb.LoadProgress() for _ in self.plan.workers]

        async def start_worker(index: int) -> None:
            worker = await self._connect(index, descriptor)
            request = await self._load_request(index, worker, model)
            async with self._errors():
                async for update in worker.stub.Load(request, metadata=worker.metadata):
                    for notice in update.notices:
                        log.warning("%s", notice)
                    latest[index] = update
                    progress(sum(each.done_bytes for each in latest), sum(each.total_bytes for each in latest))
                if not worker.pid:
                    description = await worker.stub.Describe(pb.DescribeRequest(), metadata=worker.metadata)
                    worker.pid = description.pid

        try:
            await self.unless_failed(*(start_worker(index) for index in range(len(self.plan.workers))))
        except BaseException:
            await self.close()
            raise
        self.is_loaded = True

    async def close(self) -> None:
        """Local workers end. Remote workers stay as they are, until they are given another plan."""
        self.is_loaded = False
        self.workers = {}
        await self._stack.aclose()

    async def run(self, step: Step, interrupt: asyncio.Event) -> AsyncIterator[StepResult]:
        """Yields results as the worker reports them. Setting `interrupt` ends a multi-step after its current step."""
        worker = self.workers[self.plan.models[step.model].stages[0].worker]
        request = step_to_proto(step)
        request.epoch = self.plan.epoch
        request.number = next(self._step_numbers)

        async def pass_on_interrupt() -> None:
            await interrupt.wait()
            recall = pb.InterruptRequest(number=request.number, epoch=request.epoch)
            with suppress(grpc.RpcError):  # The step's own call reports a lost worker.
                await worker.stub.Interrupt(recall, metadata=worker.metadata)

        interrupter = asyncio.create_task(pass_on_interrupt())
        try:
            async with self._errors():
                async for report in worker.stub.Run(request, metadata=worker.metadata):
                    yield result_from_proto(report)
        finally:
            interrupter.cancel()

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
        async with self._errors():
            for index, worker in self.workers.items():
                if not self.plan.workers[index].is_gpu:
                    calls[worker.name] = worker.stub.Measure(pb.MeasureRequest(), metadata=worker.metadata)
            return {name: await call for name, call in calls.items()}

    def is_alive(self, index: int) -> bool:
        return index in self.workers and index not in self.lost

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
    async def _errors(self) -> AsyncIterator[None]:
        """Turns gRPC's errors into numoe's."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                await asyncio.wait([self._failure], timeout=_EXPLANATION_SECONDS)
            raise rpc.error_of(error.code(), error.details() or "") from None

    async def _connect(self, index: int, memory_descriptor: int) -> Connection:
        plan = self.plan.workers[index]
        watchdog = Watchdog(plan.is_gpu, self.plan.epoch, lambda: self.is_loaded, partial(self._lose, index))
        if plan.address:
            worker = await self._stack.enter_async_context(remote.connection_to(plan.name, plan.address))
        else:
            cpus = plan.cpus + plan.spare_cpus
            worker = await self._stack.enter_async_context(local_worker(plan.name, memory_descriptor, cpus))
            self._run_until_closed(watchdog.watch_process(worker))
        self._run_until_closed(watchdog.watch_heartbeat(worker))
        self.workers[index] = worker
        return worker

    async def _load_request(self, index: int, worker: Connection, model: LanguageModel) -> pb.LoadRequest:
        """For a remote worker, this first sends the weights that the worker lacks."""
        request = pb.LoadRequest(plan=plan_to_proto(self.plan), worker=index, protocol=rpc.PROTOCOL)
        if self.plan.workers[index].address:
            manifest = await asyncio.to_thread(remote.manifest_for, model, self.plan.models[0], index)
            request.manifest.CopyFrom(manifest)
            sent_bytes = await remote.deliver(worker, model.checkpoint, manifest)
            if sent_bytes:
                log.info("Sent %s of the model to %s, which keeps it.", size_text(sent_bytes), worker.name)
        return request

    def _run_until_closed(self, job: Coroutine[Any, Any, None]) -> None:
        self._stack.callback(asyncio.create_task(job).cancel)

    def _lose(self, index: int, message: str) -> None:
        """Only the first loss counts, since it may cause others."""
        if not self._failure.done():
            self.lost.add(index)
            self._failure.set_result(UnavailableError(message))
