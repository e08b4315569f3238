"""Joins admission, batching, the KV cache, speculation and recovery, to make batches and to take their results."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from numoe.limits import MAX_OUTPUTS, PAGE_TOKENS
from numoe.plan import EncoderPlan, ModelPlan
from numoe.step import SequenceResult, StepResult
from numoe_orchestrator.engine import batching, recovery
from numoe_orchestrator.engine.admission import Admission
from numoe_orchestrator.engine.batch import DRAFT, SERVED, Batch
from numoe_orchestrator.engine.kv_cache.disk import DiskTier
from numoe_orchestrator.engine.kv_cache.pages import PagedCache
from numoe_orchestrator.engine.kv_cache.states import RecurrentCache
from numoe_orchestrator.engine.kv_cache.windows import WindowPages
from numoe_orchestrator.engine.pictures import Encoding, PictureStore
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.engine.speculative.speculator import Speculator, count_accepted


@dataclass
class SchedulerTotals:
    """Counts since the service started. They go on when the workers are replaced."""

    preemptions: int = 0
    prompt_tokens_computed: int = 0
    generated_tokens: int = 0
    pictures_encoded: int = 0
    draft_tokens: Counter[str] = field(default_factory=Counter)  # The keys are values of `DraftRequest.source`.
    accepted_tokens: Counter[str] = field(default_factory=Counter)


class Scheduler:
    _model: ModelPlan
    _lanes: int
    _speculator: Speculator
    _pictures: PictureStore | None

    def __init__(
        self,
        max_running: int = MAX_OUTPUTS,
        draft_lengths: DraftLengths | None = None,
        disk: DiskTier | None = None,
        most_outputs: int = MAX_OUTPUTS,
    ) -> None:
        self._most_outputs = most_outputs
        self._disk = disk
        self.admission = Admission(PagedCache(0), min(max_running, MAX_OUTPUTS))
        self.totals = SchedulerTotals()
        self._draft_lengths = draft_lengths or DraftLengths()
        self._chunk_rows = batching.CHUNK_ROWS
        self._in_flight: set[Sequence] = set()

    def start(
        self,
        models: tuple[ModelPlan, ...],
        lanes: int = 1,
        keeps_cache: bool = False,
        encoder: EncoderPlan | None = None,
    ) -> None:
        """Starts on workers that run `lanes` batches at once. Their caches are empty, or as they were at `stop`."""
        self._model = models[SERVED]
        self._lanes = lanes
        step_rows = self._model.step_rows
        self._pictures = PictureStore(encoder.stored_rows(step_rows), step_rows) if encoder else None
        if not keeps_cache:
            self.admission.cache = _cache_for(models)
        self._speculator = Speculator(models, self._draft_lengths, self.admission.reserve_ahead)

    def stop(self) -> list[Sequence]:
        """Stops because the workers have. Returns the sequences that will not be computed again."""
        for sequence in self.admission.running:
            self._speculator.forget(sequence)
        failed = recovery.requeue_running(self.admission, self._in_flight)
        self._in_flight.clear()
        return failed

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.admission.enqueue(sequence)

    def clear(self) -> None:
        """Forgets every sequence, because no step will ever run again."""
        self.admission.waiting.clear()
        self.admission.running.clear()

    def next_batch(self) -> Batch | Encoding | None:
        """Returns None if there is nothing to run. The batch's sequences are in flight until `end`."""
        if self._disk:
            for sequence in self.admission.available(self._in_flight):
                if sequence.finish_reason:
                    self._disk.note(sequence)
        finished = self.admission.drop_finished(self._in_flight)
        preempted = self.admission.grow_running(self._in_flight)
        self.totals.preemptions += len(preempted)
        for sequence in finished + preempted:
            self._speculator.forget(sequence)
        is_any_held_back = self._admit_waiting()

        available = self.admission.available(self._in_flight)
        if self._pictures and self._pictures.limit(self.admission.running):
            is_any_held_back = True
            encoding = self._pictures.next_encoding(self.admission.running, available)
            if encoding:
                self._in_flight.add(encoding.sequence)
                return encoding
            # Sequences that can do nothing before a picture is encoded must not keep the others out of the lane.
            available.sort(key=lambda sequence: sequence.waits_for_encoder)
        sequences = available[: self._lane_size()]
        batch = self._speculator.next_draft_batch(sequences)
        if batch is None:
            batch = self._served_batch(sequences, is_any_held_back)
        if not batch.rows:
            return None
        self._in_flight.update(batch.rows)
        return batch

    def record(self, batch: Batch, step_result: StepResult, seconds: float) -> None:
        """Takes a result that came `seconds` after the batch was sent, or after the batch's previous result."""
        results = dict(zip(batch.rows, step_result, strict=True))
        if batch.model == DRAFT:
            self._speculator.take_drafts(batch, results, self._lane_size(), seconds)
            return
        self._speculator.time_served_steps(results, seconds)
        prompt_rows = sum(count for sequence, count in batch.rows.items() if not sequence.is_decoding)
        self._chunk_rows = batching.next_chunk_rows(self._chunk_rows, prompt_rows, seconds)
        for sequence, result in results.items():
            if not sequence.finish_reason:
                self._advance(sequence, batch, result)
        if batch.max_steps > 1:
            batch.is_stale = self._speculator.would_draft(list(results))

    def end(self, batch: Batch) -> None:
        self._in_flight.difference_update(batch.rows)

    def end_encoding(self, encoding: Encoding, is_done: bool) -> None:
        assert self._pictures
        self._pictures.end(encoding, is_done)
        self._in_flight.discard(encoding.sequence)
        self.totals.pictures_encoded += is_done

    def end_restoring(self, sequence: Sequence, page_count: int) -> None:
        self._in_flight.discard(sequence)
        if page_count:
            self.admission.cache.take_restored(sequence, page_count)

    def _admit_waiting(self) -> bool:
        """Returns whether any sequence was held back. A sequence is in flight while the disk fills its pages."""
        already_running = len(self.admission.running)
        is_any_held_back = self.admission.admit_waiting()
        if self._disk:
            self._in_flight.update(filter(self._disk.start_restoring, self.admission.running[already_running:]))
        return is_any_held_back

    def _lane_size(self) -> int:
        return math.ceil(len(self.admission.running) / self._lanes)

    def _served_batch(self, sequences: list[Sequence], is_any_held_back: bool) -> Batch:
        rows = batching.fill_step(sequences, self._model, self._chunk_rows, self._most_outputs)
        batch = Batch(rows, draft_requests=self._speculator.hand_over(sequences, rows))
        must_look_again = is_any_held_back or batch.draft_requests or self._speculator.is_watching(rows)
        if rows and not must_look_again:
            extra_steps = batching.allowed_steps(rows) - 1
            batch.max_steps = 1 + self.admission.reserve_ahead(list(rows), extra_steps)
        return batch

    def _advance(self, sequence: Sequence, batch: Batch, result: SequenceResult) -> None:
        old_computed = sequence.cache.computed
        old_length = len(sequence.tokens)
        drafted = len(sequence.draft.tokens)
        accepted = 0
        if drafted:
            accepted = count_accepted(sequence.draft.tokens, result.tokens)
            result = replace(result, tokens=result.tokens[: accepted + 1])

        sequence.cache.computed = sequence.policy.take(sequence, batch.rows[sequence], result)
        self.admission.cache.commit(sequence, old_computed, had_drafts=drafted > 0)
        has_filled_a_page = sequence.cache.computed // PAGE_TOKENS > old_computed // PAGE_TOKENS
        if self._disk and has_filled_a_page:
            self._disk.note(sequence)
        if old_computed < sequence.prompt_length:
            self.totals.prompt_tokens_computed += min(sequence.cache.computed, sequence.prompt_length) - old_computed

        if result.tokens:
            self.totals.generated_tokens += len(sequence.tokens) - old_length
            sequence.worker_losses = 0
            self._speculator.roll_back(sequence, old_length, accepted)
        if drafted:
            request = batch.draft_requests[sequence]
            self._speculator.note_verified(sequence, request, drafted, accepted)
            self.totals.draft_tokens[request.source] += drafted
            self.totals.accepted_tokens[request.source] += accepted


def _cache_for(models: tuple[ModelPlan, ...]) -> PagedCache:
    pages = models[SERVED].pages
    slots = max(model.slots for model in models)
    windows = WindowPages(models[SERVED]) if models[SERVED].window_pages else None
    if not slots:
        return PagedCache(pages, windows)
    draft_has_states = any(model.slots for model in models[DRAFT:])
    return RecurrentCache(pages, slots, draft_has_states, windows)
