"""The whole scheduler against a model of the workers, in which a token is a hash of what its pages hold."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS, RING_ROWS
from numoe.step import SequenceResult
from numoe.step_proto import step_from_proto, step_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.engine.batch import DRAFT, SERVED
from numoe_orchestrator.engine.batching import CHUNK_ROWS
from numoe_orchestrator.engine.policies.scoring import Scoring
from numoe_orchestrator.engine.scheduler import Scheduler
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_worker.executor.step_checks import check_step
from tests.orchestrator.engine.sequences import PAGES, generation, plan, scoring

VOCABULARY = 50
NO_DRAFTS = DraftLengths(0, 0)


def chaotic(context):
    return hash(tuple(context)) % VOCABULARY


def repetitive(context):
    """Mostly gives the token that came nine tokens ago."""
    if len(context) > 9 and hash(tuple(context)) % 7:
        return context[-9]
    return chaotic(context)


def always_repeating(context):
    return context[max(0, len(context) - 9)]


def cyclic(context):
    return context[-20]


class Workers:
    """Each model is a function from a context to its next token.

    A step takes a second, and `row_seconds` more for each further row. A draft's step takes `draft_seconds` of that.
    """

    def __init__(
        self,
        *models,
        pages=PAGES,
        step_rows=64,
        lengths=NO_DRAFTS,
        row_seconds=0.2,
        draft_seconds=0.05,
        lanes=1,
        slots=0,
    ):
        self.plan = plan(pages, step_rows, slots)
        self.scheduler = Scheduler(draft_lengths=lengths)
        self.seconds = 0
        self.rows = Counter()
        self._models = models
        self._lanes = lanes
        self._row_seconds = row_seconds
        self._draft_seconds = draft_seconds
        self.restart()

    def restart(self):
        self.scheduler.stop()
        self.scheduler.start((self.plan,) * len(self._models), self._lanes)
        self._caches = ({}, {})
        self._states = ({}, {})
        self._batches = []

    def turn(self, most_steps=1000):
        """Fills the lanes, and then runs the oldest batch and returns it."""
        while len(self._batches) < self._lanes:
            batch = self.scheduler.next_batch()
            if batch is None:
                break
            self._batches.append(batch)
        if not self._batches:
            return None
        batch = self._batches.pop(0)
        self._run(batch, most_steps)
        self.scheduler.end(batch)
        return batch

    def finish(self, *sequences):
        self.scheduler.add(sequences)
        while self.turn():
            pass
        return sequences[0]

    def _run(self, batch, most_steps):
        step = batch.to_step()
        check_step(step_from_proto(step_to_proto(step)), self.plan, VOCABULARY)
        sequences = step.sequences
        for _ in range(min(most_steps, step.max_steps)):
            row_count = sum(len(rows.tokens) for rows in sequences)
            seconds = 1 + self._row_seconds * (row_count - 1)
            if step.model == DRAFT:
                seconds *= self._draft_seconds
            self.seconds += seconds
            self.rows[step.model] += row_count

            results = [self._compute(rows, step.model) for rows in sequences]
            self.scheduler.record(batch, results, seconds)
            sequences = [self._following(rows, result) for rows, result in zip(sequences, results, strict=True)]
            if batch.is_stale or any(set(rows.tokens) & set(rows.stop_tokens) for rows in sequences):
                break

    def _compute(self, rows, model):
        cache = self._caches[model]
        next_token = self._models[model]
        end = rows.position + len(rows.tokens)
        places = [(rows.pages[position // PAGE_TOKENS], position % PAGE_TOKENS) for position in range(end)]
        cache.update(zip(places[rows.position :], rows.tokens, strict=True))
        context = [cache[place] for place in places]
        if self.plan.slots:
            self._recur(rows, self._states[model], context)

        result = SequenceResult()
        for index, target in enumerate(rows.targets):
            result.logprobs.append(next_token([*context[: rows.position + index + 1], target]))
        if rows.sampler:
            result.tokens = [next_token(context[:length]) for length in range(end - rows.draft_count, end + 1)]
        return result

    def _recur(self, rows, slots, context):
        """A state is the tokens that it has taken in. With its ring and the step's rows, it must give the context."""
        state, ring = slots.get(rows.state.source, ([], {}))
        if not rows.state.settled:
            state = []
        behind = range(max(0, rows.state.settled - 3), rows.position)
        assert state == context[: rows.state.settled]
        assert [ring[position % RING_ROWS] for position in behind] == context[behind.start : rows.position]
        ring = dict(ring)
        for position, token in enumerate(rows.tokens, rows.position):
            ring[position % RING_ROWS] = token
        slots[rows.state.slot] = (context[: rows.state.settles], ring)

    def _following(self, rows, result):
        """Returns the rows with which a multi-step goes on."""
        end = rows.position + len(rows.tokens)
        state = replace(rows.state, source=rows.state.slot, settled=min(end, rows.state.settles))
        return replace(rows, tokens=result.tokens, position=end, state=state)


