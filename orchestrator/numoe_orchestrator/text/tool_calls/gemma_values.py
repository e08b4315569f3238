"""Gemma 4's spelling of values. It is JSON, but keys are bare, and a text stands unescaped between two `QUOTE`s."""

import re
from typing import Any, NamedTuple

from numoe_orchestrator.text.tokenizer.stream import undecided_from
from numoe_orchestrator.text.tool_calls.values import PYTHON_WORDS, as_json

QUOTE = '<|"|>'

# A bare key may hold spaces, but it does not start or end with one. Python and llguidance both read this pattern.
_KEY_EDGE = r'[^\s:,{}\[\]<"]'
BARE_KEY_PATTERN = rf"{_KEY_EDGE}( *{_KEY_EDGE})*"

_BARE_WORD = re.compile(BARE_KEY_PATTERN)
_SPACE = re.compile(r"\s*")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)


class Translation(NamedTuple):
    json: str  # If the value is unfinished, more text can only add to this.
    end: int | None  # This is where the value ends in the original text, or None if it is unfinished.


def spelled(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        members = [f"{_spelled_key(key)}:{spelled(inner)}" for key, inner in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(spelled(item) for item in value) + "]"
    return as_json(value)


def is_bare_key(key: str) -> bool:
    return _BARE_WORD.fullmatch(key) is not None


def translate(text: str, start: int) -> Translation:
    """Respells as JSON the object that begins at `start`. Raises a ValueError at what no value can hold.

    Whether the pieces come in a valid order is left to the reader of the JSON.
    """
    pieces: list[str] = []
    open_brackets: list[str] = []
    position = start
    while position < len(text):
        character = text[position]
        if character in "{}[],:":
            pieces.append(character)
            position += 1
            if character in "{[":
                open_brackets.append(character)
            elif character in "}]":
                open_brackets.pop()
            if not open_brackets:
                return Translation("".join(pieces), position)
        else:
            is_key = open_brackets[-1] == "{" and pieces[-1] in ("{", ",")
            piece = _translate_scalar(text, position, is_key)
            pieces.append(piece.json)
            if piece.end is None:
                break
            position = piece.end
        position = _after_space(text, position)
    return Translation("".join(pieces), None)


def _spelled_key(key: str) -> str:
    return key if is_bare_key(key) else spelled(key)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _translate_scalar(text: str, start: int, is_key: bool) -> Translation:
    if text.startswith(QUOTE, start):
        return _translate_text(text, start + len(QUOTE))
    may_become_quote = QUOTE.startswith(text[start : start + len(QUOTE)])
    if may_become_quote:
        return Translation("", None)
    if text[start] == '"':
        # A model may fall back on JSON's own quotes.
        string = _JSON_STRING.match(text, start)
        return Translation(string[0], string.end()) if string else Translation("", None)

    word = _BARE_WORD.match(text, start)
    if word is None:
        raise ValueError(f"No value starts with {text[start]!r}.")
    if _after_space(text, word.end()) == len(text):
        return Translation("", None)
    if is_key:
        return Translation(as_json(word[0]), word.end())
    return Translation(PYTHON_WORDS.get(word[0], word[0]), word.end())


def _translate_text(text: str, start: int) -> Translation:
    """`start` is just after the opening quote."""
    end = text.find(QUOTE, start)
    if end >= 0:
        return Translation(as_json(text[start:end]), end + len(QUOTE))
    so_far = text[start:]
    certain = so_far[: undecided_from(so_far, [QUOTE])]
    return Translation(as_json(certain).removesuffix('"'), None)
