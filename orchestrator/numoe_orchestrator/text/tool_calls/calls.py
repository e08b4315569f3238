"""Tool calls, and the syntaxes in which a call's arguments are JSON."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numoe_orchestrator.text.tool_calls.lark import OPTIONAL_SPACE, Lark, Schema
from numoe_orchestrator.text.tool_calls.values import UnfinishedError, as_json, partial_value, value_at, whole_value

MAX_HEAD_CHARACTERS = 512  # A call's head is all that comes before its arguments.
NAME_PATTERN = r"[^\n<>]+?"

Tools = Mapping[str, Schema]  # This maps each tool's name to the schema of its arguments.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ParsedCalls(NamedTuple):
    """The calls that a text starts with, and how many characters they take."""

    calls: list[Call]
    length: int


NO_CALL = ParsedCalls([], 0)


class OpenCall(NamedTuple):
    """A call that has got as far as its tool's name. `rest` is what has been written since."""

    name: str
    rest: str
    syntax: "Syntax"


class Syntax(Protocol):
    """How one call is spelled, without the markers around it."""

    @property
    def reads_as(self) -> "Syntax":
        """The syntax that `opening` puts into an open call. Syntaxes that are read alike share it."""

    def read(self, text: str, tools: Tools, is_last: bool) -> ParsedCalls | None:
        """Reads the calls that the text starts with. Returns None if only more text can tell."""

    def opening(self, text: str) -> OpenCall | None:
        """Returns the call that the text starts with, once that call has named its tool."""

    def read_partly(self, text: str, tools: Tools) -> list[Call]:
        """Returns the calls of a text that `read` cannot tell yet. The last call's last value may still grow."""

    def write(self, call: Call, index: int) -> str:
        """`index` counts the conversation's calls."""

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """Returns an expression that matches a whole call of the tool."""

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        """Returns an expression that matches the `rest` of an open call."""


def loose_pattern(tags: str) -> str:
    """Matches the tags with any spacing between them, since models differ on the line ends there."""
    return r"\s*".join(re.escape(tag) for tag in tags.split())


def calls_in(value: Any) -> list[Call]:
    """Returns no calls unless the JSON value is a call, or a list of nothing but calls."""
    entries = value if isinstance(value, list) else [value]
    calls = []
    for entry in entries:
        call = _as_call(entry)
        if call is None:
            return []
        calls.append(call)
    return calls


def _as_call(entry: Any) -> Call | None:
    if not isinstance(entry, dict):
        return None
    match entry.get("function", entry):
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = _as_arguments(given)
            return None if arguments is None else Call(name, arguments)
        case {"name": str(name), **other_keys} if not other_keys:
            return Call(name, {})
    return None


def _as_arguments(value: Any) -> dict[str, Any] | None:
    if value is None:
        return {}
    if isinstance(value, str):
        # Models that have seen OpenAI's API sometimes write the arguments as JSON within a string.
        try:
            value = whole_value(value.strip() or "{}")
        except ValueError:
            return None
    return value if isinstance(value, dict) else None


def read_json_calls(text: str, start: int = 0, name: str | None = None) -> ParsedCalls | None:
    """Returns None if only more text can tell. With a tool's `name`, the JSON is only the arguments."""
    try:
        value, end = value_at(text, start)
    except UnfinishedError:
        return None
    except ValueError:
        return NO_CALL
    if name is not None:
        value = {"name": name, "arguments": value}
    return ParsedCalls(calls_in(value), end)


def partial_json_call(name: str, arguments_so_far: str) -> list[Call]:
    arguments = partial_value(arguments_so_far)
    return [Call(name, arguments)] if isinstance(arguments, dict) else []


_NAME_FIRST = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def _start_of_unfinished_item(json_list: str) -> int:
    position = len("[")
    while True:
        gap = _BETWEEN_ITEMS.match(json_list, position)
        assert gap
        try:
            _, position = value_at(json_list, gap.end())
        except ValueError:
            return gap.end()


