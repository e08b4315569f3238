"""The scheduler against a model of the workers, in which a token is a hash of what its pages hold."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, RING_ROWS, ModelPlan
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.engine.scheduler import CHUNK_ROWS, DRAFT, Scheduler
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.engine.speculative.lookup import Lookup
from numoe_orchestrator.engine.speculative.speculation import Lengths
from numoe_orchestrator.requests import sampling
from numoe_worker.executor.steps import check_grant

VOCABULARY, PAGES = 50, 8
NO_GUESSES = Lengths(0, 0)


def plan(pages=PAGES, step_rows=64, slots=0):
    return ModelPlan("", "none", pages, step_rows, (), (), slots=slots)


def chaotic(context):
    return hash(tuple(context)) % VOCABULARY


def repetitive(context):
    """Mostly what came nine tokens ago."""
    return context[-9] if len(context) > 9 and hash(tuple(context)) % 7 else chaotic(context)


def generation(tokens, new, **options):
    return Sequence(list(tokens), sampling.resolve(), len(tokens) + new, **options)


class Workers:
    """A step takes a second, and so many more for each further row."""

    def __init__(
        self,
        *followers,
        pages=PAGES,
        step_rows=64,
        lengths=NO_GUESSES,
        row_seconds=0.2,
        draft_seconds=0.05,
        lanes=1,
        slots=0,
    ):
        self.plan, self.followers, self.costs = plan(pages, step_rows, slots), followers, (row_seconds, draft_seconds)
        self.scheduler, self.lanes, self.seconds, self.rows = Scheduler(lengths=lengths), lanes, 0, Counter()
        self.restart()

    def restart(self):
        self.scheduler.stop()
        self.scheduler.start((self.plan,) * len(self.followers), self.lanes)
        self.caches, self.states, self.grants = ({}, {}), ({}, {}), []

    def turn(self, most_steps=1000):
        """Fills the lanes, and runs the oldest grant."""
        while len(self.grants) < self.lanes and (grant := self.scheduler.next_grant()):
            self.grants.append(grant)
        if grant := self.grants and self.grants.pop(0):
            request = grant.request()
            check_grant(request, self.plan, VOCABULARY)
            for _ in range(min(most_steps, grant.steps)):
                rows = sum(len(s.tokens) for s in request.segments)
                seconds = (1 + self.costs[0] * (rows - 1)) * (self.costs[1] if grant.model == DRAFT else 1)
                self.seconds, self.rows[grant.model] = self.seconds + seconds, self.rows[grant.model] + rows
                results = [self._step(s, grant.model) for s in request.segments]
                self.scheduler.record(grant, pb.RunReport(results=results), seconds)
                if grant.is_stale or any(set(s.tokens) & set(s.stop_tokens) for s in request.segments):
                    break
            self.scheduler.end(grant)
        return grant

    def finish(self, *sequences):
        self.scheduler.waiting += sequences
        while self.turn():
            pass
        return sequences[0]

    def _step(self, s, model):
        cache, follower = self.caches[model], self.followers[model]
        slots = [(s.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(s.position + len(s.tokens))]
        cache.update(zip(slots[s.position :], s.tokens, strict=True))
        context = [cache[slot] for slot in slots]
        if self.plan.slots:
            self._recur(s, self.states[model], context)
        scores = [follower([*context[: s.position + i + 1], target]) for i, target in enumerate(s.targets)]
        ends = range(len(context) - s.guesses, len(context) + 1) if s.HasField("sampling") else ()
        s.position, s.tokens[:] = len(context), [follower(context[:end]) for end in ends]
        return pb.SegmentResult(tokens=s.tokens, logprobs=scores)

    def _recur(self, s, slots, context):
        """A state is the tokens that it has taken in. With its ring and the step's rows, it must give the context."""
        state, ring = slots.get(s.state.source, ([], {}))
        state, behind = state if s.state.settled else [], range(max(0, s.state.settled - 3), s.position)
        assert (state, [ring[at % RING_ROWS] for at in behind]) == (
            context[: s.state.settled],
            context[behind.start : s.position],
        )
        slots[s.state.slot] = (
            context[: s.state.settles],
            ring | {(s.position + i) % RING_ROWS: t for i, t in enumerate(s.tokens)},
        )
        s.state.source, s.state.settled = s.state.slot, min(len(context), s.state.settles)


