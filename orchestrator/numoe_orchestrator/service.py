"""A deployment at work: its cluster, engine and metrics, from loading until it stops."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest

from numoe.checkpoint import Checkpoint
from numoe.errors import NumoeError, UnavailableError
from numoe.plan import PAGE_TOKENS, Plan
from numoe.v1 import control_pb2
from numoe_orchestrator import sampling
from numoe_orchestrator.admission import Admission
from numoe_orchestrator.cluster import Cluster, Progress
from numoe_orchestrator.engine import Engine
from numoe_orchestrator.inference import Inference
from numoe_orchestrator.metrics import RequestMetrics, StateCollector
from numoe_orchestrator.reader import Defaults, Limits, Reader
from numoe_orchestrator.scheduling.scheduler import Scheduler
from numoe_orchestrator.scheduling.sequence import Sequence
from numoe_orchestrator.scheduling.speculation import Lengths
from numoe_orchestrator.text.loading import load_tokenizer

STOPPING = "The service is stopping."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """Everything that is decided before a process starts."""

    name: str
    checkpoint: Checkpoint
    plan: Plan
    context: int | None  # if the user chose it
    max_running: int
    max_waiting: int
    request_seconds: float | None
    guesses: Lengths
    defaults: Defaults
    chat_template: str | None  # instead of the model's


class Service:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.cluster = Cluster(setup.plan)
        self.engine = Engine(self.cluster, Scheduler(setup.plan.models, setup.max_running, setup.guesses))
        self.context = setup.context or setup.plan.models[0].pages * PAGE_TOKENS
        self.ready, self.closed = asyncio.Event(), asyncio.Event()  # to new requests
        self._admission = Admission(setup.max_running + setup.max_waiting)
        self._registry = CollectorRegistry()
        self._registry.register(StateCollector(setup.name, self.engine.scheduler, self.cluster))
        self._metrics = RequestMetrics(self._registry, setup.name)
        self._inference: Inference | None = None
        self._failure: NumoeError | None = None

    @property
    def state(self) -> str:
        if self.closed.is_set():
            return "failed" if self._failure else "draining"
        return "serving" if self._inference else "loading"

    @property
    def inference(self) -> Inference:
        if self.closed.is_set():
            raise UnavailableError(str(self._failure or STOPPING))
        if not self._inference:
            raise UnavailableError("The model is still loading.")
        return self._inference

    async def start(self, stack: AsyncExitStack, progress: Progress) -> None:
        """Returns once the model has answered. Closing the stack stops everything."""
        loading = asyncio.create_task(
            asyncio.to_thread(load_tokenizer, self.setup.checkpoint.path, self.setup.chat_template)
        )
        starting = asyncio.create_task(self.cluster.start(stack, progress))
        try:
            tokenizer, _ = await asyncio.gather(loading, starting)
        finally:
            starting.cancel()
            await asyncio.gather(loading, starting, return_exceptions=True)
        stack.callback(asyncio.create_task(self._run()).cancel)
        await self.engine.complete(Sequence([0], sampling.resolve(), max_length=2))
        reader = Reader(tokenizer, self._limits(), self.setup.defaults)
        stack.callback(reader.chat.close)
        self._inference = Inference(self.engine, reader, self._admission, self._metrics, self.setup.request_seconds)
        self.ready.set()

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and gives those that it has so long to finish."""
        self.closed.set()
        if not self._admission.idle.is_set():
            log.info("Waiting up to %g s for requests to finish. Another signal stops at once.", seconds)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._admission.idle.wait(), seconds)

    def end(self, cause: NumoeError) -> None:
        """Fails every request, now and from now on."""
        self._failure = self._failure or cause
        self.engine.fail(cause)
        self.closed.set()

    async def metrics(self) -> bytes:
        await self.cluster.refresh_reports()
        return generate_latest(self._registry)

    async def status(self) -> control_pb2.StatusReply:
        await self.cluster.refresh_reports(locate_pages=True)
        reply = control_pb2.StatusReply(model=self.setup.name, state=self.state, context=self.context)
        reply.vocabulary = self.setup.checkpoint.config.vocabulary
        for index, (plan, report) in enumerate(zip(self.setup.plan.workers, self.cluster.reports, strict=True)):
            worker = self.cluster.workers.get(index)
            is_dead = worker and not self.cluster.is_alive(index)
            reply.workers.add(
                name=plan.name,
                kind=plan.kind,
                state="dead" if is_dead else "ready" if self._inference else "loading",
                pid=worker.process.pid if worker else 0,
                isa=report.isa,
                cpus=plan.cpus,
                threads=plan.threads,
                numa_node=plan.numa_node,
                memory=report.memory,
                resident_bytes=report.resident_bytes,
                resident_by_node=report.resident_by_node,
            )
        return reply

    async def routing(self) -> list[list[int]]:
        await self.cluster.refresh_reports()
        counts = {layer: list(row.counts) for report in self.cluster.reports for layer, row in report.routing.items()}
        if len(counts) < self.setup.checkpoint.config.layers:
            raise UnavailableError(str(self._failure or "The model is still loading."))
        return [counts[layer] for layer in sorted(counts)]

    async def _run(self) -> None:
        try:
            cause = await self.engine.run()
        except Exception:
            log.exception("The engine has failed.")
            cause = NumoeError("The engine has failed. The service's log says why.")
        if self._inference:
            log.error("%s The service answers no more requests until it is restarted.", cause)
        self.end(cause)

    def _limits(self) -> Limits:
        config = self.setup.checkpoint.config
        if self.context < config.context_length:
            return Limits(config.vocabulary, self.context, "Shorten it, or raise -c.")
        return Limits(config.vocabulary, config.context_length, "That is the length that the model was trained for.")
