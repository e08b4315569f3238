"""Runs a grant: writes its step into shared memory, and feeds each sampled token to the next step."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from numoe.errors import InputError
from numoe.plan import ModelPlan, pages_for
from numoe.v1 import worker_pb2 as pb
from numoe_native import ffi, lib

# Each report wakes the orchestrator and a client, which may have to take a core from the kernels.
REPORT_SECONDS = 0.05
# A grant ends after this long, so that requests that have come or gone are seen to.
GRANT_SECONDS = 0.25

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
            s.position >= 0 and pages_for(s.position + len(s.tokens) + grant.steps - 1) <= len(s.pages) for s in segments
        ),
        "tokens": all(_within(ids, vocabulary) for s in segments for ids in (s.tokens, s.targets, s.recent, s.forced)),
        "history": all(len(s.recent) <= s.sampling.repeat_last_n <= lib.NM_MAX_RECENT for s in segments),
        "forced tokens": all(len(s.forced) in (0, grant.steps) for s in segments),
    }
    if broken := [name for name, holds in rules.items() if not holds]:
        raise InputError(f"The step's {' and '.join(broken)} do not fit the plan.")


def _within(values: Any, limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def write_step(step: Any, grant: pb.RunRequest) -> None:
    row = page = output = 0
    for index, segment in enumerate(grant.segments):
        rows, pages = len(segment.tokens), len(segment.pages)
        step.segments[index] = (row, rows, segment.position, page)
        step.tokens[row : row + rows] = list(segment.tokens)
        step.pages[page : page + pages] = list(segment.pages)
        for offset, target in enumerate(segment.targets):
            step.outputs[output].row, step.outputs[output].target = row + offset, target
            output += 1
        if segment.HasField("sampling"):
            step.outputs[output] = {
                "row": row + rows - 1,
                "position": segment.position + rows,
                "target": -1,
                "sampling": {name: getattr(segment.sampling, name) for name in _SAMPLING_FIELDS},
                "recent_count": len(segment.recent),
                "recent": list(segment.recent),
            }
            output += 1
        row, page = row + rows, page + pages
    step.epoch, step.rows, step.segment_count, step.output_count = grant.epoch, row, len(grant.segments), output


class _Feed:
    """One sampling sequence, from step to step. With several steps, its index is also its row."""

    def __init__(self, step: Any, index: int, output: int, segment: pb.Segment) -> None:
        self.index = index
        self.tokens: list[int] = []
        self._step, self._segment, self._output = step, step.segments[index], step.outputs[output]
        self._forced, self._stop_tokens = iter(segment.forced), frozenset(segment.stop_tokens)
        self._window = segment.sampling.repeat_last_n if segment.recent else 0
        self._recent = list(segment.recent)
        self._token = 0

    def take(self) -> bool:
        """Notes the step's token, and says whether the sequence goes on."""
        self._token = next(self._forced, self._output.token)
        self.tokens.append(self._token)
        return self._token >= 0 and self._token not in self._stop_tokens

    def advance(self) -> None:
        segment, output = self._segment, self._output
        segment.first_row, segment.rows, segment.position = self.index, 1, output.position
        output.row, output.position = self.index, output.position + 1
        self._step.tokens[self.index] = self._token
        if self._window:
            self._recent = [*self._recent, self._token][-self._window :]
            output.recent, output.recent_count = self._recent, len(self._recent)


def run_grant(step: Any, grant: pb.RunRequest, run_step: Callable[[], None]) -> Iterator[pb.RunReport]:
    write_step(step, grant)
    feeds, scored, output = [], {}, 0
    for index, segment in enumerate(grant.segments):
        scored[index] = range(output, output + len(segment.targets))
        if segment.HasField("sampling"):
            feeds.append(_Feed(step, index, output, segment))
        output += len(segment.targets) + segment.HasField("sampling")

    started = time.monotonic()
    # A prompt's first token is reported at once.
    report_at = started + (REPORT_SECONDS if step.rows == len(feeds) else 0)
    for left in reversed(range(grant.steps)):
        step.number = step.number % 0xFFFFFFFF + 1
        run_step()
        going_on = [feed.take() for feed in feeds]
        now = time.monotonic()
        is_last = not left or not all(going_on) or now > started + GRANT_SECONDS
        if is_last or now >= report_at:
            results = [pb.SegmentResult(logprobs=[step.outputs[i].logprob for i in rows]) for rows in scored.values()]
            for feed in feeds:
                results[feed.index].tokens.extend(feed.tokens)
                feed.tokens.clear()
            yield pb.RunReport(results=results)
            report_at = now + REPORT_SECONDS
        if is_last:
            return
        for feed in feeds:
            feed.advance()
        step.rows = len(feeds)
