"""The limits that the model and its placement set on a request's tokens."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from numoe.errors import InputError


class TooLongError(InputError):
    """The text does not fit the context. Agents shorten their conversation when they find its words."""


@dataclass(frozen=True)
class TokenLimits:
    vocabulary: int
    context: int  # One sequence has at most this many tokens.
    context_hint: str  # This tells the user what would allow more.

    def checked_text(self, tokens: Collection[int], what: str) -> list[int]:
        """Returns the tokens if the model can run them as one sequence. `what` names them in errors."""
        if not tokens:
            raise InputError(f"The {what} has no tokens.")
        if len(tokens) > self.context:
            problem = (
                f"The {what} has {len(tokens)} tokens, which exceeds the available context size of {self.context}."
            )
            raise TooLongError(f"{problem} {self.context_hint}")
        return self.checked_tokens(tokens)

    def checked_tokens(self, tokens: Iterable[int]) -> list[int]:
        """Returns the tokens if all are in the vocabulary."""
        ids = list(tokens)
        if not ids:
            return ids
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"Token {token} is not in the vocabulary, which runs from 0 to {self.vocabulary - 1}.")
        return ids
