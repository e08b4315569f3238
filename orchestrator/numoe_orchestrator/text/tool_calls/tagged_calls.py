"""Calls whose arguments stand between tags. Text has no quotes there, so only the schema tells "1" from 1."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tool_calls.calls import (
    MAX_HEAD_CHARACTERS,
    NAME,
    NO_CALL,
    SPACE_RULE,
    Call,
    OpenCall,
    Reading,
    Syntax,
    Tools,
)
from numoe_orchestrator.text.tool_calls.lark import Lark, Schema
from numoe_orchestrator.text.tool_calls.values import as_json, value_at

MAX_BRANCHES = 256  # of one argument's schema, through $ref, anyOf and the like

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates write earlier calls so.


@dataclass(frozen=True)
class Tagged:
    """`start` name `after_name`, then for each argument `before_key` key `after_key` value `after_value`; `end`."""

    start: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str

    @property
    def reads_as(self) -> Syntax:
        return self

    def read(self, text: str, tools: Tools, is_last: bool) -> Reading | None:
        head = self._head(text, rf"\s*{self._next_tag}")
        if not head:
            is_possible = text.startswith(self.start) or self.start.startswith(text)
            return None if is_possible and len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        if self.end not in text:
            return None
        name, at = head[1].strip(), head.end()
        texts: dict[str, str] = {}
        # The last value may be left open. Then only what follows the call's end shows that this is the end.
        after_call = r"\s*(?:</tool_call>\s*)?" + (r"(?:<tool_call>|\Z)" if is_last else "<tool_call>")
        closed = rf"{_loose(self.after_value)}\s*{self._next_tag}"
        value_end = rf"(?:{closed}|(?={re.escape(self.end)}{after_call}))"
        pair = re.compile(f"{re.escape(self.before_key)}({NAME}){_loose(self.after_key)}(.*?){value_end}", re.DOTALL)
        while not text.startswith(self.end, at):
            if not (match := pair.match(text, at)):
                return None
            texts[match[1].strip()], at = match[2], match.end()
        if not texts and not self.start and name not in tools:
            return NO_CALL  # These are only some words between the two markers.
        properties = _properties(schema := tools.get(name, {}))
        arguments = {
            key: _typed(self._without_layout(value), _branches(properties.get(key), schema))
            for key, value in self._separated(texts, properties).items()
        }
        return Reading([Call(name, arguments)], at + len(self.end))

    def opening(self, text: str) -> OpenCall | None:
        head = self._head(text, "" if self.after_name.strip() else r"(?=[\n<])")
        return head and OpenCall(head[1].strip(), text[head.end() :], self)

    @property
    def _next_tag(self) -> str:
        return f"(?={re.escape(self.before_key)}|{re.escape(self.end)})"

    def _head(self, text: str, follows: str) -> re.Match[str] | None:
        return re.match(
            f"{re.escape(self.start)}({NAME}){_loose(self.after_name)}{follows}", text[:MAX_HEAD_CHARACTERS]
        )

    def _separated(self, texts: Mapping[str, str], declared: Collection[str]) -> dict[str, str]:
        """A value that was left open has swallowed the next argument, which is then missing from the call."""
        separated: dict[str, str] = {}
        tag = re.compile(f"{re.escape(self.before_key)}({NAME}){_loose(self.after_key)}")
        for key, value in texts.items():
            start = 0
            for match in tag.finditer(value):
                inner = match[1].strip()
                if inner in declared and inner not in (key, *texts, *separated):
                    separated[key] = value[start : match.start()].removesuffix("" if self._has_layout else "\n")
                    key, start = inner, match.end()
            separated[key] = value[start:]
        return separated

    @property
    def _has_layout(self) -> bool:
        """Whether a value stands on lines of its own."""
        return self.after_key.endswith("\n")

    def _without_layout(self, value: str) -> str:
        return value.removeprefix("\n").removesuffix("\n") if self._has_layout else value

    def write(self, call: Call, index: int) -> str:
        pairs = (
            f"{self.before_key}{k}{self.after_key}{_spelled(v)}{self.after_value}" for k, v in call.arguments.items()
        )
        return self.start + call.name + self.after_name + "".join(pairs) + self.end

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.start)} {lark.text(name)} {lark.markup(self.after_name)}"
        return f"{head} {self._arguments_rule(lark, schema)}"

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        return f"{SPACE_RULE} {self._arguments_rule(lark, schema)}"

    def _arguments_rule(self, lark: Lark, schema: Schema) -> str:
        """The arguments come in the schema's order."""
        required = [key for part in _parts(schema) for key in _listed(part.get("required")) if isinstance(key, str)]
        properties = _properties(schema)
        items = []
        for key in dict.fromkeys([*properties, *required]):
            values = " | ".join(self._values(lark, each, schema) for each in _branches(properties.get(key), schema))
            pair = f"{lark.markup(self.before_key)} {lark.text(key)} {lark.markup(self.after_key)} ({values})"
            items.append(lark.rule(pair) + "?" * (key not in required))
        return " ".join([*items, lark.markup(self.end)])

    def _values(self, lark: Lark, branch: Schema, root: Schema) -> str:
        end = lark.markup(self.after_value)
        if choices := _choices(branch):
            return " | ".join(f"{lark.text(_spelled(choice))} {end}" for choice in choices)
        if branch.get("type", "string") != "string":
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{lark.json({**definitions, **branch}, lenient=True)} {end}"
        least, most = branch.get("minLength", 0), branch.get("maxLength")
        if not all(type(each) is int and 0 <= each < 1 << 31 for each in (least, most or 0)):
            raise InputError("The schema cannot be followed: minLength and maxLength must be whole numbers from 0.")
        return lark.text_until(self.after_value, least, most)


