"""How many tokens to guess, and from where.

A guess is kept only if it is the token that the model then samples, so guessing changes no output. But each guessed row
wakes more experts. This measures what rows cost and how often guesses are right, and guesses only where that pays.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.lookup import Lookup

_WORTH = 1.1  # A guess must promise this speed-up, since it also ends a grant.
_WATCHED_TOKENS = 6  # After a right guess, the next is looked for after each of so many tokens.
_MEMORY = 0.95  # of verdicts, for each new one
_DRAFT_MEMORY = 0.995  # for each token without a verdict, so that a draft that has failed is tried again
_LEARNING, _FORGETTING = 0.25, 0.002  # of costs, for each measurement and for each plain step
_DRAFT_COST = 0.15  # until it is measured
_DRAFT_FORGETTING = 0.0002  # Trying a draft again is dear: it must first read all that it has missed.


class Lengths(NamedTuple):
    least: int = 0  # whatever it costs
    most: int = 16


class Wish(NamedTuple):
    length: int
    from_draft: bool = False


@dataclass
class _Odds:
    prior: float
    hits: float = 0
    trials: float = 0

    @property
    def chance(self) -> float:
        return (self.hits + 2 * self.prior) / (self.trials + 2)

    def note(self, is_right: bool) -> None:
        self.fade(_MEMORY)
        self.hits, self.trials = self.hits + is_right, self.trials + 1

    def fade(self, kept: float) -> None:
        self.hits, self.trials = self.hits * kept, self.trials * kept


@dataclass
class _Guesser:
    lookup: Lookup = field(default_factory=Lookup)
    lookup_odds: _Odds = field(default_factory=lambda: _Odds(0.3))
    draft_odds: _Odds = field(default_factory=lambda: _Odds(0.75))
    watched_until: int = 0


class Speculation:
    """Costs are parts of what a token takes in a plain step of the same sequences."""

    def __init__(self, lengths: Lengths, has_draft: bool) -> None:
        self._lengths, self._has_draft = lengths, has_draft
        self._counts = sorted({n for n in (1, 2, 4, 8, 16, 32, *lengths) if max(1, lengths.least) <= n <= lengths.most})
        self._guessers: dict[Sequence, _Guesser] = defaultdict(_Guesser)
        self._plain_seconds: dict[int, float] = {}  # by the number of sequences
        self._row_costs: dict[tuple[int, int], float] = {}  # by the magnitudes of sequences, and of guesses for each
        self._draft_cost = _DRAFT_COST

    def wish(self, sequence: Sequence, sequences: int) -> Wish | None:
        """`sequences` generate together."""
        if not self._counts or sequence.constraint or sequence.forced:
            return None
        guesser = self._guessers[sequence]
        for verdict in guesser.lookup.follow(sequence.tokens):
            guesser.lookup_odds.note(verdict)
        sources = [(True, guesser.draft_odds.chance, self._draft_cost)] * self._has_draft
        sources += [(False, guesser.lookup_odds.chance, 0.0)] * guesser.lookup.has_guess
        if not sources or not (self._lengths.least or sequences in self._plain_seconds):
            return None
        speed, wish = max(
            (
                (1 - chance ** (n + 1)) / (1 - chance) / (1 + n * (cost + self._row_cost(sequences, n))),
                Wish(n, is_draft),
            )
            for is_draft, chance, cost in sources
            for n in self._counts
        )
        return wish if speed >= _WORTH or self._lengths.least else None

    def look_up(self, sequence: Sequence, count: int) -> list[int]:
        return self._guessers[sequence].lookup.guess(sequence.tokens, count)

    def is_watching(self, sequence: Sequence) -> bool:
        if self._lengths.least:
            return True
        return sequence in self._guessers and len(sequence.tokens) < self._guessers[sequence].watched_until

    def note_guesses(self, sequence: Sequence, from_draft: bool, guessed: int, accepted: int) -> None:
        guesser = self._guessers[sequence]
        for index in range(min(guessed, accepted + 1) if from_draft else 0):
            guesser.draft_odds.note(index < accepted)
        guesser.watched_until = len(sequence.tokens) + _WATCHED_TOKENS * bool(accepted)

    def note_plain_steps(self, sequences: list[Sequence], steps: int, seconds: float) -> None:
        self._plain_seconds[len(sequences)] = _toward(self._plain_seconds.get(len(sequences)), seconds / steps)
        for key, cost in self._row_costs.items():  # One slow moment must not end guessing for good.
            self._row_costs[key] = _toward(cost, min(cost, _assumed_row_cost(key[0])), _FORGETTING * steps)
        self._draft_cost = _toward(self._draft_cost, min(self._draft_cost, _DRAFT_COST), _DRAFT_FORGETTING * steps)
        for sequence in self._guessers.keys() & sequences:
            self._guessers[sequence].draft_odds.fade(_DRAFT_MEMORY**steps)

    def note_checking_step(self, sequences: int, guesses: list[int], seconds: float) -> None:
        if plain := self._plain_seconds.get(sequences):
            cost = min(1, max(0, (seconds / plain - 1) * sequences / sum(guesses)))
            key = sequences.bit_length(), max(guesses).bit_length()
            self._row_costs[key] = _toward(self._row_cost(sequences, max(guesses)), cost)

    def note_draft(self, sequences: int, guesses: int, seconds: float) -> None:
        if (plain := self._plain_seconds.get(sequences)) and guesses:
            self._draft_cost = _toward(self._draft_cost, min(2, seconds / plain * sequences / guesses))

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _row_cost(self, sequences: int, count: int) -> float:
        return self._row_costs.get(
            (sequences.bit_length(), count.bit_length()), _assumed_row_cost(sequences.bit_length())
        )


def _assumed_row_cost(magnitude: int) -> float:
    """The more sequences there are, the more of a step is arithmetic, which a guess needs as much as any row."""
    return min(0.8, 0.2 + 0.1 * magnitude)


def _toward(old: float | None, new: float, part: float = _LEARNING) -> float:
    return new if old is None else old + min(1, part) * (new - old)
