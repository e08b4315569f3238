"""Decides how many tokens to draft for a sequence, and from where.

A draft token is kept only if the served model then samples the same token, so speculation changes no output. But each
draft token's row wakes more experts. So tokens are drafted only where their cost and their acceptance rate say that
it pays.

A verdict says whether a draft token was accepted, or would have been.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.costs import DraftCosts
from numoe_orchestrator.engine.speculative.lookup import Lookup

_MIN_SPEEDUP = 1.1  # Drafting must promise this much, since it also ends a multi-step.
_USUAL_LENGTHS = (1, 2, 3, 4, 8, 16, 32)
_WATCHED_TOKENS = 6  # After an accepted draft token, the sequence takes single steps for this many tokens.
_VERDICT_DECAY = 0.95  # Each new verdict leaves the older verdicts this much of their weight.
_IDLE_DECAY = 0.995  # Each token without a verdict does the same, so that a draft model that failed is tried again.
_PRIOR_WEIGHT = 2  # An assumed acceptance rate counts as this many verdicts.

Source = Literal["lookup", "draft", "mtp"]


class DraftLengths(NamedTuple):
    least: int = 0  # This many tokens are drafted whatever they cost.
    most: int = 16


class DraftRequest(NamedTuple):
    length: int
    source: Source = "lookup"

    @property
    def from_model(self) -> bool:
        return self.source != "lookup"


@dataclass
class _Acceptance:
    prior: float
    accepted: float = 0
    trials: float = 0

    @property
    def rate(self) -> float:
        return (self.accepted + _PRIOR_WEIGHT * self.prior) / (self.trials + _PRIOR_WEIGHT)

    def note(self, is_accepted: bool) -> None:
        self.decay(_VERDICT_DECAY)
        self.accepted += is_accepted
        self.trials += 1

    def decay(self, factor: float) -> None:
        self.accepted *= factor
        self.trials *= factor


@dataclass
class _DraftHistory:
    lookup: Lookup = field(default_factory=Lookup)
    lookup_acceptance: _Acceptance = field(default_factory=lambda: _Acceptance(prior=0.3))
    model_acceptance: _Acceptance = field(default_factory=lambda: _Acceptance(prior=0.75))
    watched_until: int = 0  # The sequence takes single steps until it has this many tokens.


class DraftAdvisor:
    def __init__(self, lengths: DraftLengths, model_source: Source | None) -> None:
        """`model_source` is the kind of the draft model, if there is one."""
        self.costs = DraftCosts()
        self._is_forced = lengths.least > 0
        self._model_source = model_source
        candidates = sorted({*_USUAL_LENGTHS, lengths.least, lengths.most})
        self._lengths = [length for length in candidates if max(1, lengths.least) <= length <= lengths.most]
        self._histories: dict[Sequence, _DraftHistory] = defaultdict(_DraftHistory)

    def request_for(self, sequence: Sequence, batch_size: int) -> DraftRequest | None:
        """Returns what to draft for a sequence that decodes in a batch of this size, or None if nothing would pay."""
        if not self._lengths or not sequence.policy.allows_drafts:
            return None
        history = self._histories[sequence]
        for verdict in history.lookup.follow(sequence.tokens):
            history.lookup_acceptance.note(verdict)
        if not self._is_forced and not self.costs.is_measured(batch_size):
            return None

        options = []
        if self._model_source:
            options += self._options(history.model_acceptance.rate, batch_size, self._model_source)
        if history.lookup.has_match:
            options += self._options(history.lookup_acceptance.rate, batch_size, "lookup")
        if not options:
            return None
        speedup, request = max(options)
        if speedup < _MIN_SPEEDUP and not self._is_forced:
            return None
        return request

    def look_up(self, sequence: Sequence, count: int) -> list[int]:
        return self._histories[sequence].lookup.draft(sequence.tokens, count)

    def is_watching(self, sequence: Sequence) -> bool:
        """Returns whether a chance to draft is so likely that the scheduler should look after every token."""
        if self._is_forced:
            return True
        history = self._histories.get(sequence)
        return history is not None and len(sequence.tokens) < history.watched_until

    def note_verified(self, sequence: Sequence, request: DraftRequest, drafted: int, accepted: int) -> None:
        history = self._histories[sequence]
        if request.from_model:  # A lookup finds its own verdicts, as it follows the text.
            for _ in range(accepted):
                history.model_acceptance.note(True)
            if accepted < drafted:
                history.model_acceptance.note(False)
        history.watched_until = len(sequence.tokens)
        if accepted:
            history.watched_until += _WATCHED_TOKENS

    def note_plain_steps(self, sequences: list[Sequence], steps: int, seconds: float) -> None:
        self.costs.note_plain_steps(len(sequences), steps, seconds)
        for sequence in self._histories.keys() & sequences:
            self._histories[sequence].model_acceptance.decay(_IDLE_DECAY**steps)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def _options(self, acceptance: float, batch_size: int, source: Source) -> list[tuple[float, DraftRequest]]:
        """Returns a pair for each length: the speed-up that it is expected to give, and the request."""
        drafting_cost = 0.0 if source == "lookup" else self.costs.draft_token
        options = []
        for length in self._lengths:
            expected_tokens = (1 - acceptance ** (length + 1)) / (1 - acceptance)
            cost = 1 + length * (drafting_cost + self.costs.verified_row(batch_size, length))
            options.append((expected_tokens / cost, DraftRequest(length, source)))
        return options