def _loose(tags: str) -> str:
    """Models differ on the line ends between tags."""
    return r"\s*".join(map(re.escape, tags.split()))


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _choices(branch: Schema) -> list[Any]:
    return [branch["const"]] if "const" in branch else _listed(branch.get("enum"))


def _parts(schema: Schema) -> list[Schema]:
    """A tool's schema, and what it refers to if that is one thing."""
    branches = _branches(schema, schema)
    return [schema, *branches] if len(branches) == 1 else [schema]


def _properties(schema: Schema) -> dict[str, Any]:
    found = (part.get("properties") for part in _parts(schema))
    return {key: value for each in found if isinstance(each, dict) for key, value in each.items()}


def _branches(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that it offers a choice of, each of one type at most. What it cannot make out allows anything."""
    waiting, branches = [schema], list[Schema]()
    for _ in range(MAX_BRANCHES):
        if not waiting:
            return branches
        match each := waiting.pop():
            case {"$ref": str(path)}:
                target: Any = root
                for key in path.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                waiting.append(target)
            case {"type": [_, *_] as types}:
                waiting += [{**each, "type": one} for one in types]
            case {"anyOf": [_, *_] as options} | {"oneOf": [_, *_] as options} | {"allOf": [_] as options} if (
                "type" not in each
            ):
                waiting += options
            case {"properties": _} | {"items": _} if "type" not in each:
                branches.append({**each, "type": "object" if "properties" in each else "array"})
            case _:
                branches.append(each if isinstance(each, dict) else {})
    return [{}]


def _typed(text: str, branches: list[Schema]) -> Any:
    """Text, unless it spells another kind of value that the schema allows, or the schema allows no text."""
    allowed = set()
    for branch in branches:
        kinds = {_TYPES.get(type(choice), "string") for choice in _choices(branch)}
        allowed |= kinds or {str(branch.get("type", "any"))}
    allowed |= {"integer"} if "number" in allowed else set()
    source = text.strip() if "any" in allowed else _PYTHONS.get(text.strip(), text.strip())
    with suppress(ValueError):
        value, end = value_at(source)
        kind = _TYPES.get(type(value))
        if end == len(source) and kind and ({kind, "any"} & allowed or "string" not in allowed):
            return value
    return text
