"""Reads a YAML file into a pydantic model, with errors that give the line.

Scalars stay text until the model's own types read them, so `no` is a fine name and `1:30` is not 90.
"""

import difflib
import re
import typing
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from numoe.errors import InputError
from numoe_orchestrator.config.text_files import read_text

MAX_BYTES = 256 << 10
MAX_VALUES = 20_000  # after aliases are expanded
MAX_CHARACTERS = 4 * MAX_BYTES  # likewise
MAX_DEPTH = 16

# Text copied from a web page has no-break spaces where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"(?m)^[ \xa0-]+|[:,][ \xa0]+")
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")  # Escapes can spell these, but no path or message can hold them.

M = TypeVar("M", bound=pydantic.BaseModel)
Location = tuple[str | int, ...]


class _Document:
    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.lines: dict[Location, int] = {(): 1}
        self._values = self._characters = 0

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def value(self, node: yaml.Node, at: Location = ()) -> Any:
        self.lines.setdefault(at, node.start_mark.line + 1)
        self._values += 1
        if self._values > MAX_VALUES or len(at) > MAX_DEPTH:
            raise self.error(self.lines[at], f"a file may have {MAX_VALUES} values, nested {MAX_DEPTH} deep.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, at)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*at, index)) for index, item in enumerate(node.value)]
        return None if node.tag.endswith(":null") else self._text(node)

    def _text(self, node: yaml.Node) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            raise self.error(node.start_mark.line + 1, f"aliases expand to more than {MAX_CHARACTERS} characters.")
        if found := _NOT_TEXT.search(node.value):
            raise self.error(node.start_mark.line + 1, f"{found[0]!r} is not a character of text.")
        return str(node.value)

    def _mapping(self, node: yaml.MappingNode, at: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(line, "a key must be a plain word.")
            key = self._text(key_node).strip().lower().replace("-", "_")
            if key in own:
                raise self.error(line, f"{key!r} is already set on line {self.lines[*at, key]}.")
            self.lines[*at, key] = line
            value = self.value(value_node, (*at, key))
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own


def load(path: Path, model: type[M]) -> M:
    return parse(read_text(path, MAX_BYTES), path, model)


def parse(text: str, path: Path | str, model: type[M]) -> M:
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 10} KiB.")
    document = _Document(path)
    text = _PASTED_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise document.error(line, f"this is not valid YAML: {error.problem}.{hint}") from None
    except (ValueError, OverflowError):
        raise InputError(f"{path} is not valid YAML: an escape or a directive has too large a number.") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not a YAML file, or is nested more than {MAX_DEPTH} deep.") from None
    roots = [root for root in roots if not root.tag.endswith(":null")]
    if len(roots) > 1:
        raise document.error(roots[1].start_mark.line + 1, "a second document starts here. Keep one.")
    try:
        return model.model_validate(document.value(roots[0]) if roots else {})
    except pydantic.ValidationError as invalid:
        # A mistyped key also makes the right one missing. The former is the cause.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        at = first["loc"]
        line = next(document.lines[at[:n]] for n in range(len(at), -1, -1) if at[:n] in document.lines)
        raise document.error(line, _describe(model, first)) from None


def _describe(model: type[pydantic.BaseModel], error: Any) -> str:
    at = error["loc"]
    name = ".".join(part for part in at if isinstance(part, str)) or "the file"
    if error["type"] == "extra_forbidden":
        keys = _keys(model)
        here = keys[".".join(part for part in at[:-1] if isinstance(part, str))]
        near = difflib.get_close_matches(at[-1], here, 1, 0.5)
        homes = [f"under {parent!r}" if parent else "at the top" for parent in keys if at[-1] in keys[parent]]
        hint = f"It belongs {homes[0]}." if homes else f"Did you mean {near[0]!r}?" if near else None
        return f"unknown key {at[-1]!r:.60}. {hint or 'The keys here are ' + ', '.join(here) + '.'}"
    if error["type"] == "missing" or error["input"] is None:
        return f"{name} needs a value."
    if error["type"] == "value_error":
        return f"{name}: {error['ctx']['error']}"
    expected = {"model_type": "should hold keys and values", "tuple_type": "should be a list"}.get(error["type"])
    return f"{name} {expected or error['msg'].removeprefix('Input ').split(', unable')[0]}, not {error['input']!r:.60}."


def _keys(annotation: Any, parent: str = "") -> dict[str, list[str]]:
    """The keys of every mapping in a model, by the mapping's dotted name."""
    keys: dict[str, list[str]] = {}
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        keys[parent] = list(annotation.model_fields)
        for name, field in annotation.model_fields.items():
            keys |= _keys(field.annotation, f"{parent}.{name}".lstrip("."))
    for argument in typing.get_args(annotation):
        keys |= _keys(argument, parent)
    return keys
