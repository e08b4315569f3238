"""Turns a sequence's new tokens into the pieces of a reply, and joins pieces into a whole reply."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.engine.policies.logprobs import TokenLogprobs
from numoe_orchestrator.engine.policies.renoising import Renoising
from numoe_orchestrator.engine.policies.unmasking import Unmasking
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests.options import wants_no_tokens
from numoe_orchestrator.requests.reply_text import ReplyText
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.splitter import Splitter

# A client that has fallen behind catches up in pieces, between which other clients have their turn.
_MOST_TOKENS_IN_PIECE = 128
_OPEN_PLACE = "\N{LIGHT SHADE}"  # This shows a place of a canvas that has no token yet.

ReplyPolicy = Generating | Unmasking | Renoising


class OutputProcessor:
    """Holds one of a request's sequences."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        policy: ReplyPolicy,
        tokenizer: Tokenizer,
        request: pb.GenerateRequest,
        splitter: Splitter | None,
    ) -> None:
        self.sequence = Sequence(list(prompt), policy)
        self.policy = policy
        self.timeline = Timeline()
        self.prompt_tokens = len(prompt)
        self.sent_tokens = 0
        self.reasoning_tokens = 0
        self.last_sent_time = 0.0  # The last token that was sent was generated at this time.
        self.finish_reason = ""  # This is set when the last piece is made, which is after the sequence has finished.

        self.index = index
        self.request = request
        self._tokenizer = tokenizer
        self._sent_progress = -1
        self._shown_steps = 0
        self._text = ReplyText(tokenizer, request, splitter)
        self._wants_no_tokens = wants_no_tokens(request)

    @property
    def cached_tokens(self) -> int:
        return self.sequence.cache.reused or 0

    def next_piece(self) -> pb.GenerateReply | None:
        """Returns what is new, if anything is. A stop string ends the sequence, and drops the tokens after it."""
        new_tokens = self.sequence.tokens[self.prompt_tokens + self.sent_tokens :]
        if self.finish_reason or not new_tokens:
            return None
        if self._wants_no_tokens:
            new_tokens = []
        piece = pb.GenerateReply(index=self.index)
        for token in new_tokens[:_MOST_TOKENS_IN_PIECE]:
            self._add_token(token, piece)
            if self._text.is_over:
                self.sequence.finish_reason = "stop"
                break
        self.last_sent_time = self.timeline.last_token
        has_more = len(new_tokens) > _MOST_TOKENS_IN_PIECE and not self._text.is_over
        if self.sequence.finish_reason in ("stop", "length") and not has_more:
            self._finish(piece, "length" if self._wants_no_tokens else self.sequence.finish_reason)
        return piece

    def new_progress(self) -> pb.GenerateReply | None:
        """Returns how far the prompt has been read, if the request asks for that and it has changed."""
        if not self.request.return_progress or self.sent_tokens:
            return None
        processed = min(self.sequence.cache.computed, self.prompt_tokens)
        if processed <= self._sent_progress:
            return None
        self._sent_progress = processed
        seconds = time.monotonic() - self.timeline.scheduled if self.timeline.scheduled else 0
        progress = pb.PromptProgress(
            total=self.prompt_tokens, cached=self.cached_tokens, processed=processed, seconds=seconds
        )
        return pb.GenerateReply(index=self.index, progress=progress)

    def new_canvas(self) -> pb.GenerateReply | None:
        """Returns the text that is taking shape, if the request asks for that and a step has changed it."""
        policy = self.policy
        if not self.request.return_canvas or isinstance(policy, Generating) or self.sequence.finish_reason:
            return None
        if policy.steps_taken == self._shown_steps:
            return None
        self._shown_steps = policy.steps_taken
        text = ""
        for is_open, run in itertools.groupby(policy.shown, key=lambda token: token is None):
            places = list(run)
            if is_open:
                text += _OPEN_PLACE * len(places)
            else:
                text += self._tokenizer.decode([token for token in places if token is not None])
        return pb.GenerateReply(index=self.index, canvas=text) if text else None

    def echo(self, scores: list[TokenLogprobs] | None) -> pb.GenerateReply:
        """Returns the piece that repeats the prompt. There is a score for each of its tokens but the first."""
        prompt = self.sequence.tokens[: self.prompt_tokens]
        piece = pb.GenerateReply(index=self.index, prompt=self.request.prompt or self._tokenizer.decode(prompt))
        if scores is not None:
            piece.prompt_logprobs.extend(map(self._logprob_entry, prompt, [TokenLogprobs(0, []), *scores]))
        return piece

    def _add_token(self, token: int, piece: pb.GenerateReply) -> None:
        piece.token_ids.append(token)
        if isinstance(self.policy, Generating) and self.policy.logprobs:
            piece.logprobs.append(self._logprob_entry(token, self.policy.logprobs[self.sent_tokens]))
        if token not in self.policy.stop_tokens:
            self._text.add_token(token, piece)
        self.sent_tokens += 1
        if self._text.is_thinking:
            self.reasoning_tokens += 1

    def _logprob_entry(self, token: int, logprobs: TokenLogprobs) -> pb.TokenLogprob:
        top = [self._logprob_entry(other, TokenLogprobs(logprob, [])) for other, logprob in logprobs.top]
        text = self._tokenizer.bytes_of([token], show_control=True)
        return pb.TokenLogprob(token=token, text=text, logprob=logprobs.logprob, top=top)

    def _finish(self, piece: pb.GenerateReply, reason: str) -> None:
        self._text.finish(piece)
        if self._text.stop_string:
            reason = "stop"
        if reason == "stop" and self._text.calls.begun_count:
            reason = "tool_calls"
        self.finish_reason = reason
        piece.finish_reason = reason
        piece.stop_string = self._text.stop_string
        piece.timings.CopyFrom(self._timings())

    def _timings(self) -> pb.Timings:
        timeline = self.timeline
        prompt_seconds = timeline.first_token - timeline.scheduled
        generation_seconds = timeline.last_token - timeline.first_token
        return pb.Timings(
            queue_seconds=timeline.scheduled - timeline.arrived,
            prompt_seconds=prompt_seconds,
            generation_seconds=generation_seconds,
            prompt_tokens_per_second=per_second(self.prompt_tokens - self.cached_tokens, prompt_seconds),
            generation_tokens_per_second=per_second(max(0, self.sent_tokens - 1), generation_seconds),
            tokens=pb.Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=self.sent_tokens,
                cached_tokens=self.cached_tokens,
                reasoning_tokens=self.reasoning_tokens,
            ),
        )


def per_second(count: int, seconds: float) -> float:
    """Work may seem to take no time. On Windows, the monotonic clock of Python 3.12 ticks only every 16 ms."""
    return count / seconds if seconds else 0


def joined(pieces: Iterable[pb.GenerateReply]) -> pb.GenerateReply:
    """Returns the first sequence's whole reply. It holds the request's usage, and the other replies in `others`."""
    by_index = defaultdict(list)
    for piece in pieces:
        by_index[piece.index].append(piece)
    first, *others = [_joined_sequence(by_index[index]) for index in sorted(by_index)]
    for other in others:
        first.usage.MergeFrom(other.usage)
        other.ClearField("usage")
    first.others.extend(others)
    return first


def _joined_sequence(pieces: list[pb.GenerateReply]) -> pb.GenerateReply:
    whole = pb.GenerateReply()
    for piece in pieces:
        whole.MergeFrom(piece)
    # Merging appends lists, but replaces strings.
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    return whole
