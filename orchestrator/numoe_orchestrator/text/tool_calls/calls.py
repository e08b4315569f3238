"""Tool calls, and the ways to spell one whose arguments are JSON."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numoe_orchestrator.text.tool_calls.lark import Lark, Schema
from numoe_orchestrator.text.tool_calls.values import UnfinishedError, as_json, value_at

MAX_HEAD_CHARACTERS = 512  # of a call, before its arguments
NAME = r"[^\n<>]+?"

Tools = Mapping[str, Schema]  # the schemas of their arguments, by name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Reading(NamedTuple):
    """What a text starts with. Where a reader gives None instead, only more text can tell."""

    calls: list[Call]
    length: int


NO_CALL = Reading([], 0)


SPACE_RULE = r"(/[ \t\n]{1,16}/)?"  # Given the choice, a small model can write spaces for ever.


class OpenCall(NamedTuple):
    """A call that has got as far as its tool's name. `rest` is what has been written since."""

    name: str
    rest: str
    syntax: "Syntax"


class Syntax(Protocol):
    """Of one call, without the markers around it."""

    @property
    def reads_as(self) -> "Syntax":
        """The syntax that its open calls name."""

    def read(self, text: str, tools: Tools, is_last: bool) -> Reading | None: ...

    def opening(self, text: str) -> OpenCall | None: ...

    def write(self, call: Call, index: int) -> str:
        """`index` counts the conversation's calls."""

    def rule(self, lark: Lark, name: str, schema: Schema) -> str: ...

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        """For the `rest` of an open call."""


def _arguments_in(value: Any) -> dict[str, Any] | None:
    """Models that have seen OpenAI's API sometimes write them as JSON within a string."""
    if isinstance(value, str):
        source = value.strip() or "{}"
        with suppress(ValueError):
            inner, end = value_at(source)
            return inner if isinstance(inner, dict) and end == len(source) else None
    return {} if value is None else value if isinstance(value, dict) else None


def calls_in(value: Any) -> list[Call]:
    """Empty unless it is a call, or a list of nothing else."""
    calls = []
    for each in value if isinstance(value, list) else [value]:
        match each.get("function", each) if isinstance(each, dict) else None:
            case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                if (arguments := _arguments_in(given)) is None:
                    return []
                calls.append(Call(name, arguments))
            case {"name": str(name), **rest} if not rest:
                calls.append(Call(name, {}))
            case _:
                return []
    return calls


def read_json_calls(text: str, start: int = 0, name: str | None = None) -> Reading | None:
    """With a name, the JSON is only the arguments."""
    try:
        value, end = value_at(text, start)
    except UnfinishedError:
        return None
    except ValueError:
        return NO_CALL
    return Reading(calls_in(value if name is None else {"name": name, "arguments": value}), end)


_NAME_FIRST = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class JsonObject:
    """{"name": ..., "arguments": ...}"""

    key: str = "arguments"

    @property
    def reads_as(self) -> Syntax:
        return JSON_CALL

    def read(self, text: str, tools: Tools, is_last: bool) -> Reading | None:
        return read_json_calls(text)

    def opening(self, text: str) -> OpenCall | None:
        """In a list of calls, it is of the first that is not finished."""
        at = 1 if text.startswith("[") else 0
        while (gap := _BETWEEN_ITEMS.match(text, at)) and text.startswith("["):
            try:
                at = value_at(text, gap.end())[1]
            except ValueError:
                at = gap.end()
                break
        head = _NAME_FIRST.match(text, at)
        return head and OpenCall(head[1], text[head.end() :], JSON_CALL)

    def write(self, call: Call, index: int) -> str:
        return as_json({"name": call.name, self.key: call.arguments})

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        start = lark.text(f'{{"name": {as_json(name)}, "{self.key}": ')
        return f'{start} {lark.json(schema, lenient=True)} "}}"'

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        key = r'/[ \t\n]{0,16},[ \t\n]{0,16}"(arguments|parameters)" ?: ?/'
        return rf"{key} {lark.json(schema, lenient=True)} /[ \t\n]{{0,16}}\}}/"


JSON_CALL = JsonObject()


@dataclass(frozen=True)
class NameThenJson:
    """`before`, the name, perhaps a colon and a number, `after`, and the arguments."""

    before: str
    after: str
    is_numbered: bool = False
    id_tag: str = ""  # The model may put this and an id after the name.

    @property
    def reads_as(self) -> Syntax:
        return self

    def read(self, text: str, tools: Tools, is_last: bool) -> Reading | None:
        if (start := text.find("{", 0, MAX_HEAD_CHARACTERS)) < 0:
            return None if len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        head = re.fullmatch(self._head_pattern(), text[:start].rstrip())
        return read_json_calls(text, start, head[1].strip()) if head else NO_CALL

    def opening(self, text: str) -> OpenCall | None:
        head = re.match(self._head_pattern(), text[:MAX_HEAD_CHARACTERS])
        return head and OpenCall(head[1].strip(), text[head.end() :], self)

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        return f"{SPACE_RULE} {lark.json(schema, lenient=True)}"

    def _head_pattern(self) -> str:
        before, after = (r"\s*".join(map(re.escape, each.split())) for each in (self.before, self.after))
        label = r"(?::\d+)?" * self.is_numbered + rf"(?:{re.escape(self.id_tag)}\w*)?" * bool(self.id_tag)
        return rf"(?:{before})?({NAME}){label}\s*{after}"

    def write(self, call: Call, index: int) -> str:
        label = f":{index}" * self.is_numbered + f"{self.id_tag}call{index:05}" * bool(self.id_tag)
        return self.before + call.name + label + self.after + as_json(call.arguments)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        label = "/:[0-9]{1,5}/" * self.is_numbered
        label += f"({lark.markup(self.id_tag)} /[a-zA-Z0-9]{{9}}/)?" if self.id_tag else ""
        head = f"{lark.markup(self.before)} {lark.text(name)} {label} {lark.markup(self.after)}"
        return f"{head} {lark.json(schema, lenient=True)}"
