"""Turns a sequence's new tokens into the pieces of a reply, and pieces into a whole one."""

import json
import secrets
from collections.abc import Iterable

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.text.tokenizer.stream import TextStream
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.splitter import Splitter


class Answer:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        request: pb.GenerateRequest,
        splitter: Splitter | None,
    ) -> None:
        self.sequence, self.timeline, self.prompt_tokens, self.sent = sequence, Timeline(), len(sequence.tokens), 0
        self.finish_reason, self.reasoning_tokens = "", 0
        self._index, self._tokenizer, self._splitter = index, tokenizer, splitter
        self._stream, self._calls, self._is_single = TextStream(list(request.stop)), 0, request.single_tool_call
        markup = tokenizer.controls_in(splitter.markup if splitter else "")
        # A stop string may spell control tokens. Those are shown only to the search for it.
        self._only_for_stops = set[int]().union(*map(tokenizer.controls_in, request.stop)) - markup
        self._shown = markup | self._only_for_stops
        self._hidden_spellings: list[str] = []
        # SentencePiece starts a message with a space. A text that goes on keeps its own.
        self._drops_space = tokenizer.adds_space and bool(request.messages) and not request.continue_last_message

    def next_piece(self) -> pb.GenerateReply | None:
        """A stop string ends the sequence, and drops the tokens after it."""
        sequence, reply = self.sequence, pb.GenerateReply(index=self._index)
        if self.finish_reason or len(sequence.tokens) == self.prompt_tokens + self.sent:
            return None
        for token in sequence.tokens[self.prompt_tokens + self.sent :]:
            self._take(token, reply)
            if self._stream.stopped_at or (self._is_single and self._calls):
                sequence.finish_reason = "stop"
                break
        if sequence.finish_reason in ("stop", "length"):
            self._write(b"", reply, is_last=True)
            reason = "stop" if self._stream.stopped_at else sequence.finish_reason
            self.finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
            reply.finish_reason, reply.stop_string = self.finish_reason, self._stream.stopped_at
            reply.timings.CopyFrom(self._timings())
        return reply

    def _take(self, token: int, reply: pb.GenerateReply) -> None:
        reply.token_ids.append(token)
        if self.sequence.explanations:
            logprob, top = self.sequence.explanations[self.sent]
            reply.logprobs.append(self._explained(token, logprob, (self._explained(*each) for each in top)))
        if token not in self.sequence.stop_tokens:
            if token in self._only_for_stops:
                self._hidden_spellings.append(self._tokenizer.spelling(token))
            self._write(self._tokenizer.bytes_of([token], show_control=token in self._shown), reply)
        self.sent += 1
        self.reasoning_tokens += bool(self._splitter and self._splitter.is_thinking)

    def _explained(self, token: int, logprob: float, top: Iterable[pb.TokenLogprob] = ()) -> pb.TokenLogprob:
        text = self._tokenizer.bytes_of([token], show_control=True)
        return pb.TokenLogprob(token=token, text=text, logprob=logprob, top=top)

    def _write(self, data: bytes, reply: pb.GenerateReply, is_last: bool = False) -> None:
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._stream.feed(data, is_last)
        while self._hidden_spellings and self._hidden_spellings[0] in text:
            text = text.replace(self._hidden_spellings.pop(0), "", 1)
        if self._splitter is None:
            reply.text += text
        for part in self._splitter.feed(text, is_last) if self._splitter else ():
            if part[0] != "call":
                setattr(reply, part[0], getattr(reply, part[0]) + part[1])
            elif not (self._is_single and self._calls):
                arguments, self._calls = json.dumps(part[1].arguments, ensure_ascii=False), self._calls + 1
                reply.tool_calls.add(id=f"call_{secrets.token_hex(12)}", name=part[1].name, arguments=arguments)

    def _timings(self) -> pb.Timings:
        t = self.timeline
        prompt, generation = t.first_token - t.scheduled, t.last_token - t.first_token
        return pb.Timings(
            queue_seconds=t.scheduled - t.arrived,
            prompt_seconds=prompt,
            generation_seconds=generation,
            prompt_tokens_per_second=(self.prompt_tokens - (self.sequence.reused or 0)) / prompt,
            generation_tokens_per_second=(self.sent - 1) / generation if generation else 0,
        )


def joined(pieces: Iterable[pb.GenerateReply]) -> pb.GenerateReply:
    by_index: dict[int, list[pb.GenerateReply]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    first, *others = wholes = [pb.GenerateReply() for _ in by_index]
    for whole, (_, own) in zip(wholes, sorted(by_index.items()), strict=True):
        for piece in own:
            whole.MergeFrom(piece)
        whole.text, whole.reasoning = "".join(piece.text for piece in own), "".join(piece.reasoning for piece in own)
    for other in others:
        first.usage.MergeFrom(other.usage)
        other.ClearField("usage")
    first.others.extend(others)
    return first
