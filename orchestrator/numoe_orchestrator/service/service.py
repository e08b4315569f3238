"""A deployment at work, from loading until it stops. It joins the engine, the supervisor and the requests."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from numoe.errors import InputError, NumoeError, UnavailableError
from numoe.step import Sampler
from numoe.v1 import control_pb2
from numoe_orchestrator.cluster.cluster import Cluster, Progress
from numoe_orchestrator.config.deployment_writer import deployment_text
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.engine.kv_cache.disk import DiskTier
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.turns import Turns
from numoe_orchestrator.requests.capacity import Capacity
from numoe_orchestrator.requests.diffusion import CanvasPolicies
from numoe_orchestrator.requests.inference import Inference
from numoe_orchestrator.requests.limits import TokenLimits
from numoe_orchestrator.requests.observer import RequestObserver
from numoe_orchestrator.requests.parser import RequestParser
from numoe_orchestrator.service.applier import Applier
from numoe_orchestrator.service.setup import Setup, pooling_of
from numoe_orchestrator.service.status import placement_of, routing_counts, worker_statuses
from numoe_orchestrator.service.supervisor import Supervisor
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer

if TYPE_CHECKING:
    from numoe_orchestrator.requests.embedding import Embedder

STATES = ("loading", "serving", "reloading", "down", "draining", "failed", "unloaded")
STOPPING = "The service is stopping."
LOADING = "The model is still loading."

log = logging.getLogger(__name__)


class Service:
    _observer: RequestObserver

    def __init__(self, setup: Setup, health_changed: asyncio.Event, turns: Turns) -> None:
        self.setup = setup
        self.health_changed = health_changed
        self.failure: NumoeError | None = None
        self._disk = DiskTier(setup.cache_folder, setup.model.checkpoint) if setup.cache_folder else None
        self.engine = Engine(setup.max_running, setup.draft_lengths, self._disk, turns, setup.model.most_outputs)
        self.supervisor = Supervisor(self.engine, setup.place, self.health_changed.set)
        self.applier = Applier(setup, self.engine, self.supervisor)
        self._capacity = Capacity(setup.max_running + setup.max_waiting)
        self._vocabulary = setup.model.vocabulary
        self._trained_context = setup.model.context_length
        self._inference: Inference | None = None  # This is set once the model has answered.
        self._is_closed = False  # A closed service takes no new requests.

    @property
    def state(self) -> str:
        if self._is_closed:
            return "failed" if self.failure else "draining"
        if not self._inference:
            return "loading"
        if self.supervisor.is_down:
            return "down"
        return "serving" if self.cluster.is_loaded else "reloading"

    @property
    def cluster(self) -> Cluster:
        if not self.supervisor.cluster:
            raise UnavailableError(LOADING)
        return self.supervisor.cluster

    @property
    def context(self) -> int:
        """The tokens of KV cache that a new request can count on."""
        if not self.supervisor.cluster:
            return 0
        context = self.supervisor.arrangement.context
        return min(context, self.applier.next_context or context)

    @property
    def inference(self) -> Inference:
        self.check_open()
        assert self._inference
        return self._inference

    @property
    def embedder(self) -> "Embedder":
        self.check_open()
        return self._embedder

    @cached_property
    def _embedder(self) -> "Embedder":
        from numoe_orchestrator.requests.embedding import Embedder  # It needs numpy, which is slow to import.

        setup = self.setup
        parser = self.inference.parser
        pooling = pooling_of(setup.deployment, parser.tokenizer.vocabulary, setup.always_embeds)
        if setup.model.diffusion:
            raise InputError("A diffusion model gives no embeddings.")
        return Embedder(
            setup.model, pooling, self.engine, parser, self._capacity, self._observer, setup.request_seconds
        )

    async def start(self, stack: AsyncExitStack, progress: Progress, observer: RequestObserver) -> None:
        """Returns once the model has answered. Closing the stack stops everything."""
        self._observer = observer
        stack.push_async_callback(self.supervisor.close)
        chat = await self._load(stack, progress)
        stack.push_async_callback(cancel_and_wait, asyncio.create_task(self._run()))
        if self._disk:
            stack.push_async_callback(self._disk.flush)
        stack.push_async_callback(cancel_and_wait, asyncio.create_task(self.supervisor.take_back_absent_workers()))
        stack.push_async_callback(lambda: cancel_and_wait(self.applier.task))

        await self._generate_trial_token()
        encoder = self.supervisor.arrangement.planned.encoder
        parser = RequestParser(chat, self._token_limits, self.setup.defaults, encoder, self._canvas_policies())
        await asyncio.to_thread(parser.check_defaults)
        self._inference = Inference(self.engine, parser, self._capacity, observer, self.setup.request_seconds)
        self.health_changed.set()

    async def status(self, locate_pages: bool = True) -> control_pb2.StatusReply:
        workers = []
        cluster = self.supervisor.cluster
        if cluster:
            await cluster.refresh_reports(locate_pages)
            is_started = self._inference is not None
            workers = worker_statuses(cluster, self.supervisor.absent, is_started, self.failure is not None)
        return control_pb2.StatusReply(
            model=self.setup.name,
            state=self.state,
            context=self.context,
            vocabulary=self._vocabulary,
            workers=workers,
            placement=placement_of(self.supervisor.arrangement.planned) if cluster else None,
        )

    def export(self) -> str:
        """Returns the text of a deployment file that gives this service again."""
        self.check_open()
        arrangement = self.supervisor.arrangement
        text = deployment_text(arrangement.planned.settings)
        if arrangement.counts:
            text += (
                "# The experts were rebalanced. Name a file from `numoe status --save-profile` as placement.profile.\n"
            )
        return text

    async def routing(self) -> list[list[int]]:
        """Returns the rows that each layer has sent to each expert."""
        cluster = self.cluster
        await cluster.refresh_reports()
        counts = routing_counts(cluster, self.setup.model)
        if counts is None:
            raise UnavailableError(str(self.failure or LOADING))
        return counts

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and waits up to `seconds` for those that it has to finish."""
        self._close()
        if not self._capacity.idle.is_set():
            log.info("Waiting up to %g s for requests to finish. Another signal stops at once.", seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._capacity.idle.wait()

    def end(self, cause: NumoeError) -> None:
        """Fails every request, now and from now on."""
        self.failure = self.failure or cause
        self.engine.fail(cause)
        self._close()
        if self.applier.task:
            self.applier.task.cancel()

    def check_open(self) -> None:
        if self._is_closed:
            raise UnavailableError(str(self.failure or STOPPING))
        if not self._inference:
            raise UnavailableError(LOADING)

    async def _load(self, stack: AsyncExitStack, progress: Progress) -> Chat:
        """Loads the tokenizer while the workers load."""
        setup = self.setup
        loading_chat = asyncio.create_task(asyncio.to_thread(self._load_chat, stack))
        starting = asyncio.create_task(self.supervisor.start(setup.deployment, setup.connect_seconds, progress))
        try:
            chat, _ = await asyncio.gather(loading_chat, starting)
        finally:
            await cancel_and_wait(starting)
            await asyncio.gather(loading_chat, return_exceptions=True)  # A thread cannot be cancelled.
        return chat

    def _load_chat(self, stack: AsyncExitStack) -> Chat:
        changes = self.setup.deployment.model.changes
        chat = Chat(load_tokenizer(self.setup.model.checkpoint.path, self.setup.chat_template, changes))
        stack.callback(chat.close)
        if self.setup.takes_chats:
            chat.try_templates(self.setup.defaults.template_variables)
        return chat

    async def _generate_trial_token(self) -> None:
        """Shows that the model answers. The totals count only the tokens of requests, so they leave this out."""
        await self.engine.complete(Sequence([0], Generating(Sampler(), max_length=2)))
        self.engine.scheduler.totals.prompt_tokens_computed = 0
        self.engine.scheduler.totals.generated_tokens = 0

    async def _run(self) -> None:
        try:
            await self.supervisor.run(has_answered=lambda: self._inference is not None)
        except NumoeError as error:
            self.end(error)
        except Exception:
            log.exception("The engine has failed.")
            self.end(NumoeError("The engine has failed. The service's log says why."))

    def _close(self) -> None:
        self._is_closed = True
        self.health_changed.set()

    def _canvas_policies(self) -> CanvasPolicies | None:
        diffusion = self.setup.model.diffusion
        step_rows = self.supervisor.arrangement.planned.plan.models[0].step_rows
        return CanvasPolicies(diffusion, step_rows, self.setup.defaults.diffusion) if diffusion else None

    def _token_limits(self) -> TokenLimits:
        context = self.context
        if context < self._trained_context:
            return TokenLimits(self._vocabulary, context, "Shorten it, or raise -c.")
        hint = "That is the length that the model was trained for."
        return TokenLimits(self._vocabulary, self._trained_context, hint)


async def cancel_and_wait(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
