"""Runs a grant: checks it, writes its first step into shared memory, and reports what the steps give."""

from collections.abc import Iterator
from typing import Any

from numoe.errors import InputError
from numoe.plan import ModelPlan, pages_for
from numoe.v1 import worker_pb2 as pb
from numoe_native import ffi, lib
from numoe_worker.cpu.runtime import Runtime, check
from numoe_worker.cpu.step import Segment, write_step

# Each report wakes the orchestrator and a client, which may have to take a core from the kernels.
REPORT_SECONDS = 0.08

_SAMPLING_FIELDS = [name for name, _ in ffi.typeof("NmSampling").fields]


def check_grant(grant: pb.RunRequest, plan: ModelPlan, vocabulary: int) -> None:
    """The kernels trust a step, so every count and index is checked here."""
    segments = grant.segments
    rules = {
        "sequences": 1 <= len(segments) <= lib.NM_MAX_OUTPUTS,
        "rows": all(s.tokens for s in segments) and sum(len(s.tokens) for s in segments) <= plan.step_rows,
        "outputs": sum(len(s.targets) + s.HasField("sampling") for s in segments) <= lib.NM_MAX_OUTPUTS
        and all(len(s.targets) in (0, len(s.tokens)) and not (s.targets and s.HasField("sampling")) for s in segments),
        "steps": grant.steps == 1 or (grant.steps > 1 and all(s.HasField("sampling") for s in segments)),
        "pages": sum(len(s.pages) for s in segments) <= plan.pages
        and all(_within(s.pages, plan.pages) for s in segments),
        "positions": all(
            s.position >= 0 and pages_for(s.position + len(s.tokens) + grant.steps - 1) <= len(s.pages)
            for s in segments
        ),
        "tokens": all(_within(ids, vocabulary) for s in segments for ids in (s.tokens, s.targets, s.recent, s.forced)),
        "history": all(len(s.recent) <= s.sampling.repeat_last_n <= lib.NM_MAX_RECENT for s in segments),
        "forced tokens": all(len(s.forced) in (0, grant.steps) for s in segments),
    }
    if broken := [name for name, holds in rules.items() if not holds]:
        raise InputError(f"The step's {' and '.join(broken)} do not fit the plan.")


def _within(values: Any, limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def segment_from(s: pb.Segment) -> Segment:
    sampling = {name: getattr(s.sampling, name) for name in _SAMPLING_FIELDS} if s.HasField("sampling") else None
    return Segment(s.tokens, s.position, s.pages, s.targets, sampling, s.recent)


def run_grant(runtime: Runtime, program: Any, step: Any, grant: pb.RunRequest, recalled: Any) -> Iterator[pb.RunReport]:
    write_step(step, list(map(segment_from, grant.segments)))
    step.epoch = grant.epoch
    feeds, kept, outputs = ffi.new("NmFeed[]", step.output_count), [], [range(0)]
    for segment in grant.segments:
        outputs.append(range(outputs[-1].stop, outputs[-1].stop + len(segment.targets) + segment.HasField("sampling")))
        if segment.HasField("sampling"):
            tokens, forced, stops = (
                ffi.new("int32_t[]", x) for x in (grant.steps, [*segment.forced], [*segment.stop_tokens])
            )
            window = segment.sampling.repeat_last_n if segment.recent else 0
            feeds[outputs[-1].start] = (tokens, forced if segment.forced else ffi.NULL, stops, len(stops), window)
            kept += [tokens, forced, stops]

    state = ffi.new("NmGrant *", (program, step, feeds, grant.steps, 0, grant.number, recalled))
    while not state.is_over:
        reported = state.done
        # The first step may end a prompt, so it is reported at once.
        check(lib.nm_run_grant(runtime.handle, state, REPORT_SECONDS if reported else 0))
        report = pb.RunReport()
        for segment, own in zip(grant.segments, outputs[1:], strict=True):
            if segment.HasField("sampling"):
                report.results.add(tokens=list(feeds[own.start].tokens[reported : state.done]))
            else:
                report.results.add(logprobs=[step.outputs[index].logprob for index in own])
        yield report
