"""Guesses that a text will go on as it did the last time that it ended this way."""

from array import array

_ENDINGS = (3, 8)  # tokens that must agree, and that are preferred to


class Lookup:
    def __init__(self) -> None:
        self._data = bytearray()  # Searching it is quick, and an index would take 40 times the memory.
        self._source: int | None = None  # of the next guess

    def follow(self, tokens: list[int]) -> list[bool]:
        """For each new token that it had a guess for, whether that was right. Finding out costs no step."""
        seen, verdicts = len(self._data) // 4 or len(tokens) - 1, []
        self._data += array("i", tokens[len(self._data) // 4 :])
        for at in range(seen, len(tokens)):
            if self._source is not None:
                verdicts.append(tokens[self._source] == tokens[at])
                self._source = self._source + 1 if verdicts[-1] else None
            self._source = self._source or self._search(at + 1)
        return verdicts

    @property
    def has_guess(self) -> bool:
        return self._source is not None

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """A source that reaches the end goes on into its own guesses."""
        return (tokens[self._source : self._source + count] * count)[:count] if self._source else []

    def _search(self, end: int) -> int | None:
        source = None
        for length in (length for length in _ENDINGS if length < end):
            ending, at = self._data[4 * (end - length) : 4 * end], 4 * (end - 1)
            while (at := self._data.rfind(ending, 0, at)) > 0 and at % 4:
                at += len(ending) - 1  # It straddles tokens.
            if at < 0:
                break
            source = at // 4 + length
        return source
