"""Makes grants. It owns the KV cache's pages and every sequence's length."""

from collections import Counter, deque
from dataclasses import dataclass, field

from numoe.errors import NumoeError, UnavailableError
from numoe.plan import MAX_OUTPUTS, MAX_UNSETTLED, PAGE_TOKENS, ModelPlan, table_room
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.engine.kv_cache.pages import Pages
from numoe_orchestrator.engine.kv_cache.states import PagesAndStates
from numoe_orchestrator.engine.sequence import NOT_NUMBERS, Explanation, Sequence
from numoe_orchestrator.engine.speculative.speculation import Lengths, Speculation, Wish

MAX_GRANT_STEPS = 256
CHUNK_ROWS = 256  # of prompts, in a step that another request's next token waits for
MAX_LOSSES = 5  # A request may be what kills the workers.
SERVED, DRAFT = 0, 1  # the plan's models


@dataclass
class Grant:
    rows: dict[Sequence, int]  # in the first step, without guesses
    steps: int
    model: int = SERVED
    wishes: dict[Sequence, Wish] = field(default_factory=dict)
    is_stale: bool = False  # A new grant would do better than the rest of this one.

    def request(self) -> pb.RunRequest:
        segments = [s.segment(rows, self.steps, self.model == DRAFT) for s, rows in self.rows.items()]
        return pb.RunRequest(model=self.model, segments=segments, steps=self.steps)


