"""Turns a tool's JSON Schema into a grammar for Gemma 4's spelling of values. llguidance itself only spells JSON."""

from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tool_calls.argument_schemas import (
    branches_of,
    count_bounds,
    enumerated_values,
    properties_of,
    required_keys,
    with_referent_merged,
)
from numoe_orchestrator.text.tool_calls.gemma_values import BARE_KEY_PATTERN, QUOTE, is_bare_key
from numoe_orchestrator.text.tool_calls.lark import Lark, Schema

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SCALAR_KEYWORDS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def arguments_rule(lark: Lark, tool_schema: Schema) -> str:
    """Returns an expression that matches the tool's arguments, with the braces around them."""
    return _RuleWriter(lark, tool_schema).arguments()


class _RuleWriter:
    """A schema may refer to itself, so each schema's rule gets its name first and its body later."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._rule_names: dict[int, str] = {}  # The key is the id of a schema, which the root keeps alive.
        self._undefined: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        expression = self._object(with_referent_merged(self._root))
        while self._undefined:
            name, schema = self._undefined.pop()
            alternatives = [self._branch(branch) for branch in branches_of(schema, self._root)]
            self._lark.define(name, " | ".join(alternatives))
        return expression

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._rule_names:
            name = self._lark.declare()
            self._rule_names[id(schema)] = name
            self._undefined.append((name, schema))
        return self._rule_names[id(schema)]

    def _branch(self, branch: Schema) -> str:
        values = enumerated_values(branch)
        if values:
            return " | ".join(self._constant(value) for value in values)
        match branch.get("type"):
            case None:
                return " | ".join(self._branch({**branch, "type": one_type}) for one_type in _ALL_TYPES)
            case "string":
                least, most = count_bounds(branch, "minLength", "maxLength")
                return self._lark.quoted_text(QUOTE, least, most)
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
        # Numbers, booleans and null are spelled as in JSON.
        scalar = {keyword: branch[keyword] for keyword in _SCALAR_KEYWORDS if keyword in branch}
        return self._lark.json(scalar, lenient=True)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            if QUOTE in value:
                raise InputError(f"The schema cannot be followed: this model cannot write {QUOTE} within a text.")
            quote = self._lark.markup(QUOTE)
            return f"{quote} {self._lark.text(value)} {quote}"
        if isinstance(value, dict):
            members = [f"{self._key(key)} {self._constant(inner)}" for key, inner in value.items()]
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            items = [self._constant(item) for item in value]
            return '"[" ' + ' "," '.join(items) + ' "]"'
        return self._lark.json({"const": value})

    def _key(self, key: str) -> str:
        """Matches the key and its colon."""
        if is_bare_key(key):
            return self._lark.text(f"{key}:")
        return f'{self._constant(key)} ":"'

    def _array(self, branch: Schema) -> str:
        least, most = count_bounds(branch, "minItems", "maxItems")
        listed = branch.get("prefixItems")
        other_items = branch.get("items")
        leading = listed if isinstance(listed, list) else []
        if other_items is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            raise InputError("The schema cannot be followed: an array's minItems is more than it may hold.")
        if most == 0:
            return '"[" "]"'

        # The first item has no comma before it, so it is never among the repeated ones.
        leading = (leading or [other_items])[:most]
        rest = ""
        if most != len(leading):
            least_others = max(0, least - len(leading))
            most_others = "" if most is None else most - len(leading)
            rest = f'("," {self._value(other_items)}){{{least_others},{most_others}}}'
        for index in reversed(range(len(leading))):
            comma = '","' if index else ""
            items = self._lark.rule(f"{comma} {self._value(leading[index])} {rest}")
            rest = items if index < least else f"{items}?"
        return f'"[" {rest} "]"'

    def _object(self, branch: Schema) -> str:
        """The keys come in alphabetical order, since that is how Gemma's template shows them and earlier calls."""
        properties = properties_of(branch)
        required = required_keys(branch)
        keys = sorted(dict.fromkeys([*properties, *required]), key=str.lower)

        # These are built from the last key back. `members` starts without a comma, and `further` with one.
        members = ""
        further = ""
        other_member = self._other_member(branch, keys)
        if other_member:
            further = f'("," {other_member})*'
            members = self._lark.rule(f"{other_member} {further}")
        for key in reversed(keys):
            member = f"{self._key(key)} {self._value(properties.get(key))}"
            if key in required:
                members = self._lark.rule(f"{member} {further}")
                further = self._lark.rule(f'"," {members}')
            else:
                without_key = f"| {members}" if members else ""
                members = self._lark.rule(f"{member} {further} {without_key}")
                further = self._lark.rule(f'("," {member})? {further}')
        if members and not required:
            members += "?"
        return f'"{{" {members} "}}"'

    def _other_member(self, branch: Schema, declared_keys: list[str]) -> str:
        """Matches a member with an undeclared key. An object that lists its properties has none, unless it says so."""
        schema = branch.get("additionalProperties")
        if schema is False or (schema is None and "properties" in branch):
            return ""
        pattern = f"/{BARE_KEY_PATTERN}:/"
        if declared_keys:
            declared = " | ".join(self._lark.text(f"{key}:") for key in declared_keys)
            pattern += f" & ~({declared})"
        key = self._lark.rule(pattern, prefix="KEY")
        return f"{key} {self._value(schema)}"
