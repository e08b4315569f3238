"""Pages, the prefix cache and recurrent states, with no scheduler."""

from numoe.limits import PAGE_TOKENS
from numoe_orchestrator.engine.kv_cache.pages import PagedCache
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys
from numoe_orchestrator.engine.kv_cache.states import RecurrentCache
from tests.orchestrator.engine.sequences import generation, scoring

PROMPT = list(range(2 * PAGE_TOKENS + 10))


def compute(cache, sequence, token_count):
    old_computed = sequence.cache.computed
    sequence.cache.computed = token_count
    cache.commit(sequence, old_computed)


def cache_with_prompt():
    cache = PagedCache(8)
    first = generation(PROMPT, 1)
    assert cache.admit(first)
    compute(cache, first, len(PROMPT))
    return cache, first


def test_a_key_depends_on_the_scope_and_on_every_earlier_token():
    keys = PrefixKeys().up_to(PROMPT, len(PROMPT))
    assert len(keys) == 2
    assert PrefixKeys().up_to(PROMPT, 2 * PAGE_TOKENS - 1) == keys[:1]
    assert set(PrefixKeys(b"another").up_to(PROMPT, len(PROMPT))).isdisjoint(keys)
    assert set(PrefixKeys().up_to([9, *PROMPT[1:]], len(PROMPT))).isdisjoint(keys)


def test_full_pages_are_shared_until_the_last_user_has_gone():
    cache, first = cache_with_prompt()
    second = generation(PROMPT, 1)
    assert cache.admit(second)
    assert second.cache.pages[:2] == first.cache.pages[:2]
    assert cache.usage == 4 / 8
    cache.release(first)
    assert cache.usage == 3 / 8
    cache.release(second)
    assert cache.usage == 0


def test_rows_that_need_logits_and_other_scopes_do_not_come_from_the_cache():
    cache, _ = cache_with_prompt()
    stranger = generation(PROMPT, 1)
    stranger.prefix_keys = PrefixKeys(b"another")
    for sequence, reused in (
        (generation(PROMPT[: 2 * PAGE_TOKENS], 1), PAGE_TOKENS),
        (scoring(PROMPT), 0),
        (stranger, 0),
    ):
        assert cache.admit(sequence)
        assert sequence.cache.reused == reused
        cache.release(sequence)


def test_a_refusal_takes_no_pages():
    cache, _ = cache_with_prompt()
    large = generation(PROMPT + [0] * 6 * PAGE_TOKENS, 1)
    assert not cache.admit(large)
    assert (large.cache.pages, cache.usage) == ([], 3 / 8)


def test_a_recurrent_prefix_is_reused_only_from_a_snapshot():
    cache = RecurrentCache(8, slot_count=3, draft_has_states=False)
    first = generation(PROMPT, 1)
    assert cache.admit(first)
    assert first.recurrent.snapshot_positions == [2 * PAGE_TOKENS]
    snapshot = first.recurrent.slot
    compute(cache, first, 2 * PAGE_TOKENS)
    assert first.recurrent.slot != snapshot

    second = generation(PROMPT, 1)
    assert cache.admit(second)
    assert (second.cache.reused, second.recurrent.source) == (2 * PAGE_TOKENS, snapshot)
    assert not cache.admit(generation([5], 1))  # The only slot left is a snapshot that has yet to be read.

    cache.release(second)
    shorter = generation(PROMPT[: PAGE_TOKENS + 5], 1)
    assert cache.admit(shorter)
    assert (shorter.cache.reused, shorter.recurrent.snapshot_positions) == (0, [PAGE_TOKENS])


def test_a_state_stays_behind_draft_tokens():
    cache = RecurrentCache(8, slot_count=1, draft_has_states=False)
    sequence = generation([1, 2, 3], 9)
    assert cache.admit(sequence)
    compute(cache, sequence, 3)
    assert sequence.recurrent.settled == 3
    sequence.cache.computed = 7
    cache.commit(sequence, 3, had_drafts=True)
    assert sequence.recurrent.settled == 4


def test_an_edited_history_goes_on_from_the_end_of_a_message():
    cache = RecurrentCache(200, slot_count=8, draft_has_states=False)
    history = list(range(2000))
    first = generation(history, 1)
    first.message_ends = (10, 500, 520, 1010, 1500, 1990)
    assert cache.admit(first)
    assert first.recurrent.snapshot_positions == [480, 992, 1472, 1984]
    for position in list(first.recurrent.snapshot_positions):
        compute(cache, first, position)
    cache.release(first)

    edited = generation(history[:1200] + [7] * 800, 1)
    assert cache.admit(edited)
    assert edited.cache.reused == 992
