"""What every constraint on a reply offers, and the masks that constraints speak in.

A mask has a bit for each token, from the lowest bit of its first byte on. A token may come next if its bit is set.
"""

from collections.abc import Iterable
from typing import Protocol

from numoe.limits import mask_bytes


class Constraint(Protocol):
    mask: bytes  # This is for the next token. It is empty if any token may come.

    def take(self, token: int) -> bool:
        """Moves past a token, and says whether anything may follow. Raises a NumoeError if it cannot go on."""


def mask_allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return bool(mask[byte] & (1 << bit))


def mask_also_allowing(mask: bytes, token: int) -> bytes:
    byte, bit = divmod(token, 8)
    changed = bytearray(mask)
    changed[byte] |= 1 << bit
    return bytes(changed)


def mask_of(tokens: Iterable[int], vocabulary_size: int) -> bytes:
    mask = bytearray(mask_bytes(vocabulary_size))
    for token in tokens:
        byte, bit = divmod(token, 8)
        mask[byte] |= 1 << bit
    return bytes(mask)


def mask_allowing_all_but(tokens: Iterable[int], vocabulary_size: int) -> bytes:
    mask = bytearray(b"\xff" * mask_bytes(vocabulary_size))
    for token in tokens:
        byte, bit = divmod(token, 8)
        mask[byte] &= ~(1 << bit)
    return bytes(mask)