def alone(follower, tokens, length, stops=()):
    tokens = [*tokens, follower(tokens)]
    while len(tokens) < length and tokens[-1] not in stops:
        tokens.append(follower(tokens))
    return tokens


requests = st.tuples(st.integers(2, 150), st.integers(0, 100), st.booleans(), st.integers(0, 6), st.integers(0, 2))
setups = st.sampled_from(
    [
        ((chaotic,), NO_GUESSES),
        ((repetitive,), Lengths(0, 16)),
        ((repetitive,), Lengths(5, 5)),
        ((repetitive, lambda context: context[max(0, len(context) - 9)]), Lengths(3, 8)),
    ]
)


@settings(max_examples=250)
@given(st.lists(requests, min_size=1, max_size=7), st.sampled_from([1, 5, 64, 300]), setups, st.randoms())
def test_every_sequence_ends_as_it_would_alone(asked, step_rows, setup, random):
    """Prompts share prefixes, pages run out, workers are lost, and guesses are right and wrong."""
    workers, follower, sequences = (
        Workers(
            *setup[0],
            step_rows=step_rows,
            lengths=setup[1],
            lanes=random.choice([1, 1, 3]),
            slots=random.choice([0, 0, 2, 5]),
        ),
        setup[0][0],
        [],
    )
    for prompt, new, stops, arrival, kind in asked:
        tokens = [(i * i + kind * (i > 40)) % VOCABULARY for i in range(prompt)]
        sequence = generation(tokens, new, stop_tokens=frozenset({7} if stops else ())) if new else Sequence(tokens[:])
        sequences.append((sequence, tokens, arrival))
    cancelled = random.choice(sequences)[0] if random.random() < 0.3 else None
    for turn in range(100_000):
        workers.scheduler.waiting += [sequence for sequence, _, arrival in sequences if arrival == turn]
        if turn == 11 and random.random() < 0.5:
            workers.restart()
        if turn == 8 and cancelled:
            cancelled.finish_reason = "abort"
        if not workers.turn(random.choice([1, 3, 1000])) and turn > 8:
            break
    assert workers.scheduler.pages.usage == 0
    for sequence, tokens, _ in (each for each in sequences if each[0] is not cancelled):
        if sequence.sampling is None:
            assert sequence.logprobs == [follower(tokens[: end + 1]) for end in range(1, len(tokens))]
        else:
            expected = alone(follower, tokens, sequence.max_length, sequence.stop_tokens)
            assert sequence.tokens == expected
            assert sequence.finish_reason == ("stop" if expected[-1] in sequence.stop_tokens else "length")


def test_the_prefix_cache_forgets_the_least_recently_used_pages_last_page_first():
    def reused(token):
        return workers.finish(generation([token] * 97, 1)).reused

    workers = Workers(chaotic)
    assert [reused(token) for token in (1, 2, 1, 3, 1, 3, 2)] == [0, 0, 96, 0, 96, 96, 32]


def test_a_second_turn_reuses_the_first_turns_answer():
    workers = Workers(chaotic)
    first = workers.finish(generation(range(40), 60))
    assert workers.finish(generation([*first.tokens, 1, 2], 1)).reused == 96


def test_requests_that_arrive_together_read_their_prompt_once_and_share_its_pages():
    workers, sequences = Workers(chaotic), [generation([3] * 130, 20) for _ in range(4)]
    workers.finish(*sequences)
    assert [sequence.reused for sequence in sequences] == [0, 128, 128, 128]
    assert (workers.rows[0], workers.scheduler.preemptions) == (130 + 3 * 2 + 4 * 19, 0)


