"""What the `Inference` calls do, whichever front they came through."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Engine
from numoe_orchestrator.engine.sequence import NOT_NUMBERS, Sequence
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import Admission
from numoe_orchestrator.requests.output import Answer
from numoe_orchestrator.requests.parser import MAX_ANSWERS, Reader
from numoe_orchestrator.server.request_metrics import RequestMetrics

MAX_DETOKENIZE_TOKENS = 1 << 20


class Inference:
    """`seconds` is the longest that a request may take."""

    def __init__(
        self, engine: Engine, reader: Reader, admission: Admission, metrics: RequestMetrics, seconds: float | None
    ) -> None:
        self.tokenizer = reader.tokenizer
        self._engine, self._reader, self._admission = engine, reader, admission
        self._metrics, self._seconds = metrics, seconds

    @asynccontextmanager
    async def generate(
        self, request: pb.GenerateRequest, caller: Caller
    ) -> AsyncIterator[tuple[int, AsyncIterator[pb.GenerateReply]]]:
        """Gives the prompt's length, and the pieces. A bad request is refused on entering, and leaving cancels."""
        with self._admission.holding(min(max(1, request.n), MAX_ANSWERS)):
            arrived, answers = time.monotonic(), await asyncio.to_thread(self._reader.answers_for, request)
            for answer in answers:
                answer.timeline.arrived = arrived
                answer.sequence.cache_scope = caller.cache_scope(request.cache_salt)
            async with aclosing(self._pieces(answers)) as pieces:
                yield answers[0].prompt_tokens, pieces

    async def score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreReply:
        with self._admission.holding():
            tokens = self._reader.checked(request.token_ids, "text")
            sequence = Sequence(tokens, cache_scope=caller.cache_scope(request.cache_salt))
            if sequence.inputs:
                await self._engine.complete(sequence, self._seconds)
                self._metrics.prompt_tokens.inc(len(sequence.tokens))
        if any(map(math.isnan, sequence.logprobs)):
            raise NumoeError(NOT_NUMBERS)
        return pb.ScoreReply(logprobs=sequence.logprobs)

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeReply:
        with self._admission.holding():
            return pb.TokenizeReply(token_ids=await asyncio.to_thread(self.tokenizer.encode, request.text))

    async def tokenize_prompt(self, request: pb.GenerateRequest) -> pb.TokenizeReply:
        with self._admission.holding():
            return pb.TokenizeReply(token_ids=await asyncio.to_thread(self._reader.prompt_of, request))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeReply:
        if len(request.token_ids) > MAX_DETOKENIZE_TOKENS:
            raise InputError(f"Detokenize takes up to {MAX_DETOKENIZE_TOKENS} tokens.")
        with self._admission.holding():
            tokens = self._reader.known(request.token_ids)
            return pb.DetokenizeReply(text=await asyncio.to_thread(self.tokenizer.decode, tokens))

    async def _pieces(self, answers: list[Answer]) -> AsyncGenerator[pb.GenerateReply, None]:
        """The request is counted before its last piece goes, so that its client finds it in the metrics."""
        first, previous, last = answers[0], dict.fromkeys(answers, 0.0), None
        for answer in answers:
            self._reader.fit(answer.sequence)
        try:
            async with aclosing(self._engine.follow({a.sequence: a.timeline for a in answers}, self._seconds)) as moves:
                async for _ in moves:
                    for answer in answers:
                        if not (piece := answer.next_piece()):
                            continue
                        self._metrics.observe_tokens(answer, len(piece.token_ids), previous[answer])
                        previous[answer] = answer.timeline.last_token
                        if all(each.finish_reason for each in answers):
                            last = piece
                            break
                        if piece.finish_reason:
                            self._engine.recall()
                        yield piece
        finally:
            for answer in answers:
                self._metrics.observe_end(answer.sequence.finish_reason, answer.timeline)
        assert last
        last.usage.prompt_tokens, last.usage.cached_tokens = first.prompt_tokens, first.sequence.reused or 0
        last.usage.completion_tokens = sum(answer.sent for answer in answers)
        last.usage.reasoning_tokens = sum(answer.reasoning_tokens for answer in answers)
        yield last
