"""Tool calls, and the ways to spell one whose arguments are JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from numoe_orchestrator.text.lark import Lark, Schema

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


class Syntax(Protocol):
    """Of one call, without the markers around it."""

    def read(self, text: str, tools: Tools) -> Reading | None: ...

    def write(self, call: Call, index: int) -> str:
        """`index` counts the conversation's calls."""

    def rule(self, lark: Lark, name: str, schema: Schema) -> str: ...


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_decode = json.JSONDecoder(strict=False, parse_constant=_refuse).raw_decode


def json_at(text: str, start: int = 0) -> tuple[Any, int]:
    """The value and its end. JSONDecodeError may mean that it is unfinished; another ValueError, that it is no good."""
    try:
        value, end = _decode(text, start)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("too deep") from None
    return value, end


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def calls_in(value: Any) -> list[Call]:
    """Empty unless it is a call, or a list of nothing else."""
    calls = []
    for each in value if isinstance(value, list) else [value]:
        match each.get("function", each) if isinstance(each, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
                calls.append(Call(name, arguments))
            case {"name": str(name), **rest} if not rest:
                calls.append(Call(name, {}))
            case _:
                return []
    return calls


def read_json_calls(text: str, start: int = 0, name: str | None = None) -> Reading | None:
    """With a name, the JSON is only the arguments."""
    try:
        value, end = json_at(text, start)
    except json.JSONDecodeError:
        return None if text.startswith(("{", "["), start) else NO_CALL
    except ValueError:
        return NO_CALL
    return Reading(calls_in(value if name is None else {"name": name, "arguments": value}), end)


@dataclass(frozen=True)
class JsonObject:
    """{"name": ..., "arguments": ...}"""

    key: str = "arguments"

    def read(self, text: str, tools: Tools) -> Reading | None:
        return read_json_calls(text)

    def write(self, call: Call, index: int) -> str:
        return as_json({"name": call.name, self.key: call.arguments})

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        start = lark.text(f'{{"name": {as_json(name)}, "{self.key}": ')
        return f'{start} {lark.json(schema, lenient=True)} "}}"'


@dataclass(frozen=True)
class NameThenJson:
    """`before`, the name, perhaps a colon and a number, `after`, and the arguments."""

    before: str
    after: str
    is_numbered: bool = False
    id_tag: str = ""  # The model may put this and an id after the name.

    def read(self, text: str, tools: Tools) -> Reading | None:
        if (start := text.find("{", 0, MAX_HEAD_CHARACTERS)) < 0:
            return None if len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        before, after = (r"\s*".join(map(re.escape, each.split())) for each in (self.before, self.after))
        label = r"(?::\d+)?" * self.is_numbered + rf"(?:{re.escape(self.id_tag)}\w*)?" * bool(self.id_tag)
        head = re.fullmatch(rf"(?:{before})?({NAME}){label}\s*{after}", text[:start].rstrip())
        return read_json_calls(text, start, head[1].strip()) if head else NO_CALL

    def write(self, call: Call, index: int) -> str:
        label = f":{index}" * self.is_numbered + f"{self.id_tag}call{index:05}" * bool(self.id_tag)
        return self.before + call.name + label + self.after + as_json(call.arguments)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        label = "/:[0-9]{1,5}/" * self.is_numbered
        label += f"({lark.markup(self.id_tag)} /[a-zA-Z0-9]{{9}}/)?" if self.id_tag else ""
        head = f"{lark.markup(self.before)} {lark.text(name)} {label} {lark.markup(self.after)}"
        return f"{head} {lark.json(schema, lenient=True)}"