@dataclass(frozen=True)
class JsonObject:
    """A call is {"name": ..., "arguments": ...}."""

    arguments_key: str = "arguments"

    @property
    def reads_as(self) -> Syntax:
        return JSON_CALL

    def read(self, text: str, tools: Tools, is_last: bool) -> ParsedCalls | None:
        return read_json_calls(text)

    def opening(self, text: str) -> OpenCall | None:
        """In a list of calls, the open call is the first that is not finished."""
        start = _start_of_unfinished_item(text) if text.startswith("[") else 0
        head = _NAME_FIRST.match(text, start)
        if head is None:
            return None
        return OpenCall(head[1], text[head.end() :], JSON_CALL)

    def read_partly(self, text: str, tools: Tools) -> list[Call]:
        value = partial_value(text)
        calls = []
        for entry in value if isinstance(value, list) else [value]:
            members = list(entry.items()) if isinstance(entry, dict) else []
            match members:
                case [("name", str(name)), ("arguments" | "parameters", dict(arguments)), *_]:
                    calls.append(Call(name, arguments))
                case _:
                    break
        return calls

    def write(self, call: Call, index: int) -> str:
        return as_json({"name": call.name, self.arguments_key: call.arguments})

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.text(f'{{"name": {as_json(name)}, "{self.arguments_key}": ')
        return f'{head} {lark.json(schema, lenient=True)} "}}"'

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        arguments_key = r'/[ \t\n]{0,16},[ \t\n]{0,16}"(arguments|parameters)" ?: ?/'
        # As in `rule`, no space may come before the closing brace, or a model could spend its last tokens there.
        return f'{arguments_key} {lark.json(schema, lenient=True)} "}}"'


JSON_CALL = JsonObject()


@dataclass(frozen=True)
class NameThenJson:
    """A call is `before`, the tool's name, perhaps a number or an id, `after`, and then the arguments."""

    before: str
    after: str
    is_numbered: bool = False  # A colon and a number follow the name.
    id_tag: str = ""  # The model may put this tag and an id after the name.

    @property
    def reads_as(self) -> Syntax:
        return self

    def read(self, text: str, tools: Tools, is_last: bool) -> ParsedCalls | None:
        arguments_start = text.find("{", 0, MAX_HEAD_CHARACTERS)
        if arguments_start < 0:
            return None if len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        head = re.fullmatch(self._head_pattern(), text[:arguments_start].rstrip())
        if head is None:
            return NO_CALL
        return read_json_calls(text, arguments_start, name=head[1].strip())

    def opening(self, text: str) -> OpenCall | None:
        head = re.match(self._head_pattern(), text[:MAX_HEAD_CHARACTERS])
        if head is None:
            return None
        return OpenCall(head[1].strip(), text[head.end() :], self)

    def read_partly(self, text: str, tools: Tools) -> list[Call]:
        open_call = self.opening(text)
        return partial_json_call(open_call.name, open_call.rest) if open_call else []

    def write(self, call: Call, index: int) -> str:
        label = ""
        if self.is_numbered:
            label += f":{index}"
        if self.id_tag:
            label += f"{self.id_tag}call{index:05}"
        return self.before + call.name + label + self.after + as_json(call.arguments)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        label = ""
        if self.is_numbered:
            label += "/:[0-9]{1,5}/"
        if self.id_tag:
            label += f"({lark.markup(self.id_tag)} /[a-zA-Z0-9]{{9}}/)?"
        head = f"{lark.markup(self.before)} {lark.text(name)} {label} {lark.markup(self.after)}"
        return f"{head} {lark.json(schema, lenient=True)}"

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        return f"{OPTIONAL_SPACE} {lark.json(schema, lenient=True)}"

    def _head_pattern(self) -> str:
        """The pattern's only group is the tool's name."""
        label = ""
        if self.is_numbered:
            label += r"(?::\d+)?"
        if self.id_tag:
            label += rf"(?:{re.escape(self.id_tag)}\w*)?"
        return rf"(?:{loose_pattern(self.before)})?({NAME_PATTERN}){label}\s*{loose_pattern(self.after)}"
