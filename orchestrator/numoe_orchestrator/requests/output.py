"""Turns a sequence's new tokens into the pieces of a reply, and joins pieces into a whole reply."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.text.tokenizer.stream import TextStream
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.splitter import Splitter


class OutputProcessor:
    """Holds one of a request's sequences, and turns its tokens into text, reasoning and tool calls."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        policy: Generating,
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

        self._index = index
        self._tokenizer = tokenizer
        self._splitter = splitter
        self._stream = TextStream(list(request.stop))
        self._call_count = 0
        self._allows_one_call = request.single_tool_call

        # A stop string may spell control tokens. Those are shown to the search for stop strings, and then removed.
        markup = tokenizer.controls_in(splitter.markup if splitter else "")
        self._controls_for_stops: set[int] = set()
        for stop in request.stop:
            self._controls_for_stops.update(tokenizer.controls_in(stop) - markup)
        self._shown_controls = markup | self._controls_for_stops
        self._spellings_to_remove: list[str] = []

        # SentencePiece starts a message with a space. A text that is being continued keeps its space.
        self._drops_space = tokenizer.adds_space and bool(request.messages) and not request.continue_last_message

    @property
    def cached_tokens(self) -> int:
        return self.sequence.cache.reused or 0

    def next_piece(self) -> pb.GenerateReply | None:
        """Returns what is new, if anything is. A stop string ends the sequence, and drops the tokens after it."""
        new_tokens = self.sequence.tokens[self.prompt_tokens + self.sent_tokens :]
        if self.finish_reason or not new_tokens:
            return None
        piece = pb.GenerateReply(index=self._index)
        for token in new_tokens:
            self._add_token(token, piece)
            if self._stream.stopped_at or self._has_all_calls:
                self.sequence.finish_reason = "stop"
                break
        self.last_sent_time = self.timeline.last_token
        if self.sequence.finish_reason in ("stop", "length"):
            self._finish(piece, self.sequence.finish_reason)
        return piece

    @property
    def _has_all_calls(self) -> bool:
        return self._allows_one_call and self._call_count > 0

    def _add_token(self, token: int, piece: pb.GenerateReply) -> None:
        piece.token_ids.append(token)
        if self.policy.logprobs:
            logprob, top = self.policy.logprobs[self.sent_tokens]
            entry = self._logprob_entry(token, logprob)
            entry.top.extend(self._logprob_entry(*alternative) for alternative in top)
            piece.logprobs.append(entry)
        if token not in self.policy.stop_tokens:
            if token in self._controls_for_stops:
                self._spellings_to_remove.append(self._tokenizer.spelling(token))
            self._add_bytes(self._tokenizer.bytes_of([token], show_control=token in self._shown_controls), piece)
        self.sent_tokens += 1
        if self._splitter and self._splitter.is_thinking:
            self.reasoning_tokens += 1

    def _logprob_entry(self, token: int, logprob: float) -> pb.TokenLogprob:
        text = self._tokenizer.bytes_of([token], show_control=True)
        return pb.TokenLogprob(token=token, text=text, logprob=logprob)

    def _add_bytes(self, data: bytes, piece: pb.GenerateReply, is_last: bool = False) -> None:
        if data and self._drops_space:
            data = data.removeprefix(b" ")
            self._drops_space = False
        text = self._stream.feed(data, is_last)
        while self._spellings_to_remove and self._spellings_to_remove[0] in text:
            text = text.replace(self._spellings_to_remove.pop(0), "", 1)
        if self._splitter is None:
            piece.text += text
            return
        for part in self._splitter.feed(text, is_last):
            if part[0] == "call":
                self._add_call(part[1].name, part[1].arguments, piece)
            elif part[0] == "reasoning":
                piece.reasoning += part[1]
            else:
                piece.text += part[1]

    def _add_call(self, name: str, arguments: object, piece: pb.GenerateReply) -> None:
        if self._has_all_calls:
            return
        self._call_count += 1
        call_id = f"call_{secrets.token_hex(12)}"
        piece.tool_calls.add(id=call_id, name=name, arguments=json.dumps(arguments, ensure_ascii=False))

    def _finish(self, piece: pb.GenerateReply, reason: str) -> None:
        self._add_bytes(b"", piece, is_last=True)
        if self._stream.stopped_at:
            reason = "stop"
        if reason == "stop" and self._call_count:
            reason = "tool_calls"
        self.finish_reason = reason
        piece.finish_reason = reason
        piece.stop_string = self._stream.stopped_at
        piece.timings.CopyFrom(self._timings())

    def _timings(self) -> pb.Timings:
        timeline = self.timeline
        prompt_seconds = timeline.first_token - timeline.scheduled
        generation_seconds = timeline.last_token - timeline.first_token
        return pb.Timings(
            queue_seconds=timeline.scheduled - timeline.arrived,
            prompt_seconds=prompt_seconds,
            generation_seconds=generation_seconds,
            prompt_tokens_per_second=(self.prompt_tokens - self.cached_tokens) / prompt_seconds,
            generation_tokens_per_second=(self.sent_tokens - 1) / generation_seconds if generation_seconds else 0,
        )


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
