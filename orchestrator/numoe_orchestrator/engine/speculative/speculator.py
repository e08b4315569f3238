"""Gets draft tokens for a batch's sequences, and keeps the draft model in step with the served model."""

from collections.abc import Callable, Collection, Mapping

from numoe.limits import MAX_OUTPUTS, MAX_UNSETTLED
from numoe.plan import ModelPlan
from numoe.step import SequenceResult
from numoe_orchestrator.engine.batch import DRAFT, Batch
from numoe_orchestrator.engine.batching import fill_draft_step
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.advisor import DraftAdvisor, DraftLengths, DraftRequest, Source

# This tries to find the sequences pages for so many more tokens, and returns how many they have room for.
ReservePages = Callable[[list[Sequence], int], int]


class Speculator:
    def __init__(self, models: tuple[ModelPlan, ...], lengths: DraftLengths, reserve_pages: ReservePages) -> None:
        if any(model.slots for model in models):
            # A recurrent state stays behind the draft tokens, and can be only so far behind.
            lengths = DraftLengths(min(lengths.least, MAX_UNSETTLED - 1), min(lengths.most, MAX_UNSETTLED - 1))
        self._draft_model = models[DRAFT] if len(models) > DRAFT else None
        self._has_predictor = models[-1].is_predictor
        model_source: Source = "mtp" if self._has_predictor else "draft"
        self._advisor = DraftAdvisor(lengths, model_source if self._draft_model else None)
        # A draft model that has kept up is never more tokens behind than this.
        self._usual_draft_rows = 1 + lengths.most if self._has_predictor else 2
        self._reserve_pages = reserve_pages
        self._max_outputs = min(MAX_OUTPUTS, *(model.step_rows for model in models))
        self._unverified: dict[Sequence, DraftRequest] = {}

    def next_draft_batch(self, sequences: list[Sequence]) -> Batch | None:
        """Drafts by lookup at once, and returns a batch for the tokens that the draft model is to draft, if any."""
        if not self._unverified.keys().isdisjoint(sequences):
            return None  # Their draft tokens are ready for the served model.
        if not self._may_draft(sequences):
            return None
        for sequence in sequences:
            self._request_drafts(sequence, len(sequences))
        if self._draft_model is None:
            return None

        requested = [sequence for sequence in sequences if sequence in self._unverified]
        from_model = [sequence for sequence in requested if self._unverified[sequence].from_model]
        rows = fill_draft_step(from_model, self._draft_model)
        if not rows:
            return None
        is_behind = any(sequence.draft.computed + count < len(sequence.tokens) for sequence, count in rows.items())
        if is_behind:
            return Batch(rows, model=DRAFT)
        return Batch(rows, min(self._unverified[sequence].length for sequence in rows), DRAFT)

    def take_drafts(
        self, batch: Batch, results: Mapping[Sequence, SequenceResult], batch_size: int, seconds: float
    ) -> None:
        """Takes the draft model's result. The served model will verify it in a batch of `batch_size` sequences."""
        was_catching_up = any(
            count > self._usual_draft_rows and not sequence.draft.tokens for sequence, count in batch.rows.items()
        )
        if not was_catching_up:  # Catching up is not the draft model's usual cost.
            token_count = sum(len(result.tokens) for result in results.values())
            self._advisor.costs.note_draft_steps(batch_size, token_count, seconds)

        for sequence, result in results.items():
            draft = sequence.draft
            # A draft model whose logits are not numbers gives NOT_A_TOKEN. Any real token will do in its place.
            draft.tokens += [max(0, token) for token in result.tokens]
            if result.tokens:
                draft.computed = len(sequence.tokens) + len(draft.tokens) - 1
            else:
                draft.computed += batch.rows[sequence]
            draft.settled = min(draft.computed, sequence.input_count - 1)

    def hand_over(self, sequences: list[Sequence], scheduled: Collection[Sequence]) -> dict[Sequence, DraftRequest]:
        """Returns the sequences' draft requests to a step of the served model.

        A sequence that is not among those scheduled, because the step is full, loses its draft tokens.
        """
        requests = {}
        for sequence in sequences:
            if sequence in self._unverified:
                requests[sequence] = self._unverified.pop(sequence)
            if sequence not in scheduled and sequence.is_decoding:
                self.roll_back(sequence, sequence.cache.computed)
        return requests

    def roll_back(self, sequence: Sequence, length: int, accepted: int = 0) -> None:
        """Drops the draft tokens, which followed `length` tokens, and what the draft model has computed wrongly.

        A predictor has read its own hidden states for them, so it reads the accepted ones again with the true states.
        """
        valid_length = length if self._has_predictor else length + accepted
        sequence.draft.tokens = []
        sequence.draft.computed = min(sequence.draft.computed, valid_length, len(sequence.tokens) - 1)

    def note_verified(self, sequence: Sequence, request: DraftRequest, drafted: int, accepted: int) -> None:
        self._advisor.note_verified(sequence, request, drafted, accepted)

    def time_served_steps(self, results: Mapping[Sequence, SequenceResult], seconds: float) -> None:
        """Learns from the time of steps that only decode. Call this before the sequences take their results."""
        sequences = list(results)
        if not all(sequence.is_decoding for sequence in sequences):
            return
        draft_lengths = [len(sequence.draft.tokens) for sequence in sequences if sequence.draft.tokens]
        if draft_lengths:
            self._advisor.costs.note_verifying_step(len(sequences), draft_lengths, seconds)
        else:
            steps = len(results[sequences[0]].tokens)
            self._advisor.note_plain_steps(sequences, steps, seconds)

    def would_draft(self, sequences: list[Sequence]) -> bool:
        """Returns whether drafting would now pay for any of a batch's sequences."""
        if not self._may_draft(sequences):
            return False
        unfinished = (sequence for sequence in sequences if not sequence.finish_reason)
        return any(self._advisor.request_for(sequence, len(sequences)) for sequence in unfinished)

    def is_watching(self, sequences: Collection[Sequence]) -> bool:
        """Returns whether a multi-step would be likely to pass over a chance to draft."""
        return any(map(self._advisor.is_watching, sequences))

    def forget(self, sequence: Sequence) -> None:
        self._advisor.forget(sequence)
        self._unverified.pop(sequence, None)
        sequence.draft.tokens = []

    def _may_draft(self, sequences: list[Sequence]) -> bool:
        if not sequences or 2 * len(sequences) > self._max_outputs:
            return False
        # A step that has a prompt is bound by arithmetic already.
        return all(sequence.is_decoding for sequence in sequences)

    def _request_drafts(self, sequence: Sequence, batch_size: int) -> None:
        request = self._advisor.request_for(sequence, batch_size)
        if request is None:
            return
        max_new_tokens = min(self._max_outputs // batch_size, sequence.policy.max_steps(sequence))
        length = self._reserve_pages([sequence], min(request.length, max_new_tokens - 1))
        if not length:
            return
        self._unverified[sequence] = DraftRequest(length, request.source)
        sequence.draft.tokens = [] if request.from_model else self._advisor.look_up(sequence, length)


def count_accepted(draft_tokens: list[int], sampled: list[int]) -> int:
    """Returns how many draft tokens, from the first on, are those that the served model has sampled."""
    for index, token in enumerate(draft_tokens):
        if token != sampled[index]:
            return index
    return len(draft_tokens)
