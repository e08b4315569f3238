"""Sorts an assistant's turn, as it comes, into its reasoning, its text and its tool calls."""

import json
from collections.abc import Collection, Iterator
from typing import Literal, NoReturn

from numoe_orchestrator.text.calls import CLOSERS, FORMATS, THINKING, THOUGHT, Call, calls_in
from numoe_orchestrator.text.stream import find_first, undecided_from

Part = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], Call]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_decode = json.JSONDecoder(strict=False, parse_constant=_refuse).raw_decode


class Splitter:
    """Without `tools`, nothing is a call. With `is_json`, the text is JSON, and so no call that lacks its marker."""

    def __init__(self, tools: Collection[str] = (), is_thinking: bool = False, is_json: bool = False) -> None:
        self._tools, self._takes_bare_calls = tools, bool(tools) and not is_json
        self._markers = [each.marker for each in FORMATS] if tools else []
        self._read = self._thought if is_thinking else self._start
        self._held, self._strips, self._is_marked = "", is_thinking, False

    @property
    def is_thinking(self) -> bool:
        return self._read == self._thought

    def feed(self, text: str, is_last: bool = False) -> Iterator[Part]:
        self._held += text
        while True:
            self._held = self._held.lstrip() if self._strips else self._held
            if not self._held:
                return
            state = self._read, self._held
            self._strips &= self._read == self._text
            yield from self._read(is_last)
            if (self._read, self._held) == state:
                return

    def _start(self, is_last: bool) -> Iterator[Part]:
        start = self._held.lstrip()
        if start.startswith(THINKING):
            self._held, self._read, self._strips = start.removeprefix(THINKING), self._thought, True
        elif is_last or not THINKING.startswith(start):
            self._read = self._answer
        yield from ()

    def _thought(self, is_last: bool) -> Iterator[Part]:
        thought, marker = self._cut([f"\n{THOUGHT}", THOUGHT], is_last)
        if thought:
            yield "reasoning", thought
        if marker:
            self._read, self._strips = self._answer, True

    def _answer(self, is_last: bool) -> Iterator[Part]:
        self._read = self._call if self._takes_bare_calls and self._held.lstrip().startswith(("{", "[")) else self._text
        yield from ()

    def _text(self, is_last: bool) -> Iterator[Part]:
        text, marker = self._cut([*self._markers, *(CLOSERS if self._is_marked else ())], is_last)
        if text:
            self._strips = False
            yield "text", text
        if marker and marker not in CLOSERS:
            self._read, self._is_marked, self._strips = self._call, True, True

    def _call(self, is_last: bool) -> Iterator[Part]:
        """What turns out not to be a call is text."""
        start = self._held.lstrip()
        try:
            value, end = _decode(start)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except json.JSONDecodeError:
            self._read = self._text if is_last or not start.startswith(("{", "[")) else self._call
            return
        except (ValueError, RecursionError):
            value, end = None, 0
        self._read, calls = self._text, calls_in(value)
        if calls and (self._is_marked or all(call.name in self._tools for call in calls)):
            self._held, self._strips = start[end:], True
            yield from (("call", call) for call in calls)

    def _cut(self, markers: list[str], is_last: bool) -> tuple[str, str]:
        """Takes the text up to the first marker, and the marker. If there is none, what cannot become one."""
        at, marker = find_first(self._held, markers)
        at = at if marker or is_last else undecided_from(self._held, markers)
        text, self._held = self._held[:at], self._held[at + len(marker) :]
        return text, marker
