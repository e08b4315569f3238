"""Decides what each step holds. It owns the KV cache's pages and every sequence's length, and does no I/O."""

from collections import deque
from dataclasses import dataclass, field

from numoe.plan import MAX_OUTPUTS, PAGE_TOKENS, pages_for
from numoe.v1 import worker_pb2 as pb
from numoe.v1.inference_pb2 import Sampling

MAX_GRANT_STEPS = 256


@dataclass(eq=False)
class Sequence:
    """It generates if it has `sampling`, and otherwise scores its tokens."""

    tokens: list[int]
    sampling: Sampling | None = None
    max_length: int = 0  # of the prompt and what follows it
    stop_tokens: frozenset[int] = frozenset()
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    cached: int = 0  # how many of the tokens have their keys and values in the pages
    pages: list[int] = field(default_factory=list)
    # For benchmarks: the token for each position, whatever is sampled, and pages that outlive it.
    forced: list[int] = field(default_factory=list)
    keeps_pages: bool = False

    @property
    def inputs(self) -> int:
        """How many of its tokens go through the model. A scored text's last one is only a target."""
        return len(self.tokens) - (self.sampling is None)


@dataclass(frozen=True)
class Grant:
    rows: dict[Sequence, int]  # in the first step
    steps: int

    def segments(self) -> list[pb.Segment]:
        return [self._segment(sequence, sequence.cached + rows) for sequence, rows in self.rows.items()]

    def _segment(self, sequence: Sequence, end: int) -> pb.Segment:
        segment = pb.Segment(
            tokens=sequence.tokens[sequence.cached : end], position=sequence.cached, pages=sequence.pages
        )
        if (sampling := sequence.sampling) is None:
            segment.targets.extend(sequence.tokens[sequence.cached + 1 : end + 1])
        elif end == sequence.inputs:
            segment.sampling.CopyFrom(sampling)
            segment.stop_tokens.extend(sequence.stop_tokens)
            segment.forced.extend(sequence.forced[end : end + self.steps])
            if sampling.repeat_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
                segment.recent.extend(sequence.tokens[max(0, end - sampling.repeat_last_n) : end])
        return segment


class Scheduler:
    """Any one sequence must fit the cache. When several do not, the youngest waits and is computed again."""

    def __init__(self, pages: int, step_rows: int, max_running: int = MAX_OUTPUTS) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._pages, self._step_rows, self._max_running = pages, step_rows, min(max_running, MAX_OUTPUTS)
        self._free = list(reversed(range(pages)))  # Used pages come back on top: they are memory already.

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / self._pages

    def next_grant(self) -> Grant | None:
        """No earlier grant may still be running: this takes pages back."""
        for sequence in [s for s in self.running if s.finish_reason]:
            self._evict(sequence)
        self.waiting = deque(s for s in self.waiting if not s.finish_reason)
        self._make_room()
        self._admit()
        rows = self._fill_step()
        return Grant(rows, self._steps_for(rows)) if rows else None

    def record(self, grant: Grant, report: pb.RunReport) -> None:
        for (sequence, rows), result in zip(grant.rows.items(), report.results, strict=True):
            if not sequence.finish_reason:
                self._advance(sequence, rows, result)

    def _advance(self, sequence: Sequence, rows: int, result: pb.SegmentResult) -> None:
        if not result.tokens:
            # A text that is scored again after losing its pages gives its first scores again.
            sequence.logprobs[sequence.cached :] = result.logprobs
            sequence.cached += rows
            sequence.finish_reason = "length" if sequence.cached == sequence.inputs else None
        elif result.tokens[-1] < 0:
            sequence.finish_reason = "error"
        else:
            sequence.tokens += result.tokens
            sequence.cached = len(sequence.tokens) - 1
            if result.tokens[-1] in sequence.stop_tokens:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) >= sequence.max_length:
                sequence.finish_reason = "length"

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > len(self._free):
            return False
        sequence.pages += [self._free.pop() for _ in range(missing)]
        return True

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if not sequence.keeps_pages:
            self._free += reversed(sequence.pages)
            sequence.pages, sequence.cached = [], 0

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and not self._grow(sequence, sequence.inputs):
                self.waiting.appendleft(self.running[-1])
                self._evict(self.running[-1])

    def _admit(self) -> None:
        while (
            self.waiting
            and len(self.running) < self._max_running
            and self._grow(self.waiting[0], self.waiting[0].inputs)
        ):
            self.running.append(self.waiting.popleft())

    def _fill_step(self) -> dict[Sequence, int]:
        """Sequences that are generating go first, and prompts take the rows that are left."""
        step: dict[Sequence, int] = {}
        rows_left, outputs_left = self._step_rows, MAX_OUTPUTS
        for sequence in sorted(self.running, key=lambda s: s.inputs - s.cached > 1):
            rows = min(sequence.inputs - sequence.cached, rows_left, rows_left if sequence.sampling else outputs_left)
            if rows and outputs_left:
                step[sequence] = rows
                rows_left -= rows
                outputs_left -= 1 if sequence.sampling else rows
        return step

    def _steps_for(self, step: dict[Sequence, int]) -> int:
        if any(s.sampling is None or s.cached + rows < s.inputs for s, rows in step.items()):
            return 1
        steps = min(MAX_GRANT_STEPS, *(s.max_length - len(s.tokens) for s in step))
        for sequence in step:
            if not self._grow(sequence, sequence.inputs + steps - 1):
                steps = len(sequence.pages) * PAGE_TOKENS - sequence.inputs + 1
        return steps
