"""The sequences that the scheduler has chosen for a step."""

from dataclasses import dataclass, field, replace

from numoe.step import SequenceRows, StateSlots, Step
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.advisor import DraftRequest

# These are indices into `Plan.models`.
SERVED = 0
DRAFT = 1


@dataclass
class Batch:
    rows: dict[Sequence, int]  # Each sequence has this many rows in the first step, without its draft tokens.
    max_steps: int = 1
    model: int = SERVED
    draft_requests: dict[Sequence, DraftRequest] = field(default_factory=dict)  # The step verifies their tokens.
    is_stale: bool = False  # A new batch would do better than the rest of this multi-step.

    def to_step(self) -> Step:
        rows_of = self._draft_rows if self.model == DRAFT else self._served_rows
        sequences = [rows_of(sequence, count) for sequence, count in self.rows.items()]
        return Step(sequences, self.model, self.max_steps)

    def _served_rows(self, sequence: Sequence, count: int) -> SequenceRows:
        start = sequence.cache.computed
        end = start + count
        recurrent = sequence.recurrent
        state = StateSlots(recurrent.source, recurrent.slot, recurrent.settled, settles=end + self.max_steps - 1)
        rows = sequence.policy.next_rows(sequence, start, end, state, self.max_steps)
        if sequence.pictures:
            begun = [picture.placed for picture in sequence.pictures if picture.placed.start < end]
            in_step = [picture for picture in begun if picture.end > start]
            rope_shift = begun[-1].rope_shift_after if begun else 0
            rows = replace(rows, pictures=in_step, rope_shift=rope_shift)
        cache = sequence.cache
        if not cache.window_pages:
            return rows
        return replace(rows, window_pages=cache.window_pages, first_window_page=cache.first_window_page)

    def _draft_rows(self, sequence: Sequence, count: int) -> SequenceRows:
        start = sequence.draft.computed
        slot = sequence.recurrent.slot
        state = StateSlots(slot, slot, sequence.draft.settled, settles=sequence.input_count - 1)
        rows = sequence.policy.next_rows(sequence, start, start + count, state, self.max_steps)
        if rows.top_logprobs is None:
            return rows
        return replace(rows, top_logprobs=None)  # Log-probabilities come from the served model.
