"""Carries a conversation's images through its chat template, as marks in the messages' texts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numoe_orchestrator.text.chat.history import ChatMessage

_MARK = "\ufdef"  # This noncharacter stands before and after an image's number.
_MARKED_NUMBER = re.compile(f"{_MARK}(\\d+){_MARK}")


class ImageSpelling(NamedTuple):
    token: str  # A template writes this control token for an image.
    with_surroundings: str  # This is all that a template would write for it.
    texts: Sequence[str]  # For each image, this takes the token's place.


def mark_for(number: int) -> str:
    return f"{_MARK}{number}{_MARK}"


def without_marks(text: str) -> str:
    return text.replace(_MARK, "")


def order_in(messages: Sequence[ChatMessage]) -> list[int]:
    """Returns the images' numbers. They need not be in order, since the results of tools may have changed places."""
    return [int(number) for message in messages for number in _MARKED_NUMBER.findall(message["content"])]


def as_parts(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """A content that has images becomes a list of parts, which is how templates for images expect it."""
    changed: list[ChatMessage] = []
    for message in messages:
        if _MARK in message["content"]:
            message = {**message, "content": _parts_of(message["content"])}
        changed.append(message)
    return changed


def spelled_out(messages: Sequence[ChatMessage], spelling: ImageSpelling) -> list[ChatMessage]:
    """Writes each image's tokens into its content, for a template that knows no images, or none in that role."""
    changed: list[ChatMessage] = []
    for message in messages:
        content = _MARKED_NUMBER.sub(lambda _: spelling.with_surroundings, message["content"])
        changed.append({**message, "content": content})
    return changed


def _parts_of(content: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(_MARKED_NUMBER.split(content)):
        if index % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
