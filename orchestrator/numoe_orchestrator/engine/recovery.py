"""Decides what becomes of the running sequences when the workers stop."""

from collections.abc import Set

from numoe.errors import UnavailableError
from numoe_orchestrator.engine.admission import Admission
from numoe_orchestrator.engine.sequence import Sequence

MAX_WORKER_LOSSES = 5  # A request may be what kills the workers, so it is not tried for ever.


def requeue_running(admission: Admission, in_flight: Set[Sequence]) -> list[Sequence]:
    """Has every running sequence wait to be computed again from its tokens. Returns those that have failed instead."""
    for sequence in in_flight:
        sequence.worker_losses += 1
    failed = [sequence for sequence in admission.running if _must_give_up(sequence)]
    for sequence in failed:
        sequence.fail(UnavailableError("A worker was lost while it ran this request, which is not tried again."))
    while admission.running:
        admission.preempt(admission.running[-1])
    return failed


def _must_give_up(sequence: Sequence) -> bool:
    if sequence.finish_reason:
        return False
    return sequence.worker_losses > MAX_WORKER_LOSSES or sequence.cache.is_pinned
