"""Turns a reply's tokens into its text, its reasoning and its tool calls."""

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.call_stream import CallStream
from numoe_orchestrator.text.tokenizer.stream import TextStream
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.formats import THINK_TAGS
from numoe_orchestrator.text.tool_calls.splitter import ReplyPart, Splitter


class ReplyText:
    """Bytes are decoded, and then split. Only the text is searched for stop strings."""

    def __init__(self, tokenizer: Tokenizer, request: pb.GenerateRequest, splitter: Splitter | None) -> None:
        self.calls = CallStream(request.single_tool_call)
        self._tokenizer = tokenizer
        self._splitter = splitter
        self._decoder = TextStream(stops=[])
        self._stop_finder = TextStream(list(request.stop))
        self._sends_partial_calls = request.partial_tool_calls

        self._keeps_reasoning_apart = request.reasoning_format != "none"
        self._has_reasoning_in_text = request.reasoning_format in ("none", "deepseek-legacy")
        self._is_inside_tags = False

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
    def stop_string(self) -> str:
        return self._stop_finder.stopped_at

    @property
    def is_over(self) -> bool:
        return bool(self.stop_string) or self.calls.has_all_calls

    @property
    def is_thinking(self) -> bool:
        return self._splitter is not None and self._splitter.is_thinking

    def add_token(self, token: int, piece: pb.GenerateReply) -> None:
        if token in self._controls_for_stops:
            self._spellings_to_remove.append(self._tokenizer.spelling(token))
        data = self._tokenizer.bytes_of([token], show_control=token in self._shown_controls)
        if data and self._drops_space:
            data = data.removeprefix(b" ")
            self._drops_space = False
        self._add_parts(self._split(data, is_last=False), piece)
        if self._splitter and self._sends_partial_calls and not self.is_over:
            calls = self._splitter.calls_so_far()
            if calls:
                self._add_text("", piece, is_last=True)
                self.calls.add_so_far(calls, piece)

    def finish(self, piece: pb.GenerateReply) -> None:
        self._add_parts(self._split(b"", is_last=True), piece)
        if not self.is_thinking:
            self._close_tags(piece)
        piece.text += self._without_spellings(self._stop_finder.feed(b"", is_last=True))

    def _split(self, data: bytes, is_last: bool) -> list[ReplyPart]:
        text = self._decoder.feed(data, is_last)
        return self._splitter.feed(text, is_last) if self._splitter else [("text", text)]

    def _add_parts(self, parts: list[ReplyPart], piece: pb.GenerateReply) -> None:
        for part in parts:
            if self.stop_string:
                return
            if part[0] == "call":
                self._add_text("", piece, is_last=True)
                self.calls.add_whole(part[1], piece)
            elif part[0] == "reasoning":
                self._add_reasoning(part[1], piece)
            elif self.calls.abandon():
                return  # This text is a broken call, which has gone out as a call already.
            else:
                self._add_text(part[1], piece)

    def _add_text(self, text: str, piece: pb.GenerateReply, is_last: bool = False) -> None:
        """`is_last` lets out what might have become a stop string."""
        self._close_tags(piece)
        piece.text += self._without_spellings(self._stop_finder.feed(text.encode(), is_last))

    def _add_reasoning(self, reasoning: str, piece: pb.GenerateReply) -> None:
        reasoning = self._without_spellings(reasoning)
        if self._keeps_reasoning_apart:
            piece.reasoning += reasoning
        if self._has_reasoning_in_text:
            piece.text += reasoning if self._is_inside_tags else THINK_TAGS.start + reasoning
            self._is_inside_tags = True

    def _close_tags(self, piece: pb.GenerateReply) -> None:
        if self._is_inside_tags:
            piece.text += THINK_TAGS.end
            self._is_inside_tags = False

    def _without_spellings(self, text: str) -> str:
        while self._spellings_to_remove and self._spellings_to_remove[0] in text:
            text = text.replace(self._spellings_to_remove.pop(0), "", 1)
        return text
