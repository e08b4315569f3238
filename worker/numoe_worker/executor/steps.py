"""Runs a grant: checks it, writes its first step into shared memory, and reports what the steps give."""

import itertools
from collections.abc import Iterator
from typing import Any

from numoe.errors import InputError
from numoe.plan import MAX_UNSETTLED, ModelPlan, mask_bytes, pages_for, table_room
from numoe.v1 import worker_pb2 as pb
from numoe_native import ffi, lib
from numoe_worker.backends.host.runtime import Runtime, check
from numoe_worker.backends.host.step import Segment, write_step

# Each report wakes the orchestrator and a client, which may have to take a core from the kernels.
REPORT_SECONDS = 0.08

_SAMPLING_FIELDS = [name for name, _ in ffi.typeof("NmSampling").fields]


def check_grant(grant: pb.RunRequest, plan: ModelPlan, vocabulary: int) -> None:
    """The kernels trust a step, so every count and index is checked here."""
    segments = list(map(segment_from, grant.segments))
    is_plain = all(s.sampling is not None and not s.guesses and not s.mask for s in segments)
    ids = (x for s in segments for x in (s.tokens, s.targets, s.recent, [token for token, _ in s.biases]))
    rules = {
        "sequences": 1 <= len(segments) <= lib.NM_MAX_OUTPUTS,
        "rows": all(s.tokens for s in segments) and sum(len(s.tokens) for s in segments) <= plan.step_rows,
        "outputs": sum(s.outputs for s in segments) <= lib.NM_MAX_OUTPUTS
        and all(not s.targets or (len(s.targets) == len(s.tokens) and s.sampling is None) for s in segments),
        "steps": grant.steps == 1 or (grant.steps > 1 and is_plain),
        "pages": sum(len(s.pages) for s in segments) <= table_room(plan.pages)
        and all(_within(s.pages, plan.pages) for s in segments),
        "positions": all(
            s.position >= 0 and pages_for(s.position + len(s.tokens) + grant.steps - 1) <= len(s.pages)
            for s in segments
        ),
        "tokens": all(_within(x, vocabulary) for x in (*ids, *(s.forced for s in grant.segments))),
        "history": all(len(s.recent) <= s.window <= lib.NM_MAX_RECENT for s in segments),
        "forced tokens": all(len(s.forced) in (0, grant.steps) for s in grant.segments),
        "guesses": all(0 <= s.guesses < max(1, len(s.tokens)) for s in segments),
        "states": not plan.slots or _states_fit(grant, plan.slots),
        "masks": all(len(s.mask) in (0, mask_bytes(vocabulary)) for s in segments),
        "biases": all(len(s.biases) <= lib.NM_MAX_BIASES for s in segments),
        "likeliest tokens": all(0 <= (s.top_logprobs or 0) <= min(vocabulary, lib.NM_MAX_TOP) for s in segments),
    }
    if broken := [name for name, holds in rules.items() if not holds]:
        raise InputError(f"The step's {' and '.join(broken)} do not fit the plan.")


def _states_fit(grant: pb.RunRequest, slots: int) -> bool:
    def lag_fits(s: pb.Segment) -> bool:
        last = s.position + len(s.tokens) + grant.steps - 1
        is_near = max(s.position - s.state.settled, last - s.state.settles) <= MAX_UNSETTLED
        return is_near and 0 <= s.state.settled <= min(s.position, s.state.settles)

    written = [s.state.slot for s in grant.segments]
    others = {s.state.source for s in grant.segments if s.state.source != s.state.slot}
    are_apart = len({*written, *others}) == len(written) + len(others)
    return are_apart and _within([*written, *others], slots) and all(map(lag_fits, grant.segments))


def _within(values: Any, limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def segment_from(s: pb.Segment) -> Segment:
    sampling = {name: getattr(s.sampling, name) for name in _SAMPLING_FIELDS} if s.HasField("sampling") else None
    window, top = s.sampling.repeat_last_n if s.recent else 0, s.top_logprobs if s.HasField("top_logprobs") else None
    biases, state = list(s.biases.items()), (s.state.source, s.state.slot, s.state.settled, s.state.settles)
    return Segment(
        s.tokens, s.position, s.pages, s.targets, sampling, s.recent, window, s.guesses, s.mask, biases, top, state
    )


def run_step(runtime: Runtime, program: Any, step: Any, grant: pb.RunRequest) -> None:
    """One that another host goes on with."""
    write_step(step, list(map(segment_from, grant.segments)))
    step.epoch, step.number = grant.epoch, step.number % (2**32 - 1) + 1
    check(lib.nm_run(runtime.handle, program))


def run_grant(runtime: Runtime, program: Any, step: Any, grant: pb.RunRequest, recalled: Any) -> Iterator[pb.RunReport]:
    segments = list(map(segment_from, grant.segments))
    write_step(step, segments)
    step.epoch = grant.epoch
    ends = list(itertools.accumulate((segment.outputs for segment in segments), initial=0))
    outputs, feeds, kept = list(map(range, ends, ends[1:])), ffi.new("NmFeed[]", step.output_count), []
    for asked, segment, own in zip(grant.segments, segments, outputs, strict=True):
        for index in own if segment.sampling is not None else ():
            tokens, forced, stops = (
                ffi.new("int32_t[]", x) for x in (grant.steps, [*asked.forced], [*asked.stop_tokens])
            )
            feeds[index] = (tokens, forced if asked.forced else ffi.NULL, stops, len(stops), segment.window)
            kept += [tokens, forced, stops]

    state = ffi.new("NmMultiStep *", (program, step, feeds, grant.steps, 0, grant.number, recalled))
    explains = any(segment.top_logprobs is not None for segment in segments)  # The next step would overwrite that.
    while not state.is_over:
        reported = state.done
        # The first step may end a prompt, so it is reported at once.
        check(lib.nm_run_steps(runtime.handle, state, REPORT_SECONDS if reported and not explains else 0))
        report = pb.RunReport()
        for segment, own in zip(segments, outputs, strict=True):
            result = report.results.add()
            for index in own:
                if segment.sampling is not None:
                    result.tokens.extend(feeds[index].tokens[reported : state.done])
                _explain(segment, step.outputs[index], result)
        yield report


def _explain(segment: Segment, output: Any, result: pb.SegmentResult) -> None:
    if segment.targets or segment.top_logprobs is not None:
        result.logprobs.append(output.logprob)
    if segment.top_logprobs:
        result.top_tokens.extend(each.token for each in output.top[0 : segment.top_logprobs])
        result.top_logprobs.extend(each.value for each in output.top[0 : segment.top_logprobs])
