"""Reads the values that models write: JSON, and the same in Python's spelling."""

import ast
import json
import re
import warnings
from typing import Any, NoReturn

_QUOTED_OR_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["'\[\]{}]""", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


class UnfinishedError(ValueError):
    """More text may still make it a value."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_decode = json.JSONDecoder(strict=False, parse_constant=_refuse).raw_decode


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def value_at(text: str, start: int = 0) -> tuple[Any, int]:
    """The value and its end. It raises a ValueError if there is none."""
    try:
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            if not text.startswith(("{", "["), start):
                raise
            if error.pos >= len(text) or error.msg.startswith("Unterminated"):
                raise UnfinishedError from None
            end = _end_of_brackets(text, start)
            value = _python_literal(text[start:end])
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()), end
    except (RecursionError, MemoryError, SyntaxError, TypeError) as error:
        raise ValueError(error) from None


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for match in _QUOTED_OR_BRACKET.finditer(text, start):
        if match[0] in ("'", '"'):
            break
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if not depth:
            return match.end()
    raise UnfinishedError


class _JsonWords(ast.NodeTransformer):
    """Models mix the two spellings."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They would put the model's words into the log.
        return ast.literal_eval(_JsonWords().visit(ast.parse(source, mode="eval")))
