"""Prompt lookup: drafts the tokens that followed the last time that the text ended in the same way."""

from array import array

_MATCH_LENGTHS = (3, 8)  # A match needs the first number of tokens. A match of the second number is preferred.
_TOKEN_BYTES = 4


class Lookup:
    def __init__(self) -> None:
        self._text = bytearray()  # Searching the tokens' bytes is quick, and an index would take 40 times the memory.
        self._source: int | None = None  # The next draft token is copied from this position.

    @property
    def has_match(self) -> bool:
        return self._source is not None

    def follow(self, tokens: list[int]) -> list[bool]:
        """Reads the new tokens. Wherever lookup would have drafted a token, returns whether that token was right.

        Finding this out costs no step.
        """
        known = len(self._text) // _TOKEN_BYTES
        self._text += array("i", tokens[known:])
        first = known or len(tokens) - 1  # Of a prompt, only the ending is looked up.
        verdicts = []
        for position in range(first, len(tokens)):
            if self._source is not None:
                is_right = tokens[self._source] == tokens[position]
                verdicts.append(is_right)
                self._source = self._source + 1 if is_right else None
            if self._source is None:
                self._source = self._search(position + 1)
        return verdicts

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """A match that reaches the end of the text goes on into its own draft tokens."""
        if self._source is None:
            return []
        following = tokens[self._source : self._source + count]
        return (following * count)[:count]

    def _search(self, end: int) -> int | None:
        """Returns the position after the best earlier match of the tokens before position `end`."""
        source = None
        for length in _MATCH_LENGTHS:
            start = self._find_earlier(end, length) if length < end else None
            if start is None:
                break
            source = start + length
        return source

    def _find_earlier(self, end: int, length: int) -> int | None:
        ending = self._text[_TOKEN_BYTES * (end - length) : _TOKEN_BYTES * end]
        limit = _TOKEN_BYTES * (end - 1)
        while True:
            offset = self._text.rfind(ending, 0, limit)
            if offset < 0:
                return None
            if offset % _TOKEN_BYTES == 0:
                return offset // _TOKEN_BYTES
            limit = offset + len(ending) - 1  # These bytes straddle tokens, so the search goes on before them.