def alone(model, tokens, length, stops=()):
    tokens = [*tokens, model(tokens)]
    while len(tokens) < length and tokens[-1] not in stops:
        tokens.append(model(tokens))
    return tokens


requests = st.tuples(st.integers(2, 150), st.integers(0, 100), st.booleans(), st.integers(0, 6), st.integers(0, 2))
setups = st.sampled_from(
    [
        ((chaotic,), NO_DRAFTS),
        ((repetitive,), DraftLengths(0, 16)),
        ((repetitive,), DraftLengths(5, 5)),
        ((repetitive, always_repeating), DraftLengths(3, 8)),
    ]
)


@settings(max_examples=250)
@given(st.lists(requests, min_size=1, max_size=7), st.sampled_from([1, 5, 64, 300]), setups, st.randoms())
def test_every_sequence_ends_as_it_would_alone(asked, step_rows, setup, random):
    """Prompts share prefixes, pages run out, workers are lost, and draft tokens are right and wrong."""
    models, lengths = setup
    lanes = random.choice([1, 1, 3])
    workers = Workers(*models, step_rows=step_rows, lengths=lengths, lanes=lanes, slots=random.choice([0, 0, 2, 5]))
    arrivals = {}
    prompts = {}
    for prompt_length, new, stops, arrival, variant in asked:
        prompt = [(i * i + variant * (i > 40)) % VOCABULARY for i in range(prompt_length)]
        stop_tokens = frozenset({7} if stops else ())
        sequence = generation(prompt, new, stop_tokens=stop_tokens) if new else scoring(prompt)
        arrivals[sequence] = arrival
        prompts[sequence] = prompt
    cancelled = random.choice(list(prompts)) if random.random() < 0.3 else None

    for turn in range(100_000):
        workers.scheduler.add(sequence for sequence, arrival in arrivals.items() if arrival == turn)
        if turn == 11 and random.random() < 0.5:
            workers.restart()
        if turn == 8 and cancelled:
            cancelled.finish_reason = "abort"
        if not workers.turn(random.choice([1, 3, 1000])) and turn > 8:
            break

    assert workers.scheduler.admission.cache.usage == 0
    prompts.pop(cancelled, None)
    model = models[SERVED]
    for sequence, prompt in prompts.items():
        policy = sequence.policy
        if isinstance(policy, Scoring):
            assert [each.logprob for each in policy.logprobs] == [
                model(prompt[: end + 1]) for end in range(1, len(prompt))
            ]
        else:
            expected = alone(model, prompt, policy.max_length, policy.stop_tokens)
            assert sequence.tokens == expected
            assert sequence.finish_reason == ("stop" if expected[-1] in policy.stop_tokens else "length")


def test_the_prefix_cache_forgets_the_least_recently_used_pages_last_page_first():
    def reused(token):
        return workers.finish(generation([token] * 97, 1)).cache.reused

    workers = Workers(chaotic)
    assert [reused(token) for token in (1, 2, 1, 3, 1, 3, 2)] == [0, 0, 96, 0, 96, 96, 32]


def test_a_second_turn_reuses_the_first_turns_answer():
    workers = Workers(chaotic)
    first = workers.finish(generation(range(40), 60))
    assert workers.finish(generation([*first.tokens, 1, 2], 1)).cache.reused == 96


def test_requests_that_arrive_together_read_their_prompt_once_and_share_its_pages():
    workers = Workers(chaotic)
    sequences = [generation([3] * 130, 20) for _ in range(4)]
    workers.finish(*sequences)
    assert [sequence.cache.reused for sequence in sequences] == [0, 128, 128, 128]
    assert workers.rows[SERVED] == 130 + 3 * 2 + 4 * 19
    assert workers.scheduler.totals.preemptions == 0


def test_a_recurrent_model_goes_on_from_its_last_turn_and_learns_where_prompts_part():
    def reused(*tail):
        return workers.finish(generation([*[1] * 70, *tail], 1)).cache.reused

    workers = Workers(chaotic, pages=40, slots=4)
    assert [reused(*[2] * 40), reused(*[2] * 36, *[3] * 40), reused(*[4] * 30), reused(*[5] * 30)] == [0, 96, 0, 64]
    together = [generation([6] * 140, 20) for _ in range(3)]
    workers.finish(*together)
    assert [sequence.cache.reused for sequence in together] == [0, 128, 128]


