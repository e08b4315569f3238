"""Sorts an assistant's turn, as it comes, into its reasoning, its text and its tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

from numoe_orchestrator.text.tokenizer.stream import find_first, undecided_from
from numoe_orchestrator.text.tool_calls.calls import (
    JSON_CALL,
    MAX_HEAD_CHARACTERS,
    NO_CALL,
    Call,
    OpenCall,
    Syntax,
    Tools,
    read_json_calls,
)
from numoe_orchestrator.text.tool_calls.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    THINK_END,
    THINK_START,
    Format,
)
from numoe_orchestrator.text.tool_calls.values import JSON_OPENERS

ReplyPart = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], Call]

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


def splitter_for(
    call_format: Format,
    tools: Tools,
    prompt_end: str = "",
    is_json: bool = False,
    continues: bool = False,
    controls: re.Pattern[str] | None = None,
) -> Splitter:
    """Without `tools`, nothing is a call. With `is_json`, the reply's text is JSON, so a call needs its marker.

    `continues` says that the prompt has begun the reply's text. `controls` finds control tokens, which are never text.
    """
    if call_format.has_channels:
        return _ChannelSplitter(call_format, tools, continues)
    starts_in_reasoning = prompt_end.rstrip().endswith(THINK_START)
    return _MarkerSplitter(call_format, tools, starts_in_reasoning, is_json, controls)


class _MarkerSplitter(Splitter):
    """Reasoning comes first, between tags. Calls follow markers in the text."""

    def __init__(
        self,
        call_format: Format,
        tools: Tools,
        starts_in_reasoning: bool,
        is_json: bool,
        controls: re.Pattern[str] | None,
    ) -> None:
        markup = THINK_START + THINK_END
        self._call_starts: list[str] = []
        if tools:
            call_with_every_tag = Call("", {"": ""})
            markup += call_format.write([call_with_every_tag]) + "".join(call_format.markers)
            self._call_starts.extend(call_format.markers)
            if call_format.cue and not is_json:
                self._call_starts.append(call_format.cue)
        super().__init__(markup, self._in_turn_start)

        self._format = call_format
        self._tools = tools
        self._controls = controls
        self._takes_unmarked_json = bool(tools) and not is_json
        self._starts_in_reasoning = starts_in_reasoning
        self._skips_space = starts_in_reasoning  # The space after a tag or a call is only layout.
        self._has_marked_call = False
        self._marker = ""  # This began the call that is being read. If that is no call after all, this is text too.

    @property
    def is_thinking(self) -> bool:
        if self._state == self._in_turn_start:
            return self._starts_in_reasoning
        return self._state == self._in_reasoning

    def open_call(self) -> OpenCall | None:
        if self._state != self._in_call:
            return None
        text = self._held.lstrip()
        return self._syntax_of(text).opening(text)

    def _syntax_of(self, call_text: str) -> Syntax:
        """A model of any format may fall back on plain JSON."""
        return JSON_CALL if call_text.startswith(JSON_OPENERS) else self._format.syntax

    def _skip_space(self) -> None:
        if self._skips_space:
            self._held = self._held.lstrip()

    def _in_turn_start(self, is_last: bool) -> list[ReplyPart]:
        """A model may write a tag again that the prompt has written already."""
        text = self._held.lstrip()
        may_become_tag = THINK_START.startswith(text) or THINK_END.startswith(text)
        if text.startswith(THINK_START):
            self._held = text.removeprefix(THINK_START)
            self._skips_space = True
            self._state = self._in_reasoning
        elif text.startswith(THINK_END):
            self._held = text.removeprefix(THINK_END)
            self._skips_space = True
            self._state = self._in_answer_start
        elif is_last or not may_become_tag:
            self._state = self._in_reasoning if self._starts_in_reasoning else self._in_answer_start
        return []

    def _in_reasoning(self, is_last: bool) -> list[ReplyPart]:
        self._skip_space()
        reasoning, end_tag = self._take_until([f"\n{THINK_END}", THINK_END], is_last)
        if end_tag:
            self._skips_space = True
            self._state = self._in_answer_start
        elif reasoning:
            self._skips_space = False
        return [("reasoning", reasoning)] if reasoning else []

    def _in_answer_start(self, is_last: bool) -> list[ReplyPart]:
        """An answer that starts with JSON may be a call that lacks its marker."""
        self._skip_space()
        if self._held:
            may_be_call = self._takes_unmarked_json and self._held.lstrip().startswith(JSON_OPENERS)
            self._state = self._in_call if may_be_call else self._in_text
        return []

    def _in_text(self, is_last: bool) -> list[ReplyPart]:
        self._skip_space()
        markers = list(self._call_starts)
        if self._has_marked_call:
            markers.extend(self._format.closers)
        text, marker = self._take_until(markers, is_last)
        if text:
            self._skips_space = False

        if marker and marker == self._format.cue:
            self._held = marker + self._held  # Unlike a marker, the cue belongs to the call's own syntax.
            self._state = self._in_call
        elif marker in self._call_starts:
            self._marker = marker
            self._state = self._in_call
        return [("text", text)] if text else []

    def _in_call(self, is_last: bool) -> list[ReplyPart]:
        text = self._held.lstrip()
        leading_space = self._held.removesuffix(text)
        # Some formats open a list of calls with one marker, and each call with another.
        for marker in self._format.markers:
            if text.startswith(marker):
                self._marker += leading_space + marker
                self._held = text.removeprefix(marker)
                return []
        if not is_last and any(marker.startswith(text) for marker in self._format.markers):
            return []

        parsed = self._syntax_of(text).read(text, self._tools, is_last)
        if parsed is None and not is_last:
            return []
        calls, length = parsed or NO_CALL
        marker = self._marker
        self._marker = ""
        is_cued = bool(self._format.cue) and text.startswith(self._format.cue)

        # Without a marker, what looks like a call counts only if it names a tool that is on offer.
        is_announced = bool(marker) or (is_cued and self._has_marked_call)
        if not calls or not (is_announced or all(call.name in self._tools for call in calls)):
            return self._take_call_as_text(marker, is_cued)

        if marker or is_cued:
            self._has_marked_call = True
        self._held = text[length:]
        self._skips_space = True
        self._state = self._in_gap_after_call
        return [("call", call) for call in calls]

    def _take_call_as_text(self, marker: str, is_cued: bool) -> list[ReplyPart]:
        """Gives up on the call that was being read. Its marker and the held text are text after all."""
        shown = self._controls.sub("", marker) if self._controls else marker
        self._skips_space = bool(marker) and not shown
        if is_cued:
            # The cue must leave the held text, or it would be found again.
            leading_space, cue, self._held = self._held.partition(self._format.cue)
            shown += leading_space + cue
            self._skips_space = False
        self._state = self._in_text
        return [("text", shown)] if shown else []

    def _in_gap_after_call(self, is_last: bool) -> list[ReplyPart]:
        """Another call may follow with no marker of its own."""
        text = self._held.lstrip().removeprefix(",").removeprefix(";").lstrip()
        starts_with_marker = any(text.startswith(marker) for marker in self._call_starts)
        may_become_marker = any(marker.startswith(text) and marker != text for marker in self._call_starts)
        if text.startswith(JSON_OPENERS) and not starts_with_marker and not may_become_marker:
            self._held = text
            self._state = self._in_call
        elif is_last or (text and not may_become_marker):
            self._state = self._in_text
        return []


_FUNCTION_PREFIX = "functions."
_START_OF_HEAD = re.compile(r"\s*(<\||to=)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class _ChannelSplitter(Splitter):
    """Each message has a head, which names its channel and perhaps a recipient. The prompt has begun the first head."""

    def __init__(self, call_format: Format, tools: Tools, continues: bool) -> None:
        markup = START + CHANNEL + CONSTRAIN + MESSAGE + END
        super().__init__(markup, self._in_text if continues else self._in_head)
        self._format = call_format
        self._tools = tools
        self._tool_name = ""

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_reasoning

    def open_call(self) -> OpenCall | None:
        if self._state != self._in_call:
            return None
        return OpenCall(self._tool_name, self._held, self._format.syntax)

    def _in_head(self, is_last: bool) -> list[ReplyPart]:
        head, end_of_head, body = self._held.partition(MESSAGE)
        if end_of_head:
            self._held = body
            self._begin_message(head)
        elif is_last and _START_OF_HEAD.match(head):
            self._held = ""  # The turn was cut off before this message said anything.
        elif is_last or len(head) > MAX_HEAD_CHARACTERS:
            # The model has left out the head, so this is text.
            self._held = head.replace(START, "").replace(CHANNEL, "")
            self._state = self._in_text
        return []

    def _begin_message(self, head: str) -> None:
        match = _RECIPIENT.search(head)
        recipient = match[1] if match else ""
        if recipient in self._tools or (self._tools and recipient.startswith(_FUNCTION_PREFIX)):
            self._tool_name = recipient.removeprefix(_FUNCTION_PREFIX)
            self._state = self._in_call
        elif _ANALYSIS_CHANNEL.search(head):
            self._state = self._in_reasoning
        else:
            self._state = self._in_text

    def _in_reasoning(self, is_last: bool) -> list[ReplyPart]:
        reasoning = self._take_body(is_last)
        return [("reasoning", reasoning)] if reasoning else []

    def _in_text(self, is_last: bool) -> list[ReplyPart]:
        text = self._take_body(is_last)
        return [("text", text)] if text else []

    def _take_body(self, is_last: bool) -> str:
        body, marker = self._take_until([END, START, CHANNEL], is_last)
        if marker:
            self._state = self._in_head
        if marker in (START, CHANNEL):  # The model has begun the next head without ending this message.
            self._held = marker + self._held
        return body

    def _in_call(self, is_last: bool) -> list[ReplyPart]:
        """What turns out not to be a call's arguments is text."""
        text = self._held.lstrip()
        parsed = read_json_calls(text, name=self._tool_name) if text else None
        if parsed is None and not is_last:
            return []
        calls, length = parsed or NO_CALL
        if calls:
            self._held = text[length:]
        self._state = self._in_text
        return [("call", call) for call in calls]
