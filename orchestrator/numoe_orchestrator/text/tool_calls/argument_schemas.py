"""Finds out from a tool's JSON Schema which arguments the tool has, and which values each may take.

A schema comes from a client, so any key may hold anything. What cannot be made out allows every value.
"""

from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tool_calls.lark import Schema
from numoe_orchestrator.text.tool_calls.values import PYTHON_WORDS, whole_value

MAX_BRANCHES = 256  # This limits the steps through $ref, anyOf and the like for one argument.

# Strings are left out, since they are what a value is when it is nothing else.
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def properties_of(tool_schema: Schema) -> dict[str, Any]:
    """Returns the schema of each argument, by its key."""
    properties = {}
    for schema in _with_referent(tool_schema):
        declared = schema.get("properties")
        if isinstance(declared, dict):
            properties.update(declared)
    return properties


def required_keys(tool_schema: Schema) -> list[str]:
    keys: list[str] = []
    for schema in _with_referent(tool_schema):
        keys.extend(key for key in _list_or_empty(schema.get("required")) if isinstance(key, str))
    return keys


def with_referent_merged(tool_schema: Schema) -> Schema:
    """Returns one schema that has the keywords and the arguments of a tool's schema and of what that refers to."""
    merged: dict[str, Any] = {}
    for schema in _with_referent(tool_schema):
        merged.update(schema)
    merged.pop("$ref", None)
    if "properties" in merged:
        merged["properties"] = properties_of(tool_schema)
    merged["required"] = required_keys(tool_schema)
    return merged


def count_bounds(branch: Schema, min_keyword: str, max_keyword: str) -> tuple[int, int | None]:
    """Returns the least and the most that a pair of keywords such as minLength and maxLength allows."""
    least = branch.get(min_keyword, 0)
    most = branch.get(max_keyword)
    if not _is_count(least) or not (most is None or _is_count(most)):
        raise InputError(
            f"The schema cannot be followed: {min_keyword} and {max_keyword} must be whole numbers from 0."
        )
    return least, most


def enumerated_values(branch: Schema) -> list[Any]:
    """Returns the only values that the branch allows, or none if it does not list them."""
    if "const" in branch:
        return [branch["const"]]
    return _list_or_empty(branch.get("enum"))


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """Returns the schemas that `schema` offers a choice of. Each has one type at most. A $ref starts at `root`."""
    waiting = [schema]
    branches: list[Schema] = []
    for _ in range(MAX_BRANCHES):
        if not waiting:
            return branches
        current = waiting.pop()
        alternatives = _alternatives(current, root)
        if alternatives:
            waiting.extend(alternatives)
        else:
            branches.append(_with_implied_type(current))
    return [{}]


def typed_value(text: str, branches: list[Schema]) -> Any:
    """Returns the text itself, unless it spells another kind of value and the schema allows that kind, or no text."""
    allowed = _allowed_types(branches)
    source = text.strip()
    if "any" not in allowed:
        source = PYTHON_WORDS.get(source, source)
    try:
        value = whole_value(source)
    except ValueError:
        return text

    value_type = _JSON_TYPES.get(type(value))
    if value_type is None:
        return text
    if value_type in allowed or "any" in allowed or "string" not in allowed:
        return value
    return text


def is_always_text(branches: list[Schema]) -> bool:
    return _allowed_types(branches) == {"string"}


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def _list_or_empty(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _with_referent(tool_schema: Schema) -> list[Schema]:
    """Returns a tool's schema, and also what it refers to if that is a single schema."""
    branches = branches_of(tool_schema, tool_schema)
    if len(branches) == 1:
        return [tool_schema, branches[0]]
    return [tool_schema]


def _alternatives(schema: Any, root: Schema) -> list[Any]:
    """Returns the schemas that this schema stands for, or none if it is a branch itself."""
    match schema:
        case {"$ref": str(reference)}:
            return [_resolve(reference, root)]
        case {"type": [_, *_] as types}:
            return [{**schema, "type": one_type} for one_type in types]
        case {"type": _}:
            return []
        case {"anyOf": [_, *_] as options} | {"oneOf": [_, *_] as options} | {"allOf": [_] as options}:
            return list(options)
    return []


def _resolve(reference: str, root: Schema) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, dict):
            return None
        target = target.get(key)
    return target


def _with_implied_type(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {}
    if "type" in schema:
        return schema
    if "properties" in schema:
        return {**schema, "type": "object"}
    if "items" in schema:
        return {**schema, "type": "array"}
    return schema


def _allowed_types(branches: list[Schema]) -> set[str]:
    """Returns JSON Schema's names of types, and "any" for a branch that names none."""
    allowed: set[str] = set()
    for branch in branches:
        values = enumerated_values(branch)
        if values:
            allowed.update(_JSON_TYPES.get(type(value), "string") for value in values)
        else:
            allowed.add(str(branch.get("type", "any")))
    if "number" in allowed:
        allowed.add("integer")
    return allowed
