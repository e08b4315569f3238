"""Splits a turn in the harmony format, which is several messages, each in a channel."""

import re

from numoe_orchestrator.text.tool_calls.calls import (
    MAX_HEAD_CHARACTERS,
    NO_CALL,
    Call,
    OpenCall,
    Tools,
    partial_json_call,
    read_json_calls,
)
from numoe_orchestrator.text.tool_calls.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, Format
from numoe_orchestrator.text.tool_calls.splitter import Begun, ReplyPart, Splitter

_FUNCTION_PREFIX = "functions."
_START_OF_HEAD = re.compile(r"\s*(<\||to=)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class ChannelSplitter(Splitter):
    """Each message has a head, which names its channel and perhaps a recipient. The prompt has begun the first head."""

    def __init__(self, call_format: Format, tools: Tools, begun: Begun) -> None:
        markup = START + CHANNEL + CONSTRAIN + MESSAGE + END
        first_states = {None: self._in_head, "reasoning": self._in_reasoning, "text": self._in_text}
        super().__init__(markup, first_states[begun])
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

    def calls_so_far(self) -> list[Call]:
        return partial_json_call(self._tool_name, self._held) if self._state == self._in_call else []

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