def test_a_recurrent_model_goes_on_from_its_last_turn_and_learns_where_prompts_part():
    def reused(*tail):
        return workers.finish(generation([*[1] * 70, *tail], 1)).reused

    workers = Workers(chaotic, pages=40, slots=4)
    assert [reused(*[2] * 40), reused(*[2] * 36, *[3] * 40), reused(*[4] * 30), reused(*[5] * 30)] == [0, 96, 0, 64]
    together = [generation([6] * 140, 20) for _ in range(3)]
    workers.finish(*together)
    assert [sequence.reused for sequence in together] == [0, 128, 128]


def test_long_prompts_go_in_chunks_between_other_requests_tokens():
    workers, running = Workers(chaotic, pages=200, step_rows=2048), generation([1], 100)
    workers.scheduler.waiting.append(running)
    workers.turn(1)
    workers.scheduler.waiting += (long := generation([2] * 2000, 1), short := generation([3] * 10, 1))
    assert workers.turn().rows == {running: 1, long: CHUNK_ROWS - 10, short: 10}


def test_a_request_that_keeps_losing_its_workers_is_given_up():
    workers, sequence = Workers(chaotic), generation([1], 9)
    workers.scheduler.waiting.append(sequence)
    losses = 0
    while workers.scheduler.next_grant():
        workers.restart()
        losses += 1
    assert (losses, sequence.finish_reason) == (6, "error")


def cyclic(context):
    return context[-20]


@pytest.mark.parametrize(
    ("followers", "costs", "least", "most"),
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
def test_guessing_goes_only_as_far_as_it_pays(followers, costs, least, most):
    plain, guessing = (Workers(*followers, pages=40, lengths=lengths, **costs) for lengths in (NO_GUESSES, Lengths()))
    assert plain.finish(generation(range(20), 1000)).tokens == guessing.finish(generation(range(20), 1000)).tokens
    assert least <= plain.seconds / guessing.seconds <= most + 1e-9


def test_lookup_prefers_a_long_match_and_never_one_that_straddles_tokens():
    def guess(tokens):
        lookup = Lookup()
        lookup.follow(tokens)
        return lookup.guess(tokens, 3)

    assert guess([*range(1, 12), 6, 7, 8, 30, *range(1, 9)]) == [9, 10, 11]
    assert guess([1, 2, 3, 4, 1, 2, 3]) == [4, 1, 2]
    assert guess([5, 5, 5, 5]) == [5, 5, 5]
    assert guess([256, 256, 256, 256, 9, 1, 1, 1]) == []


@pytest.mark.parametrize(
    ("changes", "steps", "cause"),
    [
        ({"tokens": [VOCABULARY]}, 1, "tokens"),
        ({"tokens": [1] * 65, "pages": [0, 1, 2]}, 1, "rows"),
        ({"pages": [PAGES]}, 1, "pages"),
        ({"position": 32}, 1, "positions"),
        ({"position": -1}, 1, "positions"),
        ({"position": 30, "sampling": {}}, 3, "positions"),
        ({"targets": [1, 2]}, 1, "outputs"),
        ({"recent": [1], "sampling": {"repeat_last_n": 5000}}, 1, "history"),
        ({}, 2, "steps"),
        ({"tokens": [1, 2], "guesses": 1, "sampling": {}}, 2, "steps"),
        ({"guesses": 1, "sampling": {}}, 1, "guesses"),
        ({"mask": b"abcd", "sampling": {}}, 1, "masks"),
        ({"biases": {VOCABULARY: 1}, "sampling": {}}, 1, "tokens"),
        ({"state": {"slot": 2}}, 1, "states"),
        ({"position": 13, "state": {"settles": 14}}, 1, "states"),
        ({"position": 5, "state": {"settled": 6, "settles": 6}}, 1, "states"),
        ({"sampling": {}}, 13, "states"),
        ({"top_logprobs": 21, "sampling": {}}, 1, "likeliest"),
    ],
)
def test_a_worker_checks_a_step_before_the_kernels_see_it(changes, steps, cause):
    with pytest.raises(InputError, match=cause):
        check_grant(
            pb.RunRequest(segments=[{"tokens": [1], "pages": [0]} | changes], steps=steps), plan(slots=2), VOCABULARY
        )
