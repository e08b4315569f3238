"""The policy that averages the final hidden states of a text's last tokens."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from numoe.step import SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.sequence import Sequence


@dataclass
class Pooling:
    first: int  # The states from this position on are averaged. It is 0, or the last position.
    _total: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))
    _count: int = 0

    allows_drafts: ClassVar[bool] = False
    decoding_outputs: ClassVar[int] = 0

    @property
    def outputs_every_row(self) -> bool:
        return self.first == 0

    @property
    def mean(self) -> NDArray[np.float64]:
        return self._total / self._count

    def input_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def max_input_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def reusable_count(self, sequence: Sequence) -> int:
        """A text that has lost its pages is computed again, but no state is taken twice."""
        return self.first + self._count

    def is_decoding(self, sequence: Sequence) -> bool:
        return False

    def max_steps(self, sequence: Sequence) -> int:
        return 1

    def next_rows(self, sequence: Sequence, start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        tokens = sequence.tokens[start:end]
        return SequenceRows(tokens, start, sequence.cache.pages, state, returned_states=self._missing(sequence, end))

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        computed = sequence.cache.computed + row_count
        count = self._missing(sequence, computed)
        if count:
            states = np.frombuffer(result.states, np.float32).reshape(count, -1)
            self._total = self._total + states.sum(axis=0, dtype=np.float64)
            self._count += count
        if computed == len(sequence.tokens):
            sequence.finish_reason = "length"
        return computed

    def _missing(self, sequence: Sequence, end: int) -> int:
        """Returns how many of the states before `end` are still to be taken."""
        return max(0, end - self.reusable_count(sequence))
