"""A deployment at work: its supervisor, engine and metrics, from loading until it stops."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.stamps import ModelChangedError, check_unchanged
from numoe.errors import BusyError, InputError, NumoeError, UnavailableError
from numoe.v1 import control_pb2
from numoe_orchestrator.cluster.cluster import Cluster, Progress
from numoe_orchestrator.config import yaml_file
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.speculation import Lengths
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.capacity import Admission
from numoe_orchestrator.requests.inference import Inference
from numoe_orchestrator.requests.parser import Defaults, Limits, Reader
from numoe_orchestrator.server.request_metrics import RequestMetrics
from numoe_orchestrator.server.state_metrics import StateCollector
from numoe_orchestrator.service import applying
from numoe_orchestrator.service.supervisor import Arrangement, Placer, Supervisor
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer

STOPPING, LOADING = "The service is stopping.", "The model is still loading."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """Everything that is decided before a process starts."""

    name: str
    checkpoint: Checkpoint
    deployment: Deployment
    place: Placer
    connect_seconds: float  # that remote workers have to start listening
    max_running: int
    max_waiting: int
    request_seconds: float | None
    guesses: Lengths
    defaults: Defaults
    chat_template: str | None  # instead of the model's
    takes_chats: bool  # If so, a chat template that does not work is an error at start-up.
    flag_keys: frozenset[str]  # as applying.py has them


class Service:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.engine = setup, Engine(setup.max_running, setup.guesses)
        self.health_changed = asyncio.Event()
        self._is_closed = False  # to new requests
        self._supervisor = Supervisor(self.engine, setup.place, self.health_changed.set)
        self._flag_keys = setup.flag_keys
        self._admission = Admission(setup.max_running + setup.max_waiting)
        self._registry = CollectorRegistry()
        self._registry.register(StateCollector(setup.name, self.engine.scheduler, self._supervisor))
        self._metrics = RequestMetrics(self._registry, setup.name)
        self._inference: Inference | None = None
        self._failure: NumoeError | None = None
        self._applying: asyncio.Task[None] | None = None
        self._next_context: int | None = None  # of a placement that is being applied

    @property
    def state(self) -> str:
        if self._is_closed:
            return "failed" if self._failure else "draining"
        if not self._inference:
            return "loading"
        if self._supervisor.is_down:
            return "down"
        return "serving" if self.cluster.is_loaded else "reloading"

    @property
    def is_healthy(self) -> bool:
        """A reload that goes well is only a pause."""
        return self.state in ("serving", "reloading")

    @property
    def cluster(self) -> Cluster:
        if not self._supervisor.cluster:
            raise UnavailableError(LOADING)
        return self._supervisor.cluster

    @property
    def context(self) -> int:
        context = self._supervisor.arrangement.context if self._supervisor.cluster else 0
        return min(context, self._next_context or context)

    @property
    def inference(self) -> Inference:
        if self._is_closed or not self._inference:
            raise UnavailableError(str(self._failure or STOPPING) if self._is_closed else LOADING)
        return self._inference

    async def start(self, stack: AsyncExitStack, progress: Progress) -> None:
        """Returns once the model has answered. Closing the stack stops everything."""
        setup = self.setup
        stack.push_async_callback(self._supervisor.close)
        loading = asyncio.create_task(asyncio.to_thread(self._load_chat, stack))
        starting = asyncio.create_task(self._supervisor.start(setup.deployment, setup.connect_seconds, progress))
        try:
            chat, _ = await asyncio.gather(loading, starting)
        finally:
            await _ended(starting)
            await asyncio.gather(loading, return_exceptions=True)
        stack.push_async_callback(_ended, asyncio.create_task(self._run()))
        stack.push_async_callback(lambda: _ended(self._applying))
        await self.engine.complete(Sequence([0], sampling.resolve(), max_length=2))
        self.engine.scheduler.prompt_tokens_computed = 0  # That token was no request's.
        reader = Reader(chat, self._limits, setup.defaults)
        self._inference = Inference(self.engine, reader, self._admission, self._metrics, setup.request_seconds)
        self.health_changed.set()

    def _load_chat(self, stack: AsyncExitStack) -> Chat:
        chat = Chat(load_tokenizer(self.setup.checkpoint.path, self.setup.chat_template))
        stack.callback(chat.close)
        if self.setup.takes_chats:
            chat.try_templates(self.setup.defaults.template_variables)
        return chat

    async def apply(self, request: control_pb2.ApplyRequest) -> None:
        """It goes on even if its caller goes away."""
        _, current = self.inference, self._supervisor.arrangement
        check_unchanged(self.setup.checkpoint.stamps)
        new, counts, flag_keys = current.deployment, current.counts, self._flag_keys
        if request.deployment:
            asked = yaml_file.parse(request.deployment, "The deployment", Deployment)
            new = applying.merged(current.deployment, asked, flag_keys)
            counts, flag_keys = None, flag_keys - applying.stated_keys(asked)
        if request.rebalance:
            counts = tuple(map(tuple, await self.routing()))
        if self._applying and not self._applying.done():
            raise BusyError("Another placement is being applied.")

        async def move() -> None:
            await self._supervisor.apply(new, counts, self._check_arrangement)
            self._flag_keys = flag_keys

        self._applying = asyncio.create_task(move())
        self._applying.add_done_callback(self._applied)
        await asyncio.shield(self._applying)

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and gives those that it has so long to finish."""
        self._close()
        if not self._admission.idle.is_set():
            log.info("Waiting up to %g s for requests to finish. Another signal stops at once.", seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._admission.idle.wait()

    def end(self, cause: NumoeError) -> None:
        """Fails every request, now and from now on."""
        self._failure = self._failure or cause
        self.engine.fail(cause)
        self._close()
        if self._applying:
            self._applying.cancel()

    async def metrics(self) -> bytes:
        if self._supervisor.cluster:
            await self.cluster.refresh_reports()
        return generate_latest(self._registry)

    async def status(self) -> control_pb2.StatusReply:
        if cluster := self._supervisor.cluster:
            await cluster.refresh_reports(locate_pages=True)
        reply = control_pb2.StatusReply(model=self.setup.name, state=self.state, context=self.context)
        reply.vocabulary = self.setup.checkpoint.config.vocabulary
        if not cluster:
            return reply
        for index, (plan, report) in enumerate(zip(cluster.plan.workers, cluster.reports, strict=True)):
            is_dead, worker = index in cluster.lost or self._failure, cluster.workers.get(index)
            reply.workers.add(
                **{key: getattr(plan, key) for key in ("name", "kind", "cpus", "threads", "numa_node", "address")},
                **{key: getattr(report, key) for key in ("isa", "memory", "resident_bytes", "resident_by_node")},
                state="dead" if is_dead else "ready" if self._inference and cluster.is_loaded else "loading",
                pid=worker.pid if worker else 0,
                tuning=report.tuning if report.HasField("tuning") else None,
            )
        for name in self._supervisor.absent:
            reply.workers.add(name=name, kind="cpu", state="dead")
        return reply

    async def routing(self) -> list[list[int]]:
        await (cluster := self.cluster).refresh_reports()
        counts = {layer: list(row.counts) for report in cluster.reports for layer, row in report.routing.items()}
        if len(counts) < len((config := self.setup.checkpoint.config).routed):
            raise UnavailableError(str(self._failure or LOADING))
        return [counts.get(layer, [0] * config.experts) for layer in range(config.layers)]

    async def _run(self) -> None:
        try:
            await self._supervisor.run(lambda: self._inference is not None)
        except NumoeError as error:
            if self._inference:
                log.error("%s The service answers no more requests until it is restarted.", error)
            self.end(error)
        except Exception:
            log.exception("The engine has failed.")
            self.end(NumoeError("The engine has failed. The service's log says why."))

    def _close(self) -> None:
        self._is_closed = True
        self.health_changed.set()

    def _check_arrangement(self, new: Arrangement) -> None:
        checkpoint = new.planned.problem.subject.checkpoint
        if checkpoint.stamps != self.setup.checkpoint.stamps:  # A hub's name may lead to newer files by now.
            raise ModelChangedError(checkpoint.path)
        if (longest := self.engine.longest) > new.context:
            raise InputError(
                f"A request may grow to {longest} tokens, but the new context holds {new.context}. Try later."
            )
        self._next_context = new.context

    def _applied(self, task: asyncio.Task[None]) -> None:
        self._next_context = None
        if not task.cancelled():
            log.info("%s", task.exception() or "The new placement is in force.")

    def _limits(self) -> Limits:
        config = self.setup.checkpoint.config
        if self.context < config.context_length:
            return Limits(config.vocabulary, self.context, "Shorten it, or raise -c.")
        return Limits(config.vocabulary, config.context_length, "That is the length that the model was trained for.")


async def _ended(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
