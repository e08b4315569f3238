"""JSON that comes inside a request."""

import json
from typing import Any

from numoe.errors import InputError

MAX_DEPTH = 64


def parse_object(text: str, what: str, max_characters: int) -> dict[str, Any]:
    """No text is an empty object."""
    if len(text) > max_characters:
        raise InputError(f"{what} has {len(text)} characters, and the limit is {max_characters}.")
    too_deep = InputError(f"{what} is nested more than {MAX_DEPTH} deep.")
    try:
        value = json.loads(text.strip() or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            x
            for each in level
            for x in (each.values() if isinstance(each, dict) else each)
            if isinstance(x, dict | list)
        ]
    if level:
        raise too_deep
    return value
