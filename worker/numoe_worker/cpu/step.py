"""Writes a step where the kernels read it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Segment(NamedTuple):
    """worker.proto explains each field."""

    tokens: Sequence[int]
    position: int = 0
    pages: Sequence[int] = ()
    targets: Sequence[int] = ()
    sampling: Mapping[str, float] | None = None  # NmSampling's fields
    recent: Sequence[int] = ()


def write_step(step: Any, segments: Sequence[Segment]) -> None:
    row = page = output = 0
    for index, segment in enumerate(segments):
        rows, pages = len(segment.tokens), len(segment.pages)
        step.segments[index] = (row, rows, segment.position, page)
        step.tokens[row : row + rows] = list(segment.tokens)
        step.pages[page : page + pages] = list(segment.pages)
        for offset, target in enumerate(segment.targets):
            step.outputs[output].row, step.outputs[output].target = row + offset, target
            output += 1
        if segment.sampling is not None:
            step.outputs[output] = {
                "row": row + rows - 1,
                "position": segment.position + rows,
                "target": -1,
                "sampling": segment.sampling,
                "recent_count": len(segment.recent),
                "recent": list(segment.recent),
            }
            output += 1
        row, page = row + rows, page + pages
    step.rows, step.segment_count, step.output_count = row, len(segments), output
