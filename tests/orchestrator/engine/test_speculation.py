"""Lookup, the costs, the advisor and the speculator, with no scheduler."""

import pytest

from numoe.limits import MAX_UNSETTLED
from numoe.step import NOT_A_TOKEN, SequenceResult
from numoe_orchestrator.engine.batch import DRAFT
from numoe_orchestrator.engine.speculative.advisor import DraftAdvisor, DraftLengths, DraftRequest
from numoe_orchestrator.engine.speculative.costs import DraftCosts
from numoe_orchestrator.engine.speculative.lookup import Lookup
from numoe_orchestrator.engine.speculative.speculator import Speculator, count_accepted
from tests.orchestrator.engine.sequences import decoding, generation, plan

REPEATING = [1, 2, 3, 4, 5, 1, 2, 3]


def speculator_for(*models, length=3, spare_tokens=100):
    return Speculator(models, DraftLengths(length, length), lambda sequences, extra: min(extra, spare_tokens))


def test_lookup_prefers_a_long_match_and_never_one_that_straddles_tokens():
    def draft(tokens):
        lookup = Lookup()
        lookup.follow(tokens)
        return lookup.draft(tokens, 3)

    assert draft([*range(1, 12), 6, 7, 8, 30, *range(1, 9)]) == [9, 10, 11]
    assert draft([1, 2, 3, 4, 1, 2, 3]) == [4, 1, 2]
    assert draft([5, 5, 5, 5]) == [5, 5, 5]
    assert draft([256, 256, 256, 256, 9, 1, 1, 1]) == []


def test_lookup_judges_itself_without_a_step():
    lookup = Lookup()
    assert lookup.follow(REPEATING) == []
    assert lookup.follow([*REPEATING, 4, 5, 9]) == [True, True, False]
    assert not lookup.has_match


def test_acceptance_ends_at_the_first_wrong_token():
    assert count_accepted([1, 2, 3], [1, 9, 3, 4]) == 1
    assert count_accepted([1, 2, 3], [1, 2, 3, 4]) == 3


def test_a_high_cost_is_learned_and_slowly_forgotten():
    costs = DraftCosts()
    assumed = costs.verified_row(1, 4)
    costs.note_plain_steps(1, steps=1, seconds=1)
    costs.note_verifying_step(1, [4], seconds=5)
    assert costs.verified_row(1, 4) > assumed
    costs.note_plain_steps(1, steps=500, seconds=500)
    assert costs.verified_row(1, 4) == pytest.approx(assumed)


def test_the_advisor_waits_for_a_measurement_and_gives_up_on_a_model_that_is_wrong():
    advisor = DraftAdvisor(DraftLengths(), "draft")
    sequence = decoding([1, 2, 3])
    assert advisor.request_for(sequence, 1) is None
    advisor.note_plain_steps([sequence], steps=1, seconds=1)
    request = advisor.request_for(sequence, 1)
    assert request.from_model
    for _ in range(5):
        advisor.note_verified(sequence, request, drafted=request.length, accepted=0)
    assert advisor.request_for(sequence, 1) is None


@pytest.mark.parametrize(("new", "spare_tokens", "drafted"), [(99, 99, [4, 5, 1]), (3, 99, [4, 5]), (99, 1, [4])])
def test_a_lookup_needs_no_step_and_fits_the_sequence_and_its_pages(new, spare_tokens, drafted):
    speculator = speculator_for(plan(), spare_tokens=spare_tokens)
    sequence = decoding(REPEATING, new)
    assert speculator.next_draft_batch([sequence]) is None
    assert sequence.draft.tokens == drafted
    assert speculator.hand_over([sequence], scheduled=[sequence]) == {sequence: DraftRequest(len(drafted))}


def test_nothing_is_drafted_beside_a_prompt():
    sequence = decoding(REPEATING)
    speculator_for(plan()).next_draft_batch([sequence, generation([1, 2], 9)])
    assert sequence.draft.tokens == []


def test_a_recurrent_model_limits_the_draft_tokens():
    sequence = decoding(REPEATING)
    speculator_for(plan(slots=2), length=63).next_draft_batch([sequence])
    assert len(sequence.draft.tokens) == MAX_UNSETTLED - 1


def test_the_draft_model_drafts_once_and_is_rolled_back_if_the_step_is_full():
    speculator = speculator_for(plan(), plan())
    sequence = decoding([1, 2, 3])
    batch = speculator.next_draft_batch([sequence])
    assert (batch.model, batch.rows, batch.max_steps) == (DRAFT, {sequence: 3}, 3)
    speculator.take_drafts(batch, {sequence: SequenceResult([7, NOT_A_TOKEN, 9])}, batch_size=1, seconds=1)
    assert (sequence.draft.tokens, sequence.draft.computed) == ([7, 0, 9], 5)
    assert speculator.next_draft_batch([sequence]) is None
    speculator.hand_over([sequence], scheduled=[])
    assert (sequence.draft.tokens, sequence.draft.computed) == ([], 2)
