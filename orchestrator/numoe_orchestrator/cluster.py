"""A plan's workers: starts them, loads them, runs steps on them, and notices when one is lost."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import grpc

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.plan import Plan
from numoe.plan_proto import plan_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.launcher import LocalWorker, local_worker, new_shared_memory

PULSE_SECONDS = 2
FROZEN_SECONDS = 10  # A worker that has not answered for this long, while it has work, is killed.
REPORT_SECONDS, LOCATE_SECONDS = 1, 5

Progress = Callable[[int, int], None]  # bytes done, bytes in all
log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.workers: dict[int, LocalWorker] = {}
        self.reports = [pb.ReportReply() for _ in plan.workers]
        self.failure: asyncio.Future[UnavailableError] = asyncio.get_running_loop().create_future()
        self._grant_numbers = itertools.count(1)

    async def start(self, stack: AsyncExitStack, progress: Progress) -> None:
        """Returns once every worker has loaded. Closing the stack stops them."""
        shared_memory = new_shared_memory(stack)
        states = [pb.LoadProgress() for _ in self.plan.workers]

        async def start_one(index: int) -> None:
            plan = self.plan.workers[index]
            worker = self.workers[index] = await stack.enter_async_context(
                local_worker(plan.name, shared_memory, plan.cpus)
            )
            worker.is_gpu = plan.is_gpu
            stack.callback(asyncio.create_task(self._watch(worker)).cancel)
            async with self.errors():
                request = pb.LoadRequest(plan=plan_to_proto(self.plan), worker=index)
                async for states[index] in worker.stub.Load(request, metadata=worker.metadata):
                    for notice in states[index].notices:
                        log.warning("%s", notice)
                    progress(sum(s.done_bytes for s in states), sum(s.total_bytes for s in states))

        await self.unless_failed(*(start_one(index) for index in range(len(states))))

    async def run(self, request: pb.RunRequest, recall: asyncio.Event) -> AsyncIterator[pb.RunReport]:
        """Setting `recall` ends the grant after its current step."""
        worker = self.workers[self.plan.models[request.model].stages[0].worker]
        request.epoch, request.number = self.plan.epoch, next(self._grant_numbers)

        async def pass_recall_on() -> None:
            await recall.wait()
            with suppress(grpc.RpcError):  # The grant's own call reports a lost worker.
                await worker.stub.Recall(pb.RecallRequest(number=request.number), metadata=worker.metadata)

        recaller = asyncio.create_task(pass_recall_on())
        try:
            async with self.errors():
                async for report in worker.stub.Run(request, metadata=worker.metadata):
                    yield report
        finally:
            recaller.cancel()

    async def refresh_reports(self, locate_pages: bool = False) -> None:
        """A worker that does not answer keeps its last report."""

        async def refresh(index: int, worker: LocalWorker) -> None:
            with suppress(grpc.RpcError):
                request, seconds = (
                    pb.ReportRequest(locate_pages=locate_pages),
                    LOCATE_SECONDS if locate_pages else REPORT_SECONDS,
                )
                self.reports[index] = await worker.stub.Report(request, metadata=worker.metadata, timeout=seconds)

        await asyncio.gather(*(refresh(index, worker) for index, worker in self.workers.items()))

    async def measure_limits(self) -> dict[str, pb.Limits]:
        """All at once, since workers may share the memory's bandwidth."""
        async with self.errors():
            calls = {
                w.name: w.stub.Measure(pb.MeasureRequest(), metadata=w.metadata)
                for w in self.workers.values()
                if not w.is_gpu
            }
            return {name: await call for name, call in calls.items()}

    def is_alive(self, index: int) -> bool:
        return index in self.workers and self.workers[index].process.returncode is None

    async def unless_failed(self, *jobs: Coroutine[Any, Any, object], is_work: bool = True) -> None:
        """Losing a worker, or an error in a job, ends all the jobs. Only work has the workers' pulses taken."""
        tasks = [asyncio.create_task(job) for job in jobs]
        pulses = [asyncio.create_task(self._take_pulses())] if is_work else []
        try:
            pending: set[asyncio.Future[Any]] = {*tasks, self.failure}
            while pending != {self.failure}:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if self.failure.done():
                    raise self.failure.result()
                for task in done:
                    task.result()
        finally:
            for task in (*tasks, *pulses):
                task.cancel()
            await asyncio.gather(*tasks, *pulses, return_exceptions=True)

    @asynccontextmanager
    async def errors(self) -> AsyncIterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                # A broken connection is seen a moment before the death that explains it.
                await asyncio.wait([self.failure], timeout=1)
            raise rpc.error_of(error.code(), error.details() or "") from None

    def _fail(self, error: UnavailableError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    async def _watch(self, worker: LocalWorker) -> None:
        self._fail(await worker.death())

    async def _take_pulses(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            await asyncio.gather(*map(self._take_pulse, self.workers.values()))

    async def _take_pulse(self, worker: LocalWorker) -> None:
        for _ in range(2):  # The first miss may be our own: the orchestrator can be suspended too.
            with suppress(grpc.RpcError):
                await worker.stub.Describe(pb.DescribeRequest(), metadata=worker.metadata, timeout=FROZEN_SECONDS / 2)
                return
        self._fail(UnavailableError(f"Worker {worker.name} has not answered for {FROZEN_SECONDS} s."))
        with suppress(ProcessLookupError):
            worker.process.kill()
