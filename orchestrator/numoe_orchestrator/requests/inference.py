"""What the `Inference` calls do, whether they came through gRPC or HTTP."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager

from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys
from numoe_orchestrator.engine.policies.generating import NOT_NUMBERS, Generating
from numoe_orchestrator.engine.policies.logprobs import TokenLogprobs
from numoe_orchestrator.engine.policies.scoring import Scoring
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import Capacity
from numoe_orchestrator.requests.observer import NewTokens, RequestObserver
from numoe_orchestrator.requests.options import MAX_SEQUENCES
from numoe_orchestrator.requests.output import OutputProcessor
from numoe_orchestrator.requests.parser import RequestParser, needs_constraint
from numoe_orchestrator.requests.request_log import RequestLog
from numoe_orchestrator.requests.work_lanes import LARGE_BYTES, Result, off_the_loop

MAX_DETOKENIZE_TOKENS = 1 << 20


class Inference:
    def __init__(
        self,
        engine: Engine,
        parser: RequestParser,
        capacity: Capacity,
        observer: RequestObserver,
        timeout_seconds: float | None,
    ) -> None:
        self.tokenizer = parser.tokenizer
        self._engine = engine
        self.parser = parser
        self._capacity = capacity
        self._observer = observer
        self._timeout_seconds = timeout_seconds

    @asynccontextmanager
    async def generate(
        self, requests: list[pb.GenerateRequest], caller: Caller
    ) -> AsyncIterator[tuple[int, AsyncIterator[pb.GenerateReply]]]:
        """Gives the prompts' length and the replies' pieces. Entering refuses a bad request, and leaving cancels.

        The replies to several requests are numbered on, as if they were one request's.
        """
        sequence_count = sum(min(max(1, request.n), MAX_SEQUENCES) for request in requests)  # `n` is not checked yet.
        with self._capacity.holding_for(caller.key, sequence_count):
            arrived = time.monotonic()
            size = sum(request.ByteSize() for request in requests)
            has_grammar = any(map(needs_constraint, requests))
            scopes = [caller.cache_scope(request.cache_salt) for request in requests]
            if any(message.images for request in requests for message in request.messages):
                size += LARGE_BYTES  # A small file may have many pixels.
            by_prompt = await off_the_loop(size, lambda: list(map(self.parser.parse, requests, scopes)), has_grammar)
            for index, output in enumerate(itertools.chain(*by_prompt)):
                output.index = index
                output.sequence.priority = caller.key.priority
                output.timeline.arrived = arrived
            async with aclosing(self._pieces(by_prompt, caller)) as pieces:
                yield sum(outputs[0].prompt_tokens for outputs in by_prompt), pieces

    async def score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreReply:
        with self._capacity.holding_for(caller.key):
            tokens = self.parser.limits.checked_text(request.token_ids, "text")
            scores = await self._scores(tokens, caller, request.cache_salt)
        if scores:
            self._observer.on_scored(len(tokens), caller.key.name)
        return pb.ScoreReply(logprobs=[score.logprob for score in scores])

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeReply:
        tokens = await self.compute(request.ByteSize(), lambda: self.tokenizer.encode(request.text))
        return pb.TokenizeReply(token_ids=tokens)

    async def tokenize_prompt(self, request: pb.GenerateRequest) -> pb.TokenizeReply:
        tokens = await self.compute(request.ByteSize(), lambda: self.parser.prompt_of(request))
        return pb.TokenizeReply(token_ids=tokens)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeReply:
        if len(request.token_ids) > MAX_DETOKENIZE_TOKENS:
            raise InputError(f"Detokenize takes up to {MAX_DETOKENIZE_TOKENS} tokens.")
        limits = self.parser.limits
        text = await self.compute(
            request.ByteSize(), lambda: self.tokenizer.decode(limits.checked_tokens(request.token_ids))
        )
        return pb.DetokenizeReply(text=text)

    async def compute(self, size: int, work: Callable[[], Result]) -> Result:
        """Does work that needs no model, on an input of `size` bytes. It counts as a request."""
        with self._capacity.holding():
            return await off_the_loop(size, work)

    async def _scores(self, tokens: list[int], caller: Caller, salt: str, top_logprobs: int = 0) -> list[TokenLogprobs]:
        if self.parser.canvases:
            raise InputError("A diffusion model cannot score a text, since it predicts no token from those before it.")
        scoring = Scoring(top_logprobs)
        sequence = Sequence(tokens, scoring, PrefixKeys(caller.cache_scope(salt)), priority=caller.key.priority)
        if sequence.input_count:
            await self._engine.complete(sequence, self._timeout_seconds)
        if any(math.isnan(score.logprob) for score in scoring.logprobs):
            raise NumoeError(NOT_NUMBERS)
        return scoring.logprobs

    async def _pieces(
        self, by_prompt: list[list[OutputProcessor]], caller: Caller
    ) -> AsyncGenerator[pb.GenerateReply, None]:
        """The observer hears of the end before the last piece goes, so that the client finds it in the metrics."""
        outputs = list(itertools.chain(*by_prompt))
        request_log = RequestLog([same_prompt[0] for same_prompt in by_prompt], outputs, caller)
        last_piece = None
        try:
            for same_prompt in by_prompt:
                for echo in await self._echoes(same_prompt, caller):
                    yield echo
            for output in outputs:
                self.parser.fit_to_context(output)
            for progress in _new_progress(outputs):
                yield progress
            timelines = {output.sequence: output.timeline for output in outputs}
            async with aclosing(self._engine.follow(timelines, self._timeout_seconds)) as advances:
                async for _ in advances:
                    for progress in _new_progress(outputs):
                        yield progress
                    for piece in self._new_pieces(outputs):
                        if all(output.finish_reason for output in outputs):
                            last_piece = piece
                            break
                        if piece.finish_reason:
                            self._engine.reschedule()
                        yield piece
                        await asyncio.sleep(0)  # Taking a piece need not wait, and many may be ready.
                    for canvas in filter(None, (output.new_canvas() for output in outputs)):
                        yield canvas
        finally:
            for output in outputs:
                self._observer.on_end(output.sequence.finish_reason, output.timeline)
            summary = request_log.close()
            self._observer.on_summary(summary)
        assert last_piece is not None
        last_piece.usage.prompt_tokens = summary.prompt_tokens
        last_piece.usage.cached_tokens = summary.cached_tokens
        last_piece.usage.completion_tokens = summary.generated_tokens
        last_piece.usage.reasoning_tokens = sum(output.reasoning_tokens for output in outputs)
        yield last_piece

    async def _echoes(self, outputs: list[OutputProcessor], caller: Caller) -> list[pb.GenerateReply]:
        """The outputs have one prompt. Scoring it leaves its pages in the prefix cache, so it is computed once."""
        first = outputs[0]
        if not first.request.echo:
            return []
        scores = None
        if isinstance(first.policy, Generating) and first.policy.top_logprobs is not None:
            self.parser.fit_to_context(first)
            tokens = list(first.sequence.tokens)
            scores = await self._scores(tokens, caller, first.request.cache_salt, first.policy.top_logprobs)
        return await off_the_loop(first.request.ByteSize(), lambda: [output.echo(scores) for output in outputs])

    def _new_pieces(self, outputs: list[OutputProcessor]) -> Iterator[pb.GenerateReply]:
        """The sequences take turns, until none has anything new."""
        waiting = deque(outputs)
        while waiting:
            output = waiting.popleft()
            piece = self._next_piece(output)
            if piece is not None:
                waiting.append(output)
                yield piece

    def _next_piece(self, output: OutputProcessor) -> pb.GenerateReply | None:
        previous_token_time = output.last_sent_time
        piece = output.next_piece()
        if piece is not None:
            count = len(piece.token_ids)
            tokens = NewTokens(count, previous_token_time, output.timeline, output.prompt_tokens, output.cached_tokens)
            self._observer.on_tokens(tokens)
        return piece


def _new_progress(outputs: list[OutputProcessor]) -> list[pb.GenerateReply]:
    pieces = (output.new_progress() for output in outputs)
    return [piece for piece in pieces if piece is not None]
