"""The keys under which the prefix cache keeps a sequence's pages."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable

from numoe.limits import PAGE_TOKENS
from numoe.step import PlacedPicture

_KEY_BYTES = 20


class PrefixKeys:
    """A full page's key is a hash of its tokens, of the pictures that start in it, and of the key before it.

    The first page has `scope` in place of that key. The scope stands for whatever else must be equal for two sequences
    to share pages. It holds who the caller is, so that no client finds what another has sent.
    """

    def __init__(self, scope: bytes = b"", pictures: Iterable[PlacedPicture] = ()) -> None:
        self._handles_by_page: dict[int, bytes] = defaultdict(bytes)
        for picture in pictures:
            self._handles_by_page[picture.start // PAGE_TOKENS] += picture.handle
        self._scope = scope
        self._keys: list[bytes] = []

    def up_to(self, tokens: list[int], count: int) -> list[bytes]:
        """Returns the keys of the full pages among the first `count` tokens. Between calls, `tokens` may only grow."""
        page_count = min(count, len(tokens)) // PAGE_TOKENS
        for index in range(len(self._keys), page_count):
            previous = self._keys[-1] if self._keys else self._scope
            page = array("i", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
            contents = page.tobytes() + self._handles_by_page.get(index, b"")
            self._keys.append(hashlib.blake2b(previous + contents, digest_size=_KEY_BYTES).digest())
        return self._keys[:page_count]
