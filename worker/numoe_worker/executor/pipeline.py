"""Runs a multi-step whose stages are on several hosts. The first stage's worker starts each step on its way.

Each multi-step has a thread of its own. So this host can compute one multi-step while another is at a later host.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from numoe.step import NOT_A_TOKEN, SequenceResult, SequenceRows, Step, StepResult
from numoe_worker.backends.host.step import REPORT_SECONDS
from numoe_worker.transport.streams import HostResult

RunOnHost = Callable[[Step, bytes], HostResult]  # It takes a single step, and the residual stream so far.


def run_across_hosts(
    step: Step, hosts: Sequence[RunOnHost], is_interrupted: Callable[[], bool]
) -> Iterator[StepResult]:
    sequences = list(step.sequences)
    unreported = [SequenceResult() for _ in sequences]
    reported_at = 0.0
    for done in range(1, step.max_steps + 1):
        for_one_step = [replace(rows, forced=rows.forced[:1]) for rows in sequences]
        result = _run_one_step(replace(step, max_steps=1, sequences=for_one_step), hosts)
        for total, new in zip(unreported, result, strict=True):
            total.extend(new)

        if done == step.max_steps or is_interrupted() or any(map(_has_ended, sequences, result)):
            yield unreported
            return
        if time.monotonic() > reported_at + REPORT_SECONDS:
            yield unreported
            unreported = [SequenceResult() for _ in sequences]
            reported_at = time.monotonic()
        sequences = [_next_rows(rows, new) for rows, new in zip(sequences, result, strict=True)]


def _run_one_step(step: Step, hosts: Sequence[RunOnHost]) -> StepResult:
    """A host passes the step on by itself if it can. So this calls only the hosts that have not had their turn."""
    latest = HostResult(b"", [])
    turn = 0
    while turn < len(hosts):
        latest = hosts[turn](step, latest.residual)
        turn += max(1, latest.hosts)
    return latest.result


def _has_ended(rows: SequenceRows, result: SequenceResult) -> bool:
    return result.tokens[0] == NOT_A_TOKEN or result.tokens[0] in rows.stop_tokens


def _next_rows(rows: SequenceRows, result: SequenceResult) -> SequenceRows:
    """Returns the row that feeds the sampled token to the next step. Within one host, the C library does this."""
    (token,) = result.tokens
    position = rows.position + len(rows.tokens)
    state = replace(rows.state, source=rows.state.slot, settled=min(position, rows.state.settles))
    recent = [*rows.recent, token][-rows.penalty_window :] if rows.penalty_window else []
    return replace(
        rows,
        tokens=[token],
        position=position,
        state=state,
        pictures=(),
        recent=recent,
        forced=rows.forced[1:],
        surprise_limit=result.surprise_limit,
    )
