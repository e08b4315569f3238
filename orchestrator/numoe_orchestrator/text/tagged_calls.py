"""Calls whose arguments stand between tags. Text has no quotes there, so only the schema tells "1" from 1."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.calls import MAX_HEAD_CHARACTERS, NAME, NO_CALL, Call, Reading, Tools, as_json, json_at
from numoe_orchestrator.text.lark import Lark, Schema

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

    def read(self, text: str, tools: Tools) -> Reading | None:
        follows = rf"\s*(?={re.escape(self.before_key)}|{re.escape(self.end)})"
        head = re.match(
            rf"{re.escape(self.start)}({NAME}){_loose(self.after_name)}{follows}", text[:MAX_HEAD_CHARACTERS]
        )
        if not head:
            is_possible = text.startswith(self.start) or self.start.startswith(text)
            return None if is_possible and len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        if self.end not in text:
            return None
        name, at, arguments = head[1].strip(), head.end(), dict[str, Any]()
        properties = _properties(schema := tools.get(name, {}))
        pair = re.compile(
            f"{re.escape(self.before_key)}({NAME}){_loose(self.after_key)}(.*?){_loose(self.after_value)}{follows}",
            re.DOTALL,
        )
        while not text.startswith(self.end, at):
            if not (match := pair.match(text, at)):
                return None
            value = match[2].removeprefix("\n").removesuffix("\n") if self.after_key.endswith("\n") else match[2]
            key, at = match[1].strip(), match.end()
            arguments[key] = _typed(value, _branches(properties.get(key), schema))
        return Reading([Call(name, arguments)], at + len(self.end))

    def write(self, call: Call, index: int) -> str:
        pairs = (
            f"{self.before_key}{k}{self.after_key}{_spelled(v)}{self.after_value}" for k, v in call.arguments.items()
        )
        return self.start + call.name + self.after_name + "".join(pairs) + self.end

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """The arguments come in the schema's order."""
        required = [key for part in _parts(schema) for key in _listed(part.get("required")) if isinstance(key, str)]
        properties = _properties(schema)
        items = [lark.markup(self.start), lark.text(name), lark.markup(self.after_name)]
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
        value, end = json_at(source)
        kind = _TYPES.get(type(value))
        if end == len(source) and kind and ({kind, "any"} & allowed or "string" not in allowed):
            return value
    return text
