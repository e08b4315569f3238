"""A plan's workers: starts them, loads them, runs steps on them, and notices when one is lost."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import grpc

from numoe import rpc
from numoe.checkpoint import Checkpoint
from numoe.errors import UnavailableError
from numoe.plan import Plan
from numoe.plan_proto import plan_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.launchers import Connection, remote
from numoe_orchestrator.cluster.launchers.local import LocalWorker, local_worker, new_shared_memory
from numoe_orchestrator.hardware.units import size_text

PULSE_SECONDS = 2
# A worker that has not answered for this long is lost. Loading and GPU compilers hold Python up for longer.
FROZEN_SECONDS, PATIENT_SECONDS = 5, 30
REPORT_SECONDS, LOCATE_SECONDS = 1, 5

Progress = Callable[[int, int], None]  # bytes done, bytes in all
log = logging.getLogger(__name__)


class Cluster:
    """It serves once. After a failure another is made, with a new epoch, so nothing late from this one is heard."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.is_loaded = plan, False
        self.workers: dict[int, Connection] = {}
        self.lost: set[int] = set()
        self.reports = [pb.ReportReply() for _ in plan.workers]
        self._failure: asyncio.Future[UnavailableError] = asyncio.get_running_loop().create_future()
        self._grant_numbers, self._stack = itertools.count(1), AsyncExitStack()

    async def start(self, checkpoint: Checkpoint, progress: Progress = lambda done, total: None) -> None:
        """Returns once every worker has loaded. If it raises, they have been stopped."""
        shared_memory = new_shared_memory(self._stack)
        states = [pb.LoadProgress() for _ in self.plan.workers]

        async def start_one(index: int) -> None:
            request = pb.LoadRequest(plan=plan_to_proto(self.plan), worker=index, protocol=rpc.PROTOCOL)
            worker = await self._connect(index, shared_memory)
            if self.plan.workers[index].address:
                manifest = await asyncio.to_thread(remote.manifest_for, checkpoint, self.plan.models[0], index)
                request.manifest.CopyFrom(manifest)
                if sent := await remote.deliver(worker, checkpoint, manifest):
                    log.info("Sent %s of the model to %s, which keeps it.", size_text(sent), worker.name)
            async with self.errors():
                async for states[index] in worker.stub.Load(request, metadata=worker.metadata):
                    for notice in states[index].notices:
                        log.warning("%s", notice)
                    progress(sum(s.done_bytes for s in states), sum(s.total_bytes for s in states))
                worker.pid = (
                    worker.pid or (await worker.stub.Describe(pb.DescribeRequest(), metadata=worker.metadata)).pid
                )

        try:
            await self.unless_failed(*(start_one(index) for index in range(len(states))))
        except BaseException:
            await self.close()
            raise
        self.is_loaded = True

    async def close(self) -> None:
        """Local workers end. Remote ones stay as they are, until they are given another plan."""
        self.is_loaded, self.workers = False, {}
        await self._stack.aclose()

    async def run(self, request: pb.RunRequest, recall: asyncio.Event) -> AsyncIterator[pb.RunReport]:
        """Setting `recall` ends the grant after its current step."""
        worker = self.workers[self.plan.models[request.model].stages[0].worker]
        request.epoch, request.number = self.plan.epoch, next(self._grant_numbers)

        async def pass_recall_on() -> None:
            await recall.wait()
            with suppress(grpc.RpcError):  # The grant's own call reports a lost worker.
                await worker.stub.Recall(
                    pb.RecallRequest(number=request.number, epoch=request.epoch), metadata=worker.metadata
                )

        recaller = asyncio.create_task(pass_recall_on())
        try:
            async with self.errors():
                async for report in worker.stub.Run(request, metadata=worker.metadata):
                    yield report
        finally:
            recaller.cancel()

    async def refresh_reports(self, locate_pages: bool = False) -> None:
        """A worker that does not answer keeps its last report."""
        request = pb.ReportRequest(locate_pages=locate_pages)

        async def refresh(index: int, worker: Connection) -> None:
            with suppress(grpc.RpcError, grpc.aio.UsageError):
                seconds = LOCATE_SECONDS if locate_pages else REPORT_SECONDS
                self.reports[index] = await worker.stub.Report(request, metadata=worker.metadata, timeout=seconds)

        # Closing a channel cancels its calls, which must not cancel the caller.
        await asyncio.gather(*itertools.starmap(refresh, self.workers.items()), return_exceptions=True)

    async def measure_limits(self) -> dict[str, pb.Limits]:
        """All at once, since workers may share the memory's bandwidth."""
        cpus = [worker for index, worker in self.workers.items() if not self.plan.workers[index].is_gpu]
        async with self.errors():
            calls = {worker.name: worker.stub.Measure(pb.MeasureRequest(), metadata=worker.metadata) for worker in cpus}
            return {name: await call for name, call in calls.items()}

    def is_alive(self, index: int) -> bool:
        return index in self.workers and index not in self.lost

    async def unless_failed(self, *jobs: Coroutine[Any, Any, object]) -> None:
        """Losing a worker, or an error in a job, ends all the jobs."""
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
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                # A broken connection is seen a moment before the death that explains it.
                await asyncio.wait([self._failure], timeout=0.5)
            raise rpc.error_of(error.code(), error.details() or "") from None

    async def _connect(self, index: int, shared_memory: int) -> Connection:
        plan, enter = self.plan.workers[index], self._stack.enter_async_context
        if plan.address:
            worker = await enter(remote.connection_to(plan.name, plan.address))
        else:
            worker = await enter(local_worker(plan.name, shared_memory, plan.cpus))
            self._stack.callback(asyncio.create_task(self._watch(index, worker)).cancel)
        self._stack.callback(asyncio.create_task(self._take_pulses(index, worker)).cancel)
        self.workers[index] = worker
        return worker

    def _lose(self, index: int, message: str) -> None:
        if not self._failure.done():
            self.lost.add(index)
            self._failure.set_result(UnavailableError(message))

    async def _watch(self, index: int, worker: LocalWorker) -> None:
        hint = " Its GPU may have been lost: the log has the driver's words." * self.plan.workers[index].is_gpu
        self._lose(index, f"{await worker.death()}{hint}")

    async def _take_pulses(self, index: int, worker: Connection) -> None:
        misses = 0
        while misses < 2:  # The first may be our own: the orchestrator can be suspended too.
            await asyncio.sleep(0 if misses else PULSE_SECONDS)
            was_loaded = self.is_loaded
            seconds = FROZEN_SECONDS if was_loaded and not self.plan.workers[index].is_gpu else PATIENT_SECONDS
            try:
                reply = await worker.stub.Describe(pb.DescribeRequest(), metadata=worker.metadata, timeout=seconds / 2)
            except grpc.RpcError:
                misses += 1
                continue
            misses = 0
            if was_loaded and reply.epoch != self.plan.epoch:
                self._lose(index, f"Worker {worker.name} has been restarted, or given another plan.")
        self._lose(index, f"Worker {worker.name} has stopped answering.")
        if isinstance(worker, LocalWorker):
            with suppress(ProcessLookupError):
                worker.process.kill()
