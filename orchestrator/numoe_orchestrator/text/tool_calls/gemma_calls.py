"""Gemma 4's calls, which are written as call:NAME{key:value}."""

import re
from dataclasses import dataclass

from numoe_orchestrator.text.tool_calls.calls import (
    MAX_HEAD_CHARACTERS,
    NO_CALL,
    Call,
    OpenCall,
    ParsedCalls,
    Syntax,
    Tools,
    partial_json_call,
    read_json_calls,
)
from numoe_orchestrator.text.tool_calls.gemma_rules import arguments_rule
from numoe_orchestrator.text.tool_calls.gemma_values import spelled, translate
from numoe_orchestrator.text.tool_calls.lark import Lark, Schema

_START = "call:"
_HEAD = re.compile(_START + r"\s*([^\s<>{][^\n<>{]*)(?=\{)")


@dataclass(frozen=True)
class GemmaSyntax:
    @property
    def reads_as(self) -> Syntax:
        return self

    def read(self, text: str, tools: Tools, is_last: bool) -> ParsedCalls | None:
        head = _HEAD.match(text, 0, MAX_HEAD_CHARACTERS)
        if head is None:
            may_become_head = text.startswith(_START) or _START.startswith(text)
            return None if may_become_head and len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        try:
            arguments = translate(text, head.end())
        except ValueError:
            return NO_CALL
        if arguments.end is None:
            return None
        parsed = read_json_calls(arguments.json, name=head[1].strip())
        if parsed is None:
            return NO_CALL
        return ParsedCalls(parsed.calls, arguments.end)

    def opening(self, text: str) -> OpenCall | None:
        head = _HEAD.match(text, 0, MAX_HEAD_CHARACTERS)
        if head is None:
            return None
        return OpenCall(head[1].strip(), text[head.end() :], self)

    def read_partly(self, text: str, tools: Tools) -> list[Call]:
        open_call = self.opening(text)
        if open_call is None:
            return []
        try:
            arguments = translate(open_call.rest, 0)
        except ValueError:
            return []
        return partial_json_call(open_call.name, arguments.json)

    def write(self, call: Call, index: int) -> str:
        return _START + call.name + spelled(call.arguments)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(_START + name)} {arguments_rule(lark, schema)}"

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        return arguments_rule(lark, schema)
