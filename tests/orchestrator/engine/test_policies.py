"""The decoding policies: from a sequence to its rows, and from a result to its tokens."""

from types import SimpleNamespace

import pytest

from numoe.step import NOT_A_TOKEN, Sampler, SequenceResult, StateSlots
from tests.orchestrator.engine.sequences import decoding, generation, scoring


def rows_of(sequence, start, end, max_steps=1):
    return sequence.policy.next_rows(sequence, start, end, StateSlots(), max_steps)


def test_only_the_rows_that_end_a_prompt_sample():
    sequence = generation([1, 2, 3, 4], 9)
    assert rows_of(sequence, 0, 3).sampler is None
    assert rows_of(sequence, 3, 4).sampler == Sampler()


def test_penalties_see_the_last_tokens_before_the_draft_tokens():
    sequence = decoding([1, 2, 3, 4])
    sequence.draft.tokens = [8, 9]
    assert rows_of(sequence, 3, 4).recent == []
    sequence.policy.sampler = Sampler(presence_penalty=1, repeat_last_n=3)
    rows = rows_of(sequence, 3, 4)
    assert (rows.tokens, rows.draft_count, rows.recent) == ([4, 8, 9], 2, [2, 3, 4])


@pytest.mark.parametrize(
    ("options", "tokens", "reason"),
    [
        ({"new": 9}, [1, 5, 6, 7], None),
        ({"new": 2}, [1, 5, 6], "length"),
        ({"new": 2, "stop_tokens": frozenset({6})}, [1, 5, 6], "stop"),
        ({"new": 9, "constraint": SimpleNamespace(take=lambda token: False)}, [1, 5], "stop"),
    ],
)
def test_generating_takes_tokens_until_the_sequence_ends(options, tokens, reason):
    sequence = decoding([1], **options)
    computed = sequence.policy.take(sequence, 1, SequenceResult(tokens=[5, 6, 7]))
    assert (sequence.tokens, sequence.finish_reason, computed) == (tokens, reason, len(tokens) - 1)


def test_logits_that_are_not_numbers_fail_the_sequence_and_add_nothing_to_the_cache():
    sequence = decoding([1, 2])
    assert sequence.policy.take(sequence, 1, SequenceResult(tokens=[5, NOT_A_TOKEN])) == 1
    assert "not numbers" in str(sequence.error)


def test_each_token_gets_its_own_alternatives():
    sequence = decoding([1], top_logprobs=1)
    sequence.policy.take(sequence, 1, SequenceResult([5, 6], [-1, -2], [7, 8], [-3, -4]))
    assert sequence.policy.logprobs == [(-1, [(7, -3)]), (-2, [(8, -4)])]


def test_scoring_replaces_the_scores_of_rows_that_are_computed_again():
    sequence = scoring([1, 2, 3, 4])
    rows = rows_of(sequence, 1, 3)
    assert (rows.tokens, rows.targets, rows.sampler) == ([2, 3], [3, 4], None)
    assert sequence.policy.take(sequence, 2, SequenceResult(logprobs=[-9, -9])) == 2
    assert sequence.finish_reason is None
    assert sequence.policy.take(sequence, 3, SequenceResult(logprobs=[-1, -2, -3])) == 3
    assert ([each.logprob for each in sequence.policy.logprobs], sequence.finish_reason) == ([-1, -2, -3], "length")
