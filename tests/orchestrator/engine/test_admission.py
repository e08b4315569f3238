"""Admission and recovery, with no steps."""

from numoe.errors import UnavailableError
from numoe.limits import PAGE_TOKENS
from numoe_orchestrator.engine.admission import Admission
from numoe_orchestrator.engine.kv_cache.pages import PagedCache
from numoe_orchestrator.engine.recovery import MAX_WORKER_LOSSES, requeue_running
from tests.orchestrator.engine.sequences import generation


def one_page(token):
    return generation([token] * PAGE_TOKENS, 100)


def admitting(sequences, pages=8, max_running=8):
    admission = Admission(PagedCache(pages), max_running)
    admission.waiting.extend(sequences)
    admission.admit_waiting()
    return admission


def test_sequences_are_admitted_in_order_until_one_does_not_fit():
    first, large, small = one_page(1), generation([2] * 3 * PAGE_TOKENS, 1), one_page(3)
    admission = admitting([first, large, small], pages=3)
    assert admission.running == [first]
    assert list(admission.waiting) == [large, small]


def test_no_more_than_max_running_are_admitted():
    sequences = [one_page(token) for token in range(3)]
    assert admitting(sequences, max_running=2).running == sequences[:2]


def test_a_sequence_whose_prefix_is_being_computed_is_held_back_and_lets_others_pass():
    first, twin, other = generation([1] * 70, 1), generation([1] * 70, 1), one_page(2)
    admission = admitting([first, twin, other])
    assert admission.running == [first, other]
    assert admission.admit_waiting()
    assert list(admission.waiting) == [twin]


def test_the_youngest_that_is_not_in_flight_is_preempted():
    oldest, middle, youngest = sequences = [one_page(token) for token in range(3)]
    admission = admitting(sequences, pages=3)
    oldest.tokens.append(0)
    assert admission.grow_running(in_flight={youngest}) == [middle]
    assert admission.running == [oldest, youngest]
    assert list(admission.waiting) == [middle]
    assert (len(oldest.cache.pages), middle.cache.pages) == (2, [])


def test_a_finished_sequence_keeps_its_pages_while_it_is_in_flight():
    sequence = one_page(1)
    admission = admitting([sequence])
    sequence.finish_reason = "abort"
    assert admission.drop_finished(in_flight={sequence}) == []
    assert admission.drop_finished(in_flight=set()) == [sequence]
    assert admission.cache.usage == 0


def test_reserving_ahead_gives_what_there_are_pages_for():
    sequence = generation([1] * 10, 500)
    admission = admitting([sequence], pages=2)
    assert admission.reserve_ahead([sequence], 200) == PAGE_TOKENS - 10
    assert admission.reserve_ahead([sequence], 40) == 40


def test_recovery_requeues_in_order_and_blames_only_what_was_in_flight():
    first, second, queued = sequences = [one_page(token) for token in range(3)]
    admission = admitting(sequences, max_running=2)
    assert requeue_running(admission, in_flight={second}) == []
    assert list(admission.waiting) == [first, second, queued]
    assert [sequence.worker_losses for sequence in sequences] == [0, 1, 0]
    assert admission.cache.usage == 0


def test_recovery_gives_up_on_a_repeated_loser_and_on_pinned_pages():
    loser, pinned, _ = sequences = [one_page(token) for token in range(3)]
    loser.worker_losses = MAX_WORKER_LOSSES
    pinned.cache.is_pinned = True
    assert requeue_running(admitting(sequences), in_flight={loser}) == [loser, pinned]
    assert isinstance(loser.error, UnavailableError)
