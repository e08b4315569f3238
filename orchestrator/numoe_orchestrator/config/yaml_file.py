"""Reads a YAML file into a pydantic model, with errors that give the line."""

import difflib
import typing
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.config.yaml_document import MAX_BYTES, Location, YamlDocument, error_at

_Model = TypeVar("_Model", bound=pydantic.BaseModel)

_UNKNOWN_KEY = "extra_forbidden"  # This is pydantic's name for the error.
_EXPECTATIONS = {"model_type": "should hold keys and values", "tuple_type": "should be a list"}


def load(path: Path, model: type[_Model]) -> _Model:
    return parse(read_text(path, MAX_BYTES), path, model)


def parse(text: str, path: Path | str, model: type[_Model]) -> _Model:
    """`path` names the text in errors."""
    document = YamlDocument(text, path)
    try:
        return model.model_validate(document.content)
    except pydantic.ValidationError as invalid:
        errors = invalid.errors()
    # A mistyped key also makes the right key missing. The mistyped key is the cause.
    unknown_keys = [error for error in errors if error["type"] == _UNKNOWN_KEY]
    cause = unknown_keys[0] if unknown_keys else errors[0]
    raise error_at(path, document.line_of(cause["loc"]), _describe(cause, model))


def _describe(error: Any, model: type[pydantic.BaseModel]) -> str:
    location = error["loc"]
    if error["type"] == _UNKNOWN_KEY:
        return f"unknown key {location[-1]!r:.60}. {_advice_on_unknown_key(location, model)}"

    name = _dotted_name(location) or "the file"
    if error["type"] == "missing" or error["input"] is None:
        return f"{name} needs a value."
    if error["type"] == "value_error":
        return f"{name}: {error['ctx']['error']}"
    expectation = _EXPECTATIONS.get(error["type"])
    if expectation is None:
        # pydantic says, for example, "Input should be a valid integer, unable to parse string as an integer".
        expectation = error["msg"].removeprefix("Input ").partition(", unable")[0]
    return f"{name} {expectation}, not {error['input']!r:.60}."


def _advice_on_unknown_key(location: Location, model: type[pydantic.BaseModel]) -> str:
    key = str(location[-1])
    keys_by_section = _keys_by_section(model)
    for section, keys in keys_by_section.items():
        if key in keys:
            return f"It belongs under {section!r}." if section else "It belongs at the top."

    keys_here = keys_by_section[_dotted_name(location[:-1])]
    similar = difflib.get_close_matches(key, keys_here, n=1, cutoff=0.5)
    if similar:
        return f"Did you mean {similar[0]!r}?"
    return f"The keys here are {', '.join(keys_here)}."


def _dotted_name(location: Location) -> str:
    """Leaves out the indices of lists."""
    return ".".join(step for step in location if isinstance(step, str))


def _keys_by_section(annotation: Any, section: str = "") -> dict[str, list[str]]:
    """Returns the keys of every mapping within a type, by the mapping's dotted name."""
    found: dict[str, list[str]] = {}
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        found[section] = list(annotation.model_fields)
        for key, field in annotation.model_fields.items():
            inner_section = f"{section}.{key}" if section else key
            found.update(_keys_by_section(field.annotation, inner_section))
    for argument in typing.get_args(annotation):
        found.update(_keys_by_section(argument, section))
    return found
