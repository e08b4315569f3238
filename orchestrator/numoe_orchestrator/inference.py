"""What the `Inference` calls do, whichever front they came through."""

import asyncio
import math
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator import sampling
from numoe_orchestrator.engine import Engine, Timeline
from numoe_orchestrator.metrics import RequestMetrics
from numoe_orchestrator.scheduler import Sequence
from numoe_orchestrator.text.chat import Chat
from numoe_orchestrator.text.stream import TextStream
from numoe_orchestrator.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_MESSAGES = 16384
MAX_DETOKENIZE_TOKENS = 1 << 20


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int  # the most tokens of one sequence
    context_hint: str  # what would allow more


class Inference:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, limits: Limits, defaults: pb.Sampling, metrics: RequestMetrics
    ) -> None:
        self.tokenizer, self.limits = tokenizer, limits
        self._engine, self._defaults, self._metrics = engine, defaults, metrics
        self._chat = Chat(tokenizer)

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateReply, None]:
        timeline = Timeline()
        sequence = await self._sequence_for(request)
        prompt = sent = len(sequence.tokens)
        stream, previous = TextStream(list(request.stop)), 0.0
        try:
            async with aclosing(self._engine.follow(sequence, timeline)) as advances:
                async for _ in advances:
                    if len(sequence.tokens) == sent:
                        continue
                    reply = self._piece(sequence, sent, stream)
                    self._metrics.observe_tokens(prompt, len(reply.token_ids), previous, timeline)
                    sent, previous = sent + len(reply.token_ids), timeline.last_token
                    if reply.finish_reason:
                        sequence.finish_reason = reply.finish_reason
                        break
                    yield reply
        finally:
            self._metrics.observe_end(sequence.finish_reason, timeline)
        reply.usage.prompt_tokens, reply.usage.completion_tokens = prompt, sent - prompt
        reply.timings.CopyFrom(_timings(timeline, reply.usage))
        yield reply

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        sequence = Sequence(self._checked(request.token_ids, "text"))
        if sequence.inputs:
            await self._engine.complete(sequence)
            self._metrics.prompt_tokens.inc(len(sequence.tokens))
        if any(map(math.isnan, sequence.logprobs)):
            raise NumoeError("The model's logits are not numbers. Its weights may be damaged.")
        return pb.ScoreReply(logprobs=sequence.logprobs)

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeReply:
        return pb.TokenizeReply(token_ids=await asyncio.to_thread(self.tokenizer.encode, request.text))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeReply:
        if len(request.token_ids) > MAX_DETOKENIZE_TOKENS:
            raise InputError(f"Detokenize takes up to {MAX_DETOKENIZE_TOKENS} tokens.")
        data = await asyncio.to_thread(self.tokenizer.bytes_of, self._known(request.token_ids), show_control=True)
        return pb.DetokenizeReply(text=data.decode(errors="replace"))

    async def _sequence_for(self, request: pb.GenerateRequest) -> Sequence:
        if sum(map(bool, (request.prompt, request.messages, request.token_ids))) != 1:
            raise InputError("Give exactly one of prompt, messages and token_ids, and do not leave it empty.")
        if request.HasField("max_tokens") and request.max_tokens < 1:
            raise InputError(f"max_tokens is {request.max_tokens}, but must be at least 1.")
        if len(request.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
            raise InputError(f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_CHARACTERS} characters each.")
        settings = sampling.resolve(self._defaults, request.sampling)
        tokens = self._checked(request.token_ids or await asyncio.to_thread(self._encode, request), "prompt")
        # The last token is sampled but never read, so it needs no room.
        longest = self.limits.context + 1
        max_length = min(longest, len(tokens) + request.max_tokens) if request.max_tokens else longest
        stop_tokens = frozenset() if request.ignore_eos else self.tokenizer.vocabulary.stop_tokens
        return Sequence(tokens, settings, max_length, stop_tokens)

    def _encode(self, request: pb.GenerateRequest) -> list[int]:
        if request.prompt:
            return self.tokenizer.with_bos(self.tokenizer.encode(request.prompt))
        if len(request.messages) > MAX_MESSAGES or not all(message.role for message in request.messages):
            raise InputError(f"Give up to {MAX_MESSAGES} messages, each with a role.")
        return self._chat.encode([{"role": message.role, "content": message.content} for message in request.messages])

    def _checked(self, tokens: Collection[int], what: str) -> list[int]:
        if not tokens:
            raise InputError(f"The {what} has no tokens.")
        if len(tokens) > (context := self.limits.context):
            problem = f"The {what} has {len(tokens)} tokens, but the context holds {context}."
            raise InputError(f"{problem} {self.limits.context_hint}")
        return self._known(tokens)

    def _known(self, tokens: Iterable[int]) -> list[int]:
        ids = list(tokens)
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.limits.vocabulary:
                raise InputError(
                    f"Token {token} is not in the vocabulary, which runs from 0 to {self.limits.vocabulary - 1}."
                )
        return ids

    def _piece(self, sequence: Sequence, sent: int, stream: TextStream) -> pb.GenerateReply:
        reply, texts = pb.GenerateReply(), []
        for token in sequence.tokens[sent:]:
            reply.token_ids.append(token)
            if token not in sequence.stop_tokens:
                texts.append(stream.feed(self.tokenizer.bytes_of([token], show_control=False)))
            if stream.has_stopped:
                break
        if sequence.finish_reason in ("stop", "length"):
            texts.append(stream.feed(b"", is_last=True))
            reply.finish_reason = sequence.finish_reason
        if stream.has_stopped:
            reply.finish_reason = "stop"
        reply.text = "".join(texts)
        return reply


def _timings(timeline: Timeline, usage: pb.Usage) -> pb.Timings:
    prompt, generation = timeline.first_token - timeline.scheduled, timeline.last_token - timeline.first_token
    return pb.Timings(
        queue_seconds=timeline.scheduled - timeline.arrived,
        prompt_seconds=prompt,
        generation_seconds=generation,
        prompt_tokens_per_second=usage.prompt_tokens / prompt,
        generation_tokens_per_second=(usage.completion_tokens - 1) / generation if generation else 0,
    )
