"""Carries a conversation's images through its chat template, as marks in the messages' texts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numoe_orchestrator.text.chat.history import ChatMessage

MARK = "\ufdef"  # This noncharacter stands before and after an image's number.
_MARKED_NUMBER = re.compile(f"{MARK}(\\d+){MARK}")


class ImageSpelling(NamedTuple):
    token: str  # A template writes this control token for an image.
    with_surroundings: str  # This is all that a template would write for it.
    texts: Sequence[str]  # For each image, this takes the token's place.


def mark_for(number: int) -> str:
    return f"{MARK}{number}{MARK}"


def order_in(messages: Sequence[ChatMessage]) -> list[int]:
    """Results of tools may have changed places."""
    return [int(number) for message in messages for number in _MARKED_NUMBER.findall(message["content"])]


def as_parts(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """This is how templates for images expect them."""
    return [{**each, "content": _parts_of(each["content"])} if MARK in each["content"] else each for each in messages]


def spelled_out(messages: Sequence[ChatMessage], spelling: ImageSpelling) -> list[ChatMessage]:
    """This is for a template that knows no images, or none in that role."""
    return [
        {**each, "content": _MARKED_NUMBER.sub(lambda _: spelling.with_surroundings, each["content"])}
        for each in messages
    ]


def _parts_of(content: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(_MARKED_NUMBER.split(content)):
        if index % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
