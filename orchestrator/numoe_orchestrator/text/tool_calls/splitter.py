"""Sorts an assistant's turn, as it comes, into its reasoning, its text and its tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

from numoe_orchestrator.text.tokenizer.stream import find_first, undecided_from
from numoe_orchestrator.text.tool_calls.calls import Call, OpenCall

ReplyPart = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], Call]

# A prompt may have begun its reply. The model then goes on in that part of the reply.
Begun = Literal["reasoning", "text"] | None

# A state takes from the held text what it can decide. Its argument says whether no more text will come.
_State = Callable[[bool], list[ReplyPart]]


class Splitter(ABC):
    """A state machine, whose states are its methods that start with `_in`."""

    def __init__(self, markup: str, first_state: _State) -> None:
        self.markup = markup  # The caller must show the splitter those control tokens that this text spells.
        self._state = first_state
        self._held = ""

    @property
    @abstractmethod
    def is_thinking(self) -> bool: ...

    @abstractmethod
    def open_call(self) -> OpenCall | None:
        """Returns the call that is being written, once that call has named its tool."""

    @abstractmethod
    def calls_so_far(self) -> list[Call]:
        """Returns the calls that are being written, as far as they have come. `feed` has not returned them yet."""

    def feed(self, text: str, is_last: bool = False) -> list[ReplyPart]:
        """Returns the parts that are now certain, and holds back the rest of the text."""
        self._held += text
        parts = []
        while self._held or is_last:
            state_before = self._state
            held_before = self._held
            parts.extend(self._state(is_last))
            if self._state == state_before and self._held == held_before:
                break
        return parts

    def _take_until(self, markers: Sequence[str], is_last: bool) -> tuple[str, str]:
        """Takes the text before the first marker, and that marker. Without one, takes what cannot become a marker."""
        end, marker = find_first(self._held, markers)
        if not marker and not is_last:
            end = undecided_from(self._held, markers)
        text = self._held[:end]
        self._held = self._held[end + len(marker) :]
        return text, marker
