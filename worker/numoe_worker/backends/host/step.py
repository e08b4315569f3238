"""Writes a step where the kernels read it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numoe_native import ffi


class Segment(NamedTuple):
    """worker.proto explains each field."""

    tokens: Sequence[int]
    position: int = 0
    pages: Sequence[int] = ()
    targets: Sequence[int] = ()
    sampling: Mapping[str, float] | None = None  # NmSampling's fields
    recent: Sequence[int] = ()
    window: int = 0  # how many tokens the penalties see
    guesses: int = 0
    mask: bytes = b""
    biases: Sequence[tuple[int, float]] = ()
    top_logprobs: int | None = None
    state: tuple[int, int, int, int] = (0, 0, 0, 0)  # NmState's fields

    @property
    def outputs(self) -> int:
        return len(self.targets) if self.sampling is None else 1 + self.guesses


def write_step(step: Any, segments: Sequence[Segment]) -> None:
    row = page = output = 0
    masks = sum(len(segment.pages) for segment in segments)
    for index, segment in enumerate(segments):
        rows, pages = len(segment.tokens), len(segment.pages)
        step.sequences[index] = (row, rows, segment.position, page, segment.state)
        step.tokens[row : row + rows] = list(segment.tokens)
        step.pages[page : page + pages] = list(segment.pages)
        ffi.memmove(step.pages + masks, segment.mask, len(segment.mask))
        for offset, target in enumerate(segment.targets):
            step.outputs[output + offset].row, step.outputs[output + offset].target = row + offset, target
        for taken in range(segment.outputs if segment.sampling is not None else 0):
            step.outputs[output + taken] = _sampled(segment, taken, row, masks)
        row, page, output, masks = row + rows, page + pages, output + segment.outputs, masks + len(segment.mask) // 4
    step.rows, step.sequence_count, step.output_count = row, len(segments), output


def _sampled(segment: Segment, taken: int, first_row: int, mask_at: int) -> dict[str, Any]:
    """The output that follows so many of the segment's guesses."""
    end = len(segment.tokens) - segment.guesses + taken
    recent = [*segment.recent, *segment.tokens[end - taken : end]][-segment.window :] if segment.window else []
    return {
        "row": first_row + end - 1,
        "position": segment.position + end,
        "target": -1,
        "sampling": segment.sampling,
        "recent_count": len(recent),
        "recent": recent,
        "mask_at": mask_at if segment.mask else 0,
        "bias_count": len(segment.biases),
        "biases": segment.biases,
        "explains": segment.top_logprobs is not None,
        "top_count": segment.top_logprobs or 0,
    }
