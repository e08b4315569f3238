"""Sorts an assistant's turn, as it comes, into its reasoning, its text and its tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from numoe_orchestrator.text.tokenizer.stream import find_first, undecided_from
from numoe_orchestrator.text.tool_calls.calls import (
    JSON_CALL,
    MAX_HEAD_CHARACTERS,
    NO_CALL,
    Call,
    OpenCall,
    Tools,
    read_json_calls,
)
from numoe_orchestrator.text.tool_calls.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    THINKING,
    THOUGHT,
    Format,
)

Part = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], Call]


class Splitter(ABC):
    """A state machine: `_read` is the state, and takes what it can decide from `_held`."""

    markup: str  # It must be shown the control tokens that this spells.
    _read: Callable[[bool], Iterator[Part]]
    _held = ""

    @property
    def is_thinking(self) -> bool:
        return self._read == self._thought

    def feed(self, text: str, is_last: bool = False) -> Iterator[Part]:
        self._held += text
        while self._held or is_last:
            state = self._read, self._held
            yield from self._read(is_last)
            if (self._read, self._held) == state:
                return

    @abstractmethod
    def open_call(self) -> OpenCall | None:
        """The call that is being written, once it has named its tool."""

    @abstractmethod
    def _thought(self, is_last: bool) -> Iterator[Part]: ...

    def _cut(self, markers: Sequence[str], is_last: bool) -> tuple[str, str]:
        """Takes the text up to the first marker, and the marker. If there is none, what cannot become one."""
        at, marker = find_first(self._held, markers)
        at = at if marker or is_last else undecided_from(self._held, markers)
        text, self._held = self._held[:at], self._held[at + len(marker) :]
        return text, marker


def splitter_for(
    form: Format,
    tools: Tools,
    prompt_end: str = "",
    is_json: bool = False,
    continues: bool = False,
    controls: re.Pattern[str] | None = None,
) -> Splitter:
    """Without `tools`, nothing is a call. With `is_json`, the text is JSON, and so no call that lacks its marker.

    `controls` finds control tokens, which are never text.
    """
    if form.has_channels:
        return _Channels(form, tools, continues)
    return _Markers(form, tools, prompt_end.rstrip().endswith(THINKING), is_json, controls)


class _Markers(Splitter):
    """Reasoning comes first, between tags. Calls follow markers in the text."""

    def __init__(
        self, form: Format, tools: Tools, is_thinking: bool, is_json: bool, controls: re.Pattern[str] | None
    ) -> None:
        self._controls = controls
        self._form, self._tools, self._takes_bare_calls = form, tools, bool(tools) and not is_json
        self._markers = [*form.markers, *([form.cue] if form.cue and not is_json else [])] if tools else []
        self.markup = THINKING + THOUGHT + (form.write([Call("", {"": ""})]) + "".join(form.markers) if tools else "")
        self._read = self._start
        self._starts_thinking = self._strips = is_thinking
        self._has_called = False
        self._marker = ""  # This began the call that is being read. If that is no call, this is text too.

    @property
    def is_thinking(self) -> bool:
        return self._read == self._thought or (self._read == self._start and self._starts_thinking)

    def open_call(self) -> OpenCall | None:
        if self._read != self._call:
            return None
        start = self._held.lstrip()
        return (JSON_CALL if start.startswith(("{", "[")) else self._form.syntax).opening(start)

    def _strip(self) -> None:
        """The space after a tag or a call is layout."""
        self._held = self._held.lstrip() if self._strips else self._held

    def _start(self, is_last: bool) -> Iterator[Part]:
        """A model may write a tag again that the prompt has written already."""
        start = self._held.lstrip()
        if start.startswith(THINKING):
            self._held, self._read, self._strips = start.removeprefix(THINKING), self._thought, True
        elif start.startswith(THOUGHT):
            self._held, self._read, self._strips = start.removeprefix(THOUGHT), self._answer, True
        elif is_last or not (THINKING.startswith(start) or THOUGHT.startswith(start)):
            self._read = self._thought if self._starts_thinking else self._answer
        yield from ()

    def _thought(self, is_last: bool) -> Iterator[Part]:
        self._strip()
        thought, marker = self._cut([f"\n{THOUGHT}", THOUGHT], is_last)
        if thought:
            self._strips = False
            yield "reasoning", thought
        if marker:
            self._read, self._strips = self._answer, True

    def _answer(self, is_last: bool) -> Iterator[Part]:
        self._strip()
        if self._held:
            is_bare = self._takes_bare_calls and self._held.lstrip().startswith(("{", "["))
            self._read = self._call if is_bare else self._text
        yield from ()

    def _text(self, is_last: bool) -> Iterator[Part]:
        self._strip()
        text, marker = self._cut([*self._markers, *(self._form.closers if self._has_called else ())], is_last)
        if text:
            self._strips = False
            yield "text", text
        if marker and marker == self._form.cue:
            self._read, self._held = self._call, marker + self._held
        elif marker in self._markers:
            self._read, self._marker = self._call, marker

    def _call(self, is_last: bool) -> Iterator[Part]:
        """What turns out not to be a call is text."""
        start, form = self._held.lstrip(), self._form
        if inner := next((marker for marker in form.markers if start.startswith(marker)), None):
            self._marker += self._held.removesuffix(start) + inner
            self._held = start.removeprefix(inner)
            return
        if not is_last and any(marker.startswith(start) for marker in form.markers):
            return
        is_json = start.startswith(("{", "["))
        reading = read_json_calls(start) if is_json else form.syntax.read(start, self._tools, is_last)
        if reading is None and not is_last:
            return
        calls, length = reading or NO_CALL
        marker, self._marker = self._marker, ""
        is_cued = bool(form.cue) and start.startswith(form.cue)
        if calls and (marker or (is_cued and self._has_called) or all(call.name in self._tools for call in calls)):
            self._read, self._held, self._strips = self._after_call, start[length:], True
            self._has_called = self._has_called or bool(marker) or is_cued
            yield from (("call", call) for call in calls)
            return
        shown = self._controls.sub("", marker) if self._controls else marker
        self._read, self._strips = self._text, bool(marker) and not shown
        if is_cued:  # It must not be found again.
            shown += self._held.removesuffix(start) + form.cue
            self._held, self._strips = start.removeprefix(form.cue), False
        if shown:
            yield "text", shown

    def _after_call(self, is_last: bool) -> Iterator[Part]:
        """Another call may follow with no marker of its own."""
        rest = self._held.lstrip().removeprefix(",").removeprefix(";").lstrip()
        if rest.startswith(("{", "[")) and not any(rest.startswith(m) or m.startswith(rest) for m in self._markers):
            self._read, self._held = self._call, rest
        elif is_last or (rest and not any(m.startswith(rest) and m != rest for m in self._markers)):
            self._read = self._text
        yield from ()


class _Channels(Splitter):
    """Each message has a head, which names its channel and perhaps a recipient. The prompt has begun the first."""

    markup = START + CHANNEL + CONSTRAIN + MESSAGE + END

    def __init__(self, form: Format, tools: Tools, continues: bool) -> None:
        self._form, self._tools, self._recipient = form, tools, ""
        self._read = self._text if continues else self._head

    def open_call(self) -> OpenCall | None:
        name = self._recipient.removeprefix("functions.")
        return OpenCall(name, self._held, self._form.syntax) if self._read == self._call else None

    def _head(self, is_last: bool) -> Iterator[Part]:
        head, found, body = self._held.partition(MESSAGE)
        if not found:
            if is_last and re.match(r"\s*(<\||to=)", head):
                self._held = ""  # cut off, with nothing said
            elif is_last or len(head) > MAX_HEAD_CHARACTERS:
                self._read, self._held = self._text, head.replace(START, "").replace(CHANNEL, "")
            return
        recipient = re.search(r"\bto=([^\s<]+)", head)
        self._held, self._recipient = body, recipient[1] if recipient else ""
        is_analysis = bool(re.search(rf"{re.escape(CHANNEL)}\s*analysis", head))
        is_call = self._recipient in self._tools or (self._tools and self._recipient.startswith("functions."))
        self._read = self._call if is_call else self._thought if is_analysis else self._text
        yield from ()

    def _thought(self, is_last: bool) -> Iterator[Part]:
        return self._body("reasoning", is_last)

    def _text(self, is_last: bool) -> Iterator[Part]:
        return self._body("text", is_last)

    def _body(self, kind: Literal["reasoning", "text"], is_last: bool) -> Iterator[Part]:
        text, marker = self._cut([END, START, CHANNEL], is_last)
        if text:
            yield kind, text
        if marker:
            self._read, self._held = self._head, (marker if marker != END else "") + self._held

    def _call(self, is_last: bool) -> Iterator[Part]:
        start = self._held.lstrip()
        reading = read_json_calls(start, name=self._recipient.removeprefix("functions.")) if start else None
        if reading is not None or is_last:
            self._read, (calls, length) = self._text, reading or NO_CALL
            self._held = start[length:] if calls else self._held
            yield from (("call", call) for call in calls)
