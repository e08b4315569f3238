"""The policy that gives each of a text's tokens its log-probability."""

from dataclasses import dataclass, field
from typing import ClassVar

from numoe.step import SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.policies.logprobs import TokenLogprobs, logprobs_at
from numoe_orchestrator.engine.sequence import Sequence


@dataclass
class Scoring:
    top_logprobs: int = 0
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # Each token after the first gets an entry.

    outputs_every_row: ClassVar[bool] = True
    decoding_outputs: ClassVar[int] = 0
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
        tokens = sequence.tokens[start:end]
        return SequenceRows(tokens, start, sequence.cache.pages, state, targets, top_logprobs=self.top_logprobs)

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        # A text that has lost its pages is computed again, and so gives some of its scores a second time.
        scores = [logprobs_at(result, index, self.top_logprobs) for index in range(row_count)]
        self.logprobs[sequence.cache.computed :] = scores
        computed = sequence.cache.computed + row_count
        if computed == self.input_count(sequence):
            sequence.finish_reason = "length"
        return computed
