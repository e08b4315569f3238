"""Which rows go into a step, and how long a multi-step may be."""

from types import SimpleNamespace

import pytest

from numoe.limits import MAX_OUTPUTS
from numoe.step import StateSlots
from numoe_orchestrator.engine.batch import DRAFT, Batch
from numoe_orchestrator.engine.batching import MAX_STEPS, allowed_steps, fill_draft_step, fill_step, next_chunk_rows
from tests.orchestrator.engine.sequences import decoding, generation, plan, scoring


def test_decoding_goes_first_then_the_shortest_prompt_and_the_oldest_never_starves():
    oldest, short, young = generation([1] * 99, 1), generation([2] * 4, 1), generation([3] * 50, 1)
    running = decoding([4])
    rows = fill_step([oldest, short, young, running], plan(step_rows=33))
    assert rows == {running: 1, oldest: 8, short: 4, young: 20}
    oldest.priority = 1
    assert fill_step([oldest, short, young, running], plan(step_rows=33)) == {running: 1, oldest: 32}


def test_a_finished_prompt_waits_for_no_more_than_a_chunk():
    long, short, other = generation([1] * 4000, 1), generation([2] * 20, 1), generation([3] * 300, 1)
    model = plan(pages=200, step_rows=2048)
    assert fill_step([long], model, 256) == {long: 2048}
    assert fill_step([long, short], model, 256) == {long: 236, short: 20}
    assert fill_step([other, long], model, 256) == {other: 300}


@pytest.mark.parametrize(("rows_a_second", "settled"), [(20, 32), (200, 100), (2000, 1000)])
def test_a_chunk_takes_half_a_second(rows_a_second, settled):
    rows = 256
    for _ in range(12):
        rows = next_chunk_rows(rows, rows, rows / rows_a_second)
    assert rows == pytest.approx(settled, abs=1)


def test_draft_tokens_take_rows_and_a_sequence_that_does_not_fit_waits():
    first, second, third = decoding([1]), decoding([2]), decoding([3])
    first.draft.tokens = [5, 5]
    second.draft.tokens = [5, 5]
    assert fill_step([first, second, third], plan(step_rows=5)) == {first: 1, third: 1}


def test_every_scored_row_takes_an_output():
    text = scoring([1] * 1000)
    assert fill_step([text], plan(step_rows=2048)) == {text: MAX_OUTPUTS}


def test_a_step_ends_where_a_snapshot_is_due():
    prompt = generation([1] * 60, 1)
    prompt.recurrent.snapshot_positions = [32]
    assert fill_step([prompt], plan()) == {prompt: 32}


def test_the_draft_model_catches_up_as_far_as_its_step_allows():
    near, far = decoding([1] * 20), decoding([2] * 20)
    near.draft.computed = 18
    assert fill_draft_step([near, far], plan(step_rows=10)) == {near: 2, far: 8}


def test_a_multi_step_is_as_long_as_every_sequence_allows():
    endless = decoding([1], new=10_000)
    assert allowed_steps({endless: 1}) == MAX_STEPS
    assert allowed_steps({endless: 1, decoding([1], new=7): 1}) == 7
    assert allowed_steps({generation([1] * 9, 50): 9}) == 50
    assert allowed_steps({endless: 1, generation([1] * 9, 50): 8}) == 1
    assert allowed_steps({endless: 1, scoring([1, 2]): 1}) == 1
    assert allowed_steps({decoding([1], constraint=SimpleNamespace(mask=b"")): 1}) == 1


def test_each_model_starts_from_what_it_has_computed():
    sequence = decoding([1, 2, 3, 4], top_logprobs=2)
    sequence.draft.computed = 2
    sequence.recurrent.slot = 1
    (served,) = Batch({sequence: 1}, max_steps=5).to_step().sequences
    assert (served.tokens, served.position, served.top_logprobs, served.state.settles) == ([4], 3, 2, 8)
    (draft,) = Batch({sequence: 2}, max_steps=5, model=DRAFT).to_step().sequences
    assert (draft.tokens, draft.position, draft.top_logprobs) == ([3, 4], 2, None)
    assert draft.state == StateSlots(source=1, slot=1, settled=0, settles=3)
