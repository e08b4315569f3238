"""Calls whose arguments stand between tags. Text has no quotes there, so the schema or a tag tells "1" from 1."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numoe_orchestrator.text.tokenizer.stream import find_first, undecided_from
from numoe_orchestrator.text.tool_calls.argument_schemas import (
    branches_of,
    count_bounds,
    enumerated_values,
    is_always_text,
    properties_of,
    required_keys,
    typed_value,
)
from numoe_orchestrator.text.tool_calls.calls import (
    MAX_HEAD_CHARACTERS,
    NAME_PATTERN,
    NO_CALL,
    Call,
    OpenCall,
    ParsedCalls,
    Syntax,
    Tools,
    loose_pattern,
)
from numoe_orchestrator.text.tool_calls.lark import OPTIONAL_SPACE, Lark, Schema
from numoe_orchestrator.text.tool_calls.values import as_json, whole_value


class _WrittenValue(NamedTuple):
    text: str
    is_marked_as_json: bool


@dataclass(frozen=True)
class Tagged:
    """A call is written as:

    start NAME after_name
        before_key KEY after_key VALUE after_value      (for each argument)
    end

    If there is an `after_json_key`, it takes the place of `after_key` before any value that is not a text.
    """

    start: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    after_json_key: str = ""

    @property
    def reads_as(self) -> Syntax:
        return self

    def read(self, text: str, tools: Tools, is_last: bool) -> ParsedCalls | None:
        head = self._match_head(text, followed_by=rf"\s*{self._next_tag_pattern()}")
        if head is None:
            may_become_head = text.startswith(self.start) or self.start.startswith(text)
            return None if may_become_head and len(text) < MAX_HEAD_CHARACTERS else NO_CALL
        if self.end not in text:
            return None

        value_texts, position = self._closed_arguments(text, head.end(), is_last)
        if not text.startswith(self.end, position):
            return None

        name = head[1].strip()
        if not value_texts and not self.start and name not in tools:
            return NO_CALL  # These are only some words between the two markers.
        call = Call(name, self._typed_arguments(value_texts, tools.get(name, {})))
        return ParsedCalls([call], position + len(self.end))

    def opening(self, text: str) -> OpenCall | None:
        # Where no tag closes the name, only a line end or the next tag shows that the name is whole.
        followed_by = "" if self.after_name.strip() else r"(?=[\n<])"
        head = self._match_head(text, followed_by)
        if head is None:
            return None
        return OpenCall(head[1].strip(), text[head.end() :], self)

    def read_partly(self, text: str, tools: Tools) -> list[Call]:
        head = self._match_head(text, followed_by=rf"\s*{self._next_tag_pattern()}")
        if head is None:
            return []
        name = head[1].strip()
        schema = tools.get(name, {})
        value_texts, position = self._closed_arguments(text, head.end(), is_last=False)
        arguments = self._typed_arguments(value_texts, schema)

        open_tag = re.compile(self._key_pattern()).match(text, position)
        if open_tag:
            key = open_tag["key"].strip()
            if self.after_json_key:
                is_text = not _is_marked_as_json(open_tag)
            else:
                is_text = is_always_text(branches_of(properties_of(schema).get(key), schema))
            if is_text:
                arguments[key] = self._certain_start(text[open_tag.end() :])
        return [Call(name, arguments)]

    def write(self, call: Call, index: int) -> str:
        text = self.start + call.name + self.after_name
        for key, value in call.arguments.items():
            text += f"{self.before_key}{key}{self._after_key_of(value)}{_spelled(value)}{self.after_value}"
        return text + self.end

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.start)} {lark.text(name)} {lark.markup(self.after_name)}"
        return f"{head} {self._arguments_rule(lark, schema)}"

    def rest_rule(self, lark: Lark, schema: Schema) -> str:
        return f"{OPTIONAL_SPACE} {self._arguments_rule(lark, schema)}"

    @property
    def _values_have_own_lines(self) -> bool:
        return self.after_key.endswith("\n")

    def _match_head(self, text: str, followed_by: str) -> re.Match[str] | None:
        pattern = f"{re.escape(self.start)}({NAME_PATTERN}){loose_pattern(self.after_name)}{followed_by}"
        return re.match(pattern, text[:MAX_HEAD_CHARACTERS])

    def _next_tag_pattern(self) -> str:
        return f"(?={re.escape(self.before_key)}|{re.escape(self.end)})"

    def _key_pattern(self) -> str:
        after_key = loose_pattern(self.after_key)
        if self.after_json_key:
            after_key = f"(?:{after_key}|(?P<json_mark>{loose_pattern(self.after_json_key)}))"
        return f"{re.escape(self.before_key)}(?P<key>{NAME_PATTERN}){after_key}"

    def _after_key_of(self, value: Any) -> str:
        if self.after_json_key and not isinstance(value, str):
            return self.after_json_key
        return self.after_key

    def _argument_pattern(self, is_last: bool) -> re.Pattern[str]:
        closed = rf"{loose_pattern(self.after_value)}\s*{self._next_tag_pattern()}"
        # The last value may be left open. Then only what follows the call's end tag shows that the tag is no text.
        after_call = r"(?:<tool_call>|\Z)" if is_last else "<tool_call>"
        left_open = rf"(?={re.escape(self.end)}\s*(?:</tool_call>\s*)?{after_call})"
        return re.compile(f"{self._key_pattern()}(?P<value>.*?)(?:{closed}|{left_open})", re.DOTALL)

    def _closed_arguments(self, text: str, position: int, is_last: bool) -> tuple[dict[str, _WrittenValue], int]:
        """Returns the texts of the whole arguments from `position` on, and where those end."""
        argument_pattern = self._argument_pattern(is_last)
        value_texts = {}
        while argument := argument_pattern.match(text, position):
            value_texts[argument["key"].strip()] = _WrittenValue(argument["value"], _is_marked_as_json(argument))
            position = argument.end()
        return value_texts, position

    def _certain_start(self, open_value: str) -> str:
        """Returns as much of a value as comes before anything that may end it."""
        tags = [self.after_value.strip(), self.before_key, self.end]
        end = min(find_first(open_value, tags)[0], undecided_from(open_value, tags))
        certain = open_value[:end].removesuffix("\n")
        return certain.removeprefix("\n") if self._values_have_own_lines else certain

    def _typed_arguments(self, value_texts: Mapping[str, _WrittenValue], schema: Schema) -> dict[str, Any]:
        properties = properties_of(schema)
        arguments = {}
        for key, (text, is_marked_as_json) in self._with_swallowed_arguments(value_texts, properties).items():
            if self._values_have_own_lines:
                text = text.removeprefix("\n").removesuffix("\n")
            if is_marked_as_json:
                arguments[key] = _json_or_text(text)
            elif self.after_json_key:
                arguments[key] = text
            else:
                arguments[key] = typed_value(text, branches_of(properties.get(key), schema))
        return arguments

    def _with_swallowed_arguments(
        self, value_texts: Mapping[str, _WrittenValue], declared: Collection[str]
    ) -> dict[str, _WrittenValue]:
        """A value that was left open has swallowed the next argument. This cuts such arguments out again."""
        key_pattern = re.compile(self._key_pattern())
        separated: dict[str, _WrittenValue] = {}
        for key, (text, is_marked_as_json) in value_texts.items():
            value_start = 0
            for inner_tag in key_pattern.finditer(text):
                inner_key = inner_tag["key"].strip()
                is_present = inner_key == key or inner_key in value_texts or inner_key in separated
                if is_present or inner_key not in declared:
                    continue
                value = text[value_start : inner_tag.start()]
                if not self._values_have_own_lines:  # A value on lines of its own loses its last line end later.
                    value = value.removesuffix("\n")
                separated[key] = _WrittenValue(value, is_marked_as_json)
                key = inner_key
                is_marked_as_json = _is_marked_as_json(inner_tag)
                value_start = inner_tag.end()
            separated[key] = _WrittenValue(text[value_start:], is_marked_as_json)
        return separated

    def _arguments_rule(self, lark: Lark, schema: Schema) -> str:
        """The arguments must come in the schema's order."""
        required = required_keys(schema)
        properties = properties_of(schema)
        expressions = []
        for key in dict.fromkeys([*properties, *required]):
            branches = branches_of(properties.get(key), schema)
            values = " | ".join(self._value_rule(lark, branch, schema) for branch in branches)
            tagged_key = f"{lark.markup(self.before_key)} {lark.text(key)}"
            argument = lark.rule(f"{tagged_key} ({values})")
            expressions.append(argument if key in required else f"{argument}?")
        expressions.append(lark.markup(self.end))
        return " ".join(expressions)

    def _value_rule(self, lark: Lark, branch: Schema, root: Schema) -> str:
        """Matches a value of the branch, with the tag that ends its key and the tag that closes the value."""
        closing_tag = lark.markup(self.after_value)
        values = enumerated_values(branch)
        if values:
            return " | ".join(
                f"{lark.markup(self._after_key_of(value))} {lark.text(_spelled(value))} {closing_tag}"
                for value in values
            )

        alternatives = []
        may_be_text = branch.get("type", "string") == "string"
        if may_be_text:
            least, most = count_bounds(branch, "minLength", "maxLength")
            alternatives.append(f"{lark.markup(self.after_key)} {lark.text_until(self.after_value, least, most)}")
        # Without a mark, the rule for text also matches every other value of a branch that has no type.
        if not may_be_text or (self.after_json_key and "type" not in branch):
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            json_value = lark.json({**definitions, **branch}, lenient=True)
            alternatives.append(f"{lark.markup(self.after_json_key or self.after_key)} {json_value} {closing_tag}")
        return " | ".join(alternatives)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _is_marked_as_json(key_tag: re.Match[str]) -> bool:
    return key_tag.groupdict().get("json_mark") is not None


def _json_or_text(text: str) -> Any:
    try:
        return whole_value(text)
    except ValueError:
        return text