class Scheduler:
    """Any one sequence must fit the cache. When several do not, the youngest waits and is computed again."""

    def __init__(self, max_running: int = MAX_OUTPUTS, lengths: Lengths | None = None) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.pages, self.preemptions = Pages(0), 0
        self.prompt_tokens_computed = 0
        self.guess_totals: Counter[tuple[str, str]] = Counter()  # by source, and "guessed" or "accepted"
        self._max_running, self._lengths = min(max_running, MAX_OUTPUTS), lengths or Lengths()
        self._wishes: dict[Sequence, Wish] = {}  # whose guesses are not checked yet
        self._away: set[Sequence] = set()  # in a grant that is running

    def start(self, models: tuple[ModelPlan, ...], lanes: int = 1) -> None:
        """For workers with empty caches, that take so many grants at once."""
        self._models, self._lanes, self.pages, lengths = models, lanes, Pages(models[SERVED].pages), self._lengths
        if slots := max(model.slots for model in models):
            self.pages = PagesAndStates(models[SERVED].pages, slots, any(model.slots for model in models[DRAFT:]))
            lengths = Lengths(*(min(length, MAX_UNSETTLED - 1) for length in lengths))
        self.speculation = Speculation(lengths, len(models) > 1)

    def stop(self) -> list[Sequence]:
        """The caches are gone, so every sequence waits to be replayed. Returns those that are given up instead."""
        for sequence in self._away:
            sequence.losses += 1
        doomed = [s for s in self.running if not s.finish_reason and (s.losses > MAX_LOSSES or s.keeps_pages)]
        for sequence in doomed:
            sequence.fail(UnavailableError("A worker was lost while it ran this request, which is not tried again."))
        self._away.clear()
        while self.running:
            self.waiting.appendleft(self.running[-1])
            self._evict(self.running[-1])
        return doomed

    def next_grant(self) -> Grant | None:
        """Its sequences are left alone until `end`."""
        for sequence in [s for s in self._here if s.finish_reason]:
            self._evict(sequence)
        self.waiting = deque(s for s in self.waiting if not s.finish_reason)
        self._make_room()
        is_someone_due = self._admit()
        turn = self._here[: -(-len(self.running) // self._lanes)]
        if not (grant := self._wishes.keys().isdisjoint(turn) and self._guess(turn)):
            wishes, rows = {s: self._wishes.pop(s) for s in turn if s in self._wishes}, self._fill_step(turn)
            is_single = is_someone_due or bool(wishes) or any(map(self.speculation.is_watching, rows))
            grant = Grant(rows, 1 if is_single or not rows else self._steps_for(rows), wishes=wishes)
        self._away.update(grant.rows)
        return grant if grant.rows else None

    def end(self, grant: Grant) -> None:
        self._away.difference_update(grant.rows)

    def record(self, grant: Grant, report: pb.RunReport, seconds: float) -> None:
        """`seconds` have passed since the grant was sent, or since its last report."""
        results = dict(zip(grant.rows, report.results, strict=True))
        if grant.model == DRAFT:
            self._record_draft(grant, results, seconds)
            return
        if all(s.is_generating for s in results):
            if guesses := [len(s.guesses) for s in results if s.guesses]:
                self.speculation.note_checking_step(len(results), guesses, seconds)
            else:
                self.speculation.note_plain_steps(list(results), len(report.results[0].tokens), seconds)
        for sequence, result in results.items():
            if not sequence.finish_reason:
                before, has_guessed = sequence.cached, bool(sequence.guesses)
                self._advance(sequence, grant, result)
                self.prompt_tokens_computed += max(0, min(sequence.cached, sequence.prompt_length) - before)
                sequence.settled = before + 1 if has_guessed else sequence.cached
                self.pages.keep(sequence, before)
        if grant.steps > 1 and self._may_guess(list(results)):
            grant.is_stale = any(self.speculation.wish(s, len(results)) for s in results if not s.finish_reason)

    # Which sequences have pages.

    @property
    def _here(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence not in self._away]

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.speculation.forget(sequence)
        self._wishes.pop(sequence, None)
        sequence.guesses = []
        self.pages.release(sequence)

    def _make_room(self) -> None:
        for sequence in self._here:
            while sequence in self.running and not self.pages.grow(sequence, sequence.inputs):
                self.preemptions += 1
                self.waiting.appendleft(self._here[-1])
                self._evict(self._here[-1])

    def _admit(self) -> bool:
        """One whose prompt a running one is reading stays behind, to share its pages. Says if there is such a one."""
        behind: list[Sequence] = []
        while self.waiting and len(self.running) + len(behind) < self._max_running:
            sequence = self.waiting[0]
            if self.pages.is_about_to_keep(sequence, [s for s in self.running if not s.is_generating]):
                behind.append(self.waiting.popleft())
            elif self.pages.admit(sequence):
                sequence.reused = sequence.cached if sequence.reused is None else sequence.reused
                self.running.append(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(behind))
        return bool(behind)

    # What a step holds.

    def _fill_step(self, turn: list[Sequence]) -> dict[Sequence, int]:
        """Sequences that are generating go first. Prompts share the rest evenly, and the oldest takes what is left."""
        model, step = self._models[SERVED], dict[Sequence, int]()
        rows, outputs, entries = model.step_rows, MAX_OUTPUTS, table_room(model.pages)
        prompts = [s for s in turn if not s.is_generating]
        for sequence in (s for s in turn if s.is_generating):
            size = 1 + len(sequence.guesses)
            if size <= min(rows, outputs) and len(sequence.pages) <= entries:
                step[sequence], rows, outputs, entries = 1, rows - size, outputs - size, entries - len(sequence.pages)
            else:
                sequence.guesses, sequence.drafted = [], min(sequence.drafted, sequence.cached)
        rows = min(rows, max(CHUNK_ROWS, model.offload_rows)) if step else rows
        for most in (rows // len(prompts), rows) if prompts else ():
            for sequence in prompts:
                had, is_scored = step.get(sequence, 0), sequence.sampling is None
                more = min(sequence.unread - had, most, rows, outputs if is_scored else rows)
                if more and (had or (outputs and len(sequence.pages) <= entries)):
                    step[sequence], rows = had + more, rows - more
                    outputs -= more if is_scored else not had
                    entries -= 0 if had else len(sequence.pages)
        return step

    def _steps_for(self, step: dict[Sequence, int]) -> int:
        if any(s.sampling is None or s.constraint or s.cached + rows < s.inputs for s, rows in step.items()):
            return 1
        steps = min(MAX_GRANT_STEPS, *(s.max_length - len(s.tokens) for s in step))
        return min(self._room_for(list(step), steps - 1)) + 1

    def _room_for(self, sequences: list[Sequence], extra: int) -> list[int]:
        """Tries to find each one pages for so many tokens after its inputs. Returns how many it has room for."""
        entries = sum(len(s.pages) for s in self.running) + len(sequences) * (extra // PAGE_TOKENS + 1)
        for sequence in sequences if entries <= table_room(self._models[SERVED].pages) else ():
            self.pages.grow(sequence, sequence.inputs + extra)
        return [min(extra, len(s.pages) * PAGE_TOKENS - s.inputs) for s in sequences]

    def _advance(self, sequence: Sequence, grant: Grant, result: pb.SegmentResult) -> None:
        if not result.tokens:
            # A text that is scored again after losing its pages gives some scores again.
            sequence.logprobs[sequence.cached :] = result.logprobs
            sequence.cached += grant.rows[sequence]
            sequence.finish_reason = "length" if sequence.cached == sequence.inputs else None
            return
        guesses, sequence.guesses, before = sequence.guesses, [], len(sequence.tokens)
        sequence.losses = 0
        right = next((i for i, guess in enumerate(guesses) if guess != result.tokens[i]), len(guesses))
        for index in range(right + 1 if guesses else len(result.tokens)):
            if not sequence.finish_reason:
                _append(sequence, result, index)
        if sequence.error is None:
            sequence.cached = len(sequence.tokens) - 1
        sequence.drafted = min(sequence.drafted, before + right, len(sequence.tokens) - 1)
        if guesses:
            source = "draft" if grant.wishes[sequence].from_draft else "lookup"
            self.guess_totals.update({(source, "guessed"): len(guesses), (source, "accepted"): right})
            self.speculation.note_guesses(sequence, grant.wishes[sequence].from_draft, len(guesses), right)

    # Guesses.

    def _may_guess(self, turn: list[Sequence]) -> bool:
        """A step with a prompt is bound by arithmetic already."""
        return 0 < 2 * len(turn) <= self._most_outputs and all(s.is_generating for s in turn)

    @property
    def _most_outputs(self) -> int:
        return min(MAX_OUTPUTS, *(model.step_rows for model in self._models))

    def _guess(self, turn: list[Sequence]) -> Grant | None:
        """Looks guesses up, and returns a grant for those that are to come from the draft model."""
        for sequence in turn if self._may_guess(turn) else ():
            if wish := self.speculation.wish(sequence, len(turn)):
                most = min(self._most_outputs // len(turn), sequence.max_length - len(sequence.tokens)) - 1
                if count := self._room_for([sequence], min(wish.length, most))[0]:
                    self._wishes[sequence] = wish._replace(length=count)
                    sequence.guesses = [] if wish.from_draft else self.speculation.look_up(sequence, count)
        asking, rows = {s: wish.length for s, wish in self._wishes.items() if wish.from_draft and s in turn}, {}
        left, entries = self._models[-1].step_rows, table_room(self._models[-1].pages)
        for sequence in asking:
            if (lag := min(left, len(sequence.tokens) - sequence.drafted)) and len(sequence.pages) <= entries:
                rows[sequence], left, entries = lag, left - lag, entries - len(sequence.pages)
        is_behind = any(s.drafted + lag < len(s.tokens) for s, lag in rows.items())
        return Grant(rows, 1 if is_behind else min(map(asking.__getitem__, rows)), DRAFT) if rows else None

    def _record_draft(self, grant: Grant, results: dict[Sequence, pb.SegmentResult], seconds: float) -> None:
        if all(s.guesses or rows <= 2 for s, rows in grant.rows.items()):  # Catching up is not its usual cost.
            self.speculation.note_draft(
                -(-len(self.running) // self._lanes), sum(len(r.tokens) for r in results.values()), seconds
            )
        for sequence, result in results.items():
            sequence.guesses += [max(0, token) for token in result.tokens]
            reached = len(sequence.tokens) + len(sequence.guesses) - 1
            sequence.drafted = reached if result.tokens else sequence.drafted + grant.rows[sequence]
            sequence.draft_settled = min(sequence.drafted, sequence.inputs - 1)


def _append(sequence: Sequence, result: pb.SegmentResult, index: int) -> None:
    token = result.tokens[index]
    try:
        if token < 0:
            raise NumoeError(NOT_NUMBERS)
        goes_on = token not in sequence.stop_tokens and (not sequence.constraint or sequence.constraint.take(token))
    except NumoeError as error:
        sequence.fail(error)
        return
    sequence.tokens.append(token)
    if (count := sequence.top_logprobs) is not None:
        own = slice(index * count, (index + 1) * count)
        top = list(zip(result.top_tokens[own], result.top_logprobs[own], strict=True))
        sequence.explanations.append(Explanation(result.logprobs[index], top))
    sequence.finish_reason = (
        "stop" if not goes_on else "length" if len(sequence.tokens) >= sequence.max_length else None
    )