def test_long_prompts_go_in_chunks_between_other_requests_tokens():
    workers = Workers(chaotic, pages=200, step_rows=2048)
    running = generation([1], 100)
    workers.scheduler.add([running])
    workers.turn(1)
    long = generation([2] * 2000, 1)
    short = generation([3] * 10, 1)
    workers.scheduler.add([long, short])
    assert workers.turn().rows == {running: 1, long: CHUNK_ROWS - 10, short: 10}


def test_a_burst_of_equal_prompts_is_answered_in_order():
    workers = Workers(chaotic, pages=200, step_rows=2048)
    burst = [generation([number] * 400, 1) for number in range(7)]
    workers.scheduler.add(burst)
    rows_read, answered_at = 0, {}
    while len(answered_at) < 7:
        rows_read += sum(workers.turn().rows.values())
        answered_at = {each: rows_read for each in burst if each.finish_reason} | answered_at
    times = [answered_at[each] for each in burst]
    assert (times == sorted(times), times[-1]) == (True, 2800)
    assert times[3] <= 0.65 * times[-1]


def test_a_priority_is_a_head_start_in_the_queue():
    scheduler = Scheduler()
    ancient, earlier, urgent = (generation([1], 1) for _ in range(3))
    ancient.arrived -= 100
    urgent.priority = 1
    scheduler.add([ancient, earlier, urgent])
    assert list(scheduler.admission.waiting) == [ancient, urgent, earlier]


def test_a_request_that_keeps_losing_its_workers_is_given_up():
    workers = Workers(chaotic)
    sequence = generation([1], 9)
    workers.scheduler.add([sequence])
    losses = 0
    while workers.scheduler.next_batch():
        workers.restart()
        losses += 1
    assert (losses, sequence.finish_reason) == (6, "error")


@pytest.mark.parametrize(
    ("models", "costs", "least", "most"),
    [
        ((cyclic,), {}, 3, 5),
        ((cyclic,), {"row_seconds": 1}, 0.98, 1),
        ((chaotic,), {}, 0.99, 1),
        ((chaotic, chaotic), {}, 2.3, 4),
        ((chaotic, cyclic), {}, 0.95, 1),
        ((chaotic, chaotic), {"draft_seconds": 1}, 0.93, 1),
    ],
    ids=["lookup", "costly rows", "nothing to look up", "good draft", "bad draft", "slow draft"],
)
def test_speculation_goes_only_as_far_as_it_pays(models, costs, least, most):
    plain = Workers(*models, pages=40, lengths=NO_DRAFTS, **costs)
    drafting = Workers(*models, pages=40, lengths=DraftLengths(), **costs)
    assert plain.finish(generation(range(20), 1000)).tokens == drafting.finish(generation(range(20), 1000)).tokens
    assert least <= plain.seconds / drafting.seconds <= most + 1e-9


@pytest.mark.parametrize(
    ("changes", "steps", "cause"),
    [
        ({"tokens": [VOCABULARY]}, 1, "tokens"),
        ({"tokens": [1] * 65, "pages": [0, 1, 2]}, 1, "rows"),
        ({"pages": [PAGES]}, 1, "pages"),
        ({"position": 32}, 1, "positions"),
        ({"position": -1}, 1, "positions"),
        ({"position": 30, "sampler": {}}, 3, "positions"),
        ({"targets": [1, 2]}, 1, "outputs"),
        ({"recent": [1], "sampler": {"repeat_last_n": 5000}}, 1, "recent tokens"),
        ({}, 2, "steps"),
        ({"tokens": [1, 2], "draft_count": 1, "sampler": {}}, 2, "steps"),
        ({"draft_count": 1, "sampler": {}}, 1, "draft tokens"),
        ({"mask": b"abcd", "sampler": {}}, 1, "masks"),
        ({"biases": {VOCABULARY: 1}, "sampler": {}}, 1, "tokens"),
        ({"state": {"slot": 2}}, 1, "states"),
        ({"position": 13, "state": {"settles": 14}}, 1, "states"),
        ({"position": 5, "state": {"settled": 6, "settles": 6}}, 1, "states"),
        ({"sampler": {}}, 13, "states"),
        ({"top_logprobs": 21, "sampler": {}}, 1, "likeliest"),
    ],
)
def test_a_worker_checks_a_step_before_the_kernels_see_it(changes, steps, cause):
    with pytest.raises(InputError, match=cause):
        check_step(
            step_from_proto(pb.Step(sequences=[{"tokens": [1], "pages": [0]} | changes], max_steps=steps)),
            plan(slots=2),
            VOCABULARY,
        )
