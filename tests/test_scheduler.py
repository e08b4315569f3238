"""The scheduler against a model of the workers, in which a token is a hash of what its pages hold."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, ModelPlan
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator import sampling
from numoe_orchestrator.scheduler import Scheduler, Sequence
from numoe_worker.cpu.grants import check_grant

VOCABULARY, PAGES = 50, 8
PLAN = ModelPlan("", "none", PAGES, 64, (), ())


def follower(context):
    return hash(tuple(context)) % VOCABULARY


def run(grant, cache, steps):
    """A report for each step, as far as the first stop token."""
    segments = grant.segments()
    for _ in range(steps):
        results = []
        for s in segments:
            slots = [(s.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(s.position + len(s.tokens))]
            cache.update(zip(slots[s.position :], s.tokens, strict=True))
            context = [cache[slot] for slot in slots]
            scores = [follower([*context[: s.position + i + 1], target]) for i, target in enumerate(s.targets)]
            results.append(pb.SegmentResult(tokens=[follower(context)] * s.HasField("sampling"), logprobs=scores))
            s.position, s.tokens[:] = len(context), results[-1].tokens
        yield pb.RunReport(results=results)
        if any(set(s.tokens) & set(s.stop_tokens) for s in segments):
            return


requests = st.tuples(st.integers(2, 150), st.integers(0, 100), st.booleans(), st.integers(0, 6))


@given(st.lists(requests, min_size=1, max_size=7), st.sampled_from([1, 5, 64, 300]), st.randoms())
def test_every_sequence_ends_as_it_would_alone(asked, step_rows, random):
    scheduler, cache, sequences = Scheduler(PAGES, step_rows), {}, []
    for prompt, new, stops, arrival in asked:
        tokens = [(prompt + i * arrival) % VOCABULARY for i in range(prompt)]
        sequence = Sequence(tokens, sampling.resolve() if new else None, prompt + new, frozenset({7} if stops else ()))
        sequences.append((sequence, list(tokens), arrival))
    cancelled = random.choice(sequences)[0] if random.random() < 0.3 else None
    for turn in range(100_000):
        scheduler.waiting += [sequence for sequence, _, arrival in sequences if arrival == turn]
        if turn == 8 and cancelled:
            cancelled.finish_reason = "abort"
        if grant := scheduler.next_grant():
            check_grant(
                pb.RunRequest(segments=grant.segments(), steps=grant.steps),
                replace(PLAN, step_rows=step_rows),
                VOCABULARY,
            )
            for report in run(grant, cache, random.randint(1, grant.steps)):
                scheduler.record(grant, report)
        elif turn > 8:
            break
    assert scheduler.usage == 0
    for sequence, tokens, _ in sequences:
        if sequence is cancelled:
            continue
        if sequence.sampling is None:
            assert sequence.logprobs == [follower(tokens[: end + 1]) for end in range(1, len(tokens))]
            continue
        tokens.append(follower(tokens))
        while len(tokens) < sequence.max_length and tokens[-1] not in sequence.stop_tokens:
            tokens.append(follower(tokens))
        assert (sequence.tokens, sequence.finish_reason) == (
            tokens,
            "stop" if tokens[-1] in sequence.stop_tokens else "length",
        )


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
    ],
)
def test_a_worker_checks_a_step_before_the_kernels_see_it(changes, steps, cause):
    with pytest.raises(InputError, match=cause):
        check_grant(pb.RunRequest(segments=[{"tokens": [1], "pages": [0]} | changes], steps=steps), PLAN, VOCABULARY)
