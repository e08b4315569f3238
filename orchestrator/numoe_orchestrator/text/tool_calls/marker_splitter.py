"""Splits a turn whose reasoning stands between tags, and whose calls follow markers."""

import re

from numoe_orchestrator.text.tool_calls.calls import JSON_CALL, NO_CALL, Call, OpenCall, Syntax, Tools
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.splitter import Begun, ReplyPart, Splitter
from numoe_orchestrator.text.tool_calls.values import JSON_OPENERS


class MarkerSplitter(Splitter):
    def __init__(
        self,
        call_format: Format,
        tools: Tools,
        starts_in_reasoning: bool,
        is_json: bool,
        begun: Begun,
        controls: re.Pattern[str] | None,
    ) -> None:
        self._tags = call_format.reasoning_tags
        markup = self._tags.start + self._tags.end
        self._call_starts: list[str] = []
        if tools:
            call_with_every_tag = Call("", {"": ""})
            markup += call_format.write([call_with_every_tag]) + "".join(call_format.markers)
            self._call_starts.extend(call_format.markers)
            if call_format.cue and not is_json:
                self._call_starts.append(call_format.cue)
        super().__init__(markup, self._in_reasoning if begun == "reasoning" else self._in_turn_start)

        self._format = call_format
        self._tools = tools
        self._controls = controls
        self._takes_unmarked_json = bool(tools) and not is_json
        self._starts_in_reasoning = starts_in_reasoning
        self._skips_space = starts_in_reasoning  # The space after a tag or a call is only layout.
        self._has_marked_call = False
        self._trial: MarkerSplitter | None = None  # This has read what may be a call, within the reasoning.
        self._marker = ""  # This began the call that is being read. If that is no call after all, this is text too.

    @property
    def is_thinking(self) -> bool:
        if self._state == self._in_turn_start:
            return self._starts_in_reasoning
        return self._state in (self._in_reasoning, self._in_call_within_reasoning)

    def open_call(self) -> OpenCall | None:
        if self._trial:
            return self._trial.open_call()
        if self._state != self._in_call:
            return None
        text = self._held.lstrip()
        return self._syntax_of(text).opening(text)

    def calls_so_far(self) -> list[Call]:
        if self._state != self._in_call:
            return []
        text = self._held.lstrip()
        calls = self._syntax_of(text).read_partly(text, self._tools)
        return calls if all(call.name in self._tools for call in calls) else []

    def _syntax_of(self, call_text: str) -> Syntax:
        """A model of any format may fall back on plain JSON."""
        return JSON_CALL if call_text.startswith(JSON_OPENERS) else self._format.syntax

    def _skip_space(self) -> None:
        if self._skips_space:
            self._held = self._held.lstrip()

    def _in_turn_start(self, is_last: bool) -> list[ReplyPart]:
        """A model may write a tag again that the prompt has written already."""
        text = self._held.lstrip()
        may_become_tag = self._tags.start.startswith(text) or self._tags.end.startswith(text)
        if text.startswith(self._tags.start):
            self._held = text.removeprefix(self._tags.start)
            self._skips_space = True
            self._state = self._in_reasoning
        elif text.startswith(self._tags.end):
            self._held = text.removeprefix(self._tags.end)
            self._skips_space = True
            self._state = self._in_answer_start
        elif is_last or not may_become_tag:
            self._state = self._in_reasoning if self._starts_in_reasoning else self._in_answer_start
        return []

    def _in_reasoning(self, is_last: bool) -> list[ReplyPart]:
        self._skip_space()
        reasoning, marker = self._take_until([f"\n{self._tags.end}", self._tags.end, *self._call_starts], is_last)
        if marker in self._call_starts:
            self._held = marker + self._held
            self._state = self._in_call_within_reasoning
        elif marker:
            self._skips_space = True
            self._state = self._in_answer_start
        elif reasoning:
            self._skips_space = False
        return [("reasoning", reasoning)] if reasoning else []

    def _in_call_within_reasoning(self, is_last: bool) -> list[ReplyPart]:
        """A model may forget to end its reasoning. Calls count if the turn ends with them, and otherwise not."""
        self._trial = MarkerSplitter(
            self._format,
            self._tools,
            starts_in_reasoning=False,
            is_json=not self._takes_unmarked_json,
            begun=None,
            controls=self._controls,
        )
        parts = self._trial.feed(self._held, is_last)
        are_calls = all(kind == "call" for kind, _ in parts) and self._tags.end not in self._held
        if are_calls and not is_last:
            return []
        self._trial = None
        if are_calls and parts:
            self._held = ""
            self._state = self._in_text
            return parts
        marker = next(marker for marker in self._call_starts if self._held.startswith(marker))
        self._held = self._held.removeprefix(marker)
        self._skips_space = False
        self._state = self._in_reasoning
        return [("reasoning", marker)]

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
            markers.extend(filter(None, [self._format.cue]))  # One marker may stand before several calls.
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
