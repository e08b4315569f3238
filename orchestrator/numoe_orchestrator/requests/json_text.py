"""Parses JSON that comes inside a request."""

import json
from typing import Any

from numoe.errors import InputError

MAX_DEPTH = 64


def parse_object(text: str, what: str, max_characters: int) -> dict[str, Any]:
    """An empty text is an empty object. `what` names the text in errors."""
    if len(text) > max_characters:
        raise InputError(f"{what} has {len(text)} characters, and the limit is {max_characters}.")
    too_deep = InputError(f"{what} is nested more than {MAX_DEPTH} deep.")
    try:
        value = json.loads(text.strip() or "{}")
        # Python's parser takes NaN and lone surrogates. Writing the value out again refuses them.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object.")
    if _depth_of(value) > MAX_DEPTH:
        raise too_deep
    return value


def without_half_surrogates(text: str | bytes) -> bytes:
    """JSON can spell half of a character, as when a client cuts an emoji in two. That becomes a question mark.

    Raises a ValueError or a RecursionError if the text is not JSON.
    """
    return json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")


def _depth_of(value: dict[str, Any]) -> int:
    depth = 0
    containers: list[Any] = [value]
    while containers:
        depth += 1
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, dict | list)]
    return depth
