"""What the `Inference` calls do, whether they came through gRPC or HTTP."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys
from numoe_orchestrator.engine.policies.generating import NOT_NUMBERS
from numoe_orchestrator.engine.policies.scoring import Scoring
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import Capacity
from numoe_orchestrator.requests.observer import NewTokens, RequestObserver
from numoe_orchestrator.requests.options import MAX_SEQUENCES
from numoe_orchestrator.requests.output import OutputProcessor
from numoe_orchestrator.requests.parser import RequestParser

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
        self._parser = parser
        self._capacity = capacity
        self._observer = observer
        self._timeout_seconds = timeout_seconds

    @asynccontextmanager
    async def generate(
        self, request: pb.GenerateRequest, caller: Caller
    ) -> AsyncIterator[tuple[int, AsyncIterator[pb.GenerateReply]]]:
        """Gives the prompt's length and the reply's pieces. Entering refuses a bad request, and leaving cancels."""
        sequence_count = min(max(1, request.n), MAX_SEQUENCES)  # The parser has not checked `n` yet.
        with self._capacity.holding(sequence_count):
            arrived = time.monotonic()
            outputs = await asyncio.to_thread(self._parser.parse, request)
            scope = caller.cache_scope(request.cache_salt)
            for output in outputs:
                output.timeline.arrived = arrived
                output.sequence.prefix_keys = PrefixKeys(scope)
            async with aclosing(self._pieces(outputs)) as pieces:
                yield outputs[0].prompt_tokens, pieces

    async def score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreReply:
        scoring = Scoring()
        with self._capacity.holding():
            tokens = self._parser.limits.checked_text(request.token_ids, "text")
            sequence = Sequence(tokens, scoring, PrefixKeys(caller.cache_scope(request.cache_salt)))
            if sequence.input_count:
                await self._engine.complete(sequence, self._timeout_seconds)
                self._observer.on_scored(len(tokens))
        if any(map(math.isnan, scoring.logprobs)):
            raise NumoeError(NOT_NUMBERS)
        return pb.ScoreReply(logprobs=scoring.logprobs)

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeReply:
        with self._capacity.holding():
            tokens = await asyncio.to_thread(self.tokenizer.encode, request.text)
            return pb.TokenizeReply(token_ids=tokens)

    async def tokenize_prompt(self, request: pb.GenerateRequest) -> pb.TokenizeReply:
        with self._capacity.holding():
            tokens = await asyncio.to_thread(self._parser.prompt_of, request)
            return pb.TokenizeReply(token_ids=tokens)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeReply:
        if len(request.token_ids) > MAX_DETOKENIZE_TOKENS:
            raise InputError(f"Detokenize takes up to {MAX_DETOKENIZE_TOKENS} tokens.")
        with self._capacity.holding():
            tokens = self._parser.limits.checked_tokens(request.token_ids)
            text = await asyncio.to_thread(self.tokenizer.decode, tokens)
            return pb.DetokenizeReply(text=text)

    async def _pieces(self, outputs: list[OutputProcessor]) -> AsyncGenerator[pb.GenerateReply, None]:
        """The observer hears of the end before the last piece goes, so that the client finds it in the metrics."""
        for output in outputs:
            self._parser.fit_to_context(output)
        timelines = {output.sequence: output.timeline for output in outputs}
        last_piece = None
        try:
            async with aclosing(self._engine.follow(timelines, self._timeout_seconds)) as advances:
                async for _ in advances:
                    for output in outputs:
                        piece = self._next_piece(output)
                        if piece is None:
                            continue
                        if all(each.finish_reason for each in outputs):
                            last_piece = piece
                            break
                        if piece.finish_reason:
                            self._engine.reschedule()
                        yield piece
        finally:
            for output in outputs:
                self._observer.on_end(output.sequence.finish_reason, output.timeline)
        assert last_piece is not None
        _add_usage(last_piece, outputs)
        yield last_piece

    def _next_piece(self, output: OutputProcessor) -> pb.GenerateReply | None:
        previous_token_time = output.last_sent_time
        piece = output.next_piece()
        if piece is not None:
            count = len(piece.token_ids)
            tokens = NewTokens(count, previous_token_time, output.timeline, output.prompt_tokens, output.cached_tokens)
            self._observer.on_tokens(tokens)
        return piece


def _add_usage(piece: pb.GenerateReply, outputs: list[OutputProcessor]) -> None:
    piece.usage.prompt_tokens = outputs[0].prompt_tokens
    piece.usage.cached_tokens = outputs[0].cached_tokens
    piece.usage.completion_tokens = sum(output.sent_tokens for output in outputs)
    piece.usage.reasoning_tokens = sum(output.reasoning_tokens for output in outputs)
