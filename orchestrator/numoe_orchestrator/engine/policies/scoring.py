"""The policy that gives each of a text's tokens its log-probability."""

from dataclasses import dataclass, field
from typing import ClassVar

from numoe.step import SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.sequence import Sequence


@dataclass
class Scoring:
    logprobs: list[float] = field(default_factory=list)  # Each token after the first gets an entry.

    outputs_every_row: ClassVar[bool] = True
    allows_drafts: ClassVar[bool] = False

    def input_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1  # The last token is only a target.

    def max_input_count(self, sequence: Sequence) -> int:
        return self.input_count(sequence)

    def reusable_count(self, sequence: Sequence) -> int:
        return len(self.logprobs)

    def is_decoding(self, sequence: Sequence) -> bool:
        return False

    def max_steps(self, sequence: Sequence) -> int:
        return 1

    def next_rows(self, sequence: Sequence, start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        targets = sequence.tokens[start + 1 : end + 1]
        return SequenceRows(sequence.tokens[start:end], start, sequence.cache.pages, state, targets)

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        # A text that has lost its pages is computed again, and so gives some of its scores a second time.
        self.logprobs[sequence.cache.computed :] = result.logprobs
        computed = sequence.cache.computed + row_count
        if computed == self.input_count(sequence):
            sequence.finish_reason = "length"
        return computed
