"""Reads the values that models write: JSON, and the same in Python's spelling."""

import ast
import json
import re
import warnings
from typing import Any, NoReturn

import pydantic_core

JSON_OPENERS = ("{", "[")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write earlier calls this way.

# This matches a whole string in either kind of quotes, or else a lone quote or a bracket.
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["'\[\]{}]""", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


class UnfinishedError(ValueError):
    """The text is no value yet, but more text may still make it one."""


def _refuse_constant(constant: str) -> NoReturn:
    """Python's decoder would take NaN and Infinity, which are not JSON."""
    raise ValueError(constant)


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def value_at(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the value that begins at `start`, and where it ends. Raises a ValueError if there is none."""
    try:
        value, end = _parse(text, start)
        # The round trip turns tuples into lists, and refuses what JSON in UTF-8 cannot hold.
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        return json.loads(encoded), end
    except (RecursionError, MemoryError, SyntaxError, TypeError) as error:
        raise ValueError(error) from None


def whole_value(text: str) -> Any:
    """Returns the value that the text spells. Raises a ValueError if there is none, or if more than spaces follow."""
    source = text.strip()
    value, end = value_at(source)
    if end != len(source):
        raise ValueError("More text follows the value.")
    return value


def partial_value(text: str) -> Any:
    """Returns as much of a JSON value as has been written, or None if the text is not the start of plain JSON."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        return None


def _parse(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if not text.startswith(JSON_OPENERS, start):
            raise
        if error.pos >= len(text) or error.msg.startswith("Unterminated"):
            raise UnfinishedError from None
    end = _end_of_brackets(text, start)
    return _python_literal(text[start:end]), end


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        if match[0] in ("'", '"'):  # A string is still open.
            break
        if match[0] in ("[", "{"):
            depth += 1
        elif match[0] in ("]", "}"):
            depth -= 1
        if depth == 0:
            return match.end()
    raise UnfinishedError


class _JsonWords(ast.NodeTransformer):
    """Lets a Python literal say true, false and null, since models mix the two spellings."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in _JSON_WORDS:
            return ast.Constant(_JSON_WORDS[node.id])
        return node


def _python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Warnings would put the model's words into the log.
        tree = _JsonWords().visit(ast.parse(source, mode="eval"))
        return ast.literal_eval(tree)
