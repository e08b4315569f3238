"""Writes a step as the NmStep that the kernels read, and runs it.

An NmStep ends in one array of int32:

    each sequence's page table | each one's window table, if windows have pages of their own | each one's masks

A window table is as long as its sequence's page table. Its entries for pages that have been freed are stale.
"""

from collections.abc import Iterator
from typing import Any

from numoe.step import Sampler, SequenceResult, SequenceRows, Step, StepResult
from numoe_native import ffi, lib
from numoe_worker.backends.host.runtime import Runtime, check

# Each result wakes the orchestrator and a client, which may have to take a core from the kernels.
REPORT_SECONDS = 0.08

_SAMPLING_FIELDS = [name for name, _ in ffi.typeof("NmSampling").fields if not name.startswith("chain")]
_INT_BYTES = 4
_LAST_STEP_NUMBER = 2**32 - 1


def write_step(native: Any, step: Step) -> None:
    first_row = 0
    first_page = 0
    first_output = 0
    table_entries = sum(len(rows.pages) for rows in step.sequences)
    window_tables_at = table_entries if any(rows.window_pages for rows in step.sequences) else 0
    mask_at = table_entries + window_tables_at
    has_places = any(rows.pictures or rows.canvas for rows in step.sequences)
    for index, rows in enumerate(step.sequences):
        row_count = len(rows.tokens)
        native.sequences[index] = (first_row, row_count, rows.position, first_page, vars(rows.state), rows.rope_shift)
        if has_places:
            native.places[first_row : first_row + row_count] = _places_of(rows)
        native.tokens[first_row : first_row + row_count] = list(rows.tokens)
        native.pages[first_page : first_page + len(rows.pages)] = list(rows.pages)
        window_at = window_tables_at + first_page + rows.first_window_page
        native.pages[window_at : window_at + len(rows.window_pages)] = list(rows.window_pages)
        masks = rows.mask + rows.breakers
        ffi.memmove(native.pages + mask_at, masks, len(masks))
        for offset, output in enumerate(_outputs_of(rows, first_row, mask_at)):
            native.outputs[first_output + offset] = output
        first_row += row_count
        first_page += len(rows.pages)
        first_output += rows.output_count
        mask_at += len(masks) // _INT_BYTES
    native.epoch = step.epoch
    native.has_places = has_places
    native.window_tables_at = window_tables_at
    native.rows = first_row
    native.sequence_count = len(step.sequences)
    native.output_count = first_output


def _outputs_of(rows: SequenceRows, first_row: int, mask_at: int) -> Iterator[dict[str, Any]]:
    """Yields the fields of each NmOutput."""
    if rows.sampler is None:
        first_output_row = first_row + len(rows.tokens) - rows.output_count
        for offset in range(rows.output_count):
            target = rows.targets[offset] if rows.targets else 0  # A returned state's score is not read.
            yield {"row": first_output_row + offset, "target": target, "top_count": rows.top_logprobs or 0}
    elif rows.canvas:
        shared = _sampled_output(rows, rows.sampler, 0, first_row, mask_at)
        for row in rows.canvas.open_rows:
            yield shared | {"row": first_row + row, "position": rows.position + row}
    else:
        for drafts in range(rows.output_count):
            yield _sampled_output(rows, rows.sampler, drafts, first_row, mask_at)


def _places_of(rows: SequenceRows) -> list[tuple[Any, ...]]:
    """Returns the fields of each row's NmPlace: its axes, its sight, its anchor, and whether it is given values."""
    end = rows.position + len(rows.tokens)
    if rows.canvas:
        return [((position,) * 3, end - 1, rows.position, True) for position in range(rows.position, end)]
    places: list[tuple[Any, ...]] = []

    def add_text(stop: int, shift: int) -> None:
        for position in range(rows.position + len(places), stop):
            places.append(((position + shift,) * 3, position, position, False))

    for picture in rows.pictures:
        add_text(picture.start, picture.rope_shift)
        corner = picture.start + picture.rope_shift
        stop = min(picture.end, end)
        for position in range(rows.position + len(places), stop):
            row, column = divmod(position - picture.start, picture.columns)
            places.append(((corner, corner + row, corner + column), stop - 1, position, True))
    add_text(end, rows.rope_shift)
    return places


def _sampled_output(rows: SequenceRows, sampler: Sampler, drafts: int, first_row: int, mask_at: int) -> dict[str, Any]:
    """Returns the fields of the NmOutput that follows so many of the sequence's draft tokens."""
    end = len(rows.tokens) - rows.draft_count + drafts
    recent = []
    if rows.penalty_window:
        recent = [*rows.recent, *rows.tokens[end - drafts : end]][-rows.penalty_window :]
    return {
        "row": first_row + end - 1,
        "position": rows.position + end,
        "target": -1,
        "sampling": _sampling_fields(sampler),
        "recent_count": len(recent),
        "recent": recent,
        "mask_at": mask_at if rows.mask else 0,
        "breakers_at": mask_at + len(rows.mask) // _INT_BYTES if rows.breakers else 0,
        "surprise_limit": rows.surprise_limit,
        "bias_count": len(rows.biases),
        "biases": list(rows.biases.items()),
        "wants_logprobs": rows.top_logprobs is not None or rows.canvas is not None,
        "canvas_temperature": rows.canvas.temperature if rows.canvas else 0,
        "top_count": rows.top_logprobs or 0,
    }


def _sampling_fields(sampler: Sampler) -> dict[str, Any]:
    fields = {name: getattr(sampler, name) for name in _SAMPLING_FIELDS}
    fields["chain"] = [getattr(lib, f"NM_{name.upper()}") for name in sampler.chain]
    fields["chain_length"] = len(sampler.chain)
    return fields


def advance_step_number(native: Any) -> None:
    """Does what the C library does before each step of a multi-step. It skips 0, which stands for no step."""
    native.number = native.number % _LAST_STEP_NUMBER + 1


def run_without_sampling(runtime: Runtime, program: Any, native: Any, step: Step) -> None:
    """Runs a program that leaves the rest of the step to another host."""
    write_step(native, step)
    advance_step_number(native)
    check(lib.nm_run(runtime.handle, program))


def run_steps(runtime: Runtime, program: Any, native: Any, step: Step, interrupted: Any) -> Iterator[StepResult]:
    """Runs a step or a multi-step. Another thread ends it by raising `interrupted[0]` to its number."""
    write_step(native, step)
    feeds = _Feeds(step)
    state = ffi.new("NmMultiStep *", (program, native, feeds.array, step.max_steps, 0, step.number, interrupted))
    # The next step would overwrite the log-probabilities.
    needs_every_result = any(rows.top_logprobs is not None for rows in step.sequences)
    while not state.is_over:
        first_new = state.done
        # The first step may end a prompt, so its result goes out at once.
        seconds = 0 if first_new == 0 or needs_every_result else REPORT_SECONDS
        check(lib.nm_run_steps(runtime.handle, state, seconds))
        yield _read_result(native, step, feeds.array, slice(first_new, state.done))


class _Feeds:
    """An NmFeed for each output, with the arrays that it points to."""

    def __init__(self, step: Step) -> None:
        self.array = ffi.new("NmFeed[]", sum(rows.output_count for rows in step.sequences))
        self._kept: list[Any] = []
        index = 0
        for rows in step.sequences:
            for _ in range(rows.output_count):
                if rows.sampler is not None:
                    self.array[index] = self._feed_for(rows, step.max_steps)
                index += 1

    def _feed_for(self, rows: SequenceRows, max_steps: int) -> tuple[Any, ...]:
        tokens = ffi.new("int32_t[]", max_steps)
        forced = ffi.new("int32_t[]", list(rows.forced)) if rows.forced else ffi.NULL
        stop_tokens = ffi.new("int32_t[]", list(rows.stop_tokens))
        self._kept += [tokens, forced, stop_tokens]
        return tokens, forced, stop_tokens, len(stop_tokens), rows.penalty_window


def _read_result(native: Any, step: Step, feeds: Any, new_steps: slice) -> StepResult:
    results = []
    first_output = 0
    for rows in step.sequences:
        result = SequenceResult()
        for index in range(first_output, first_output + rows.output_count):
            if rows.sampler is not None:
                result.tokens.extend(feeds[index].tokens[new_steps])
                result.surprise_limit = native.outputs[index].surprise_limit
            if rows.targets or rows.top_logprobs is not None:
                result.logprobs.append(native.outputs[index].logprob)
            if rows.canvas:
                result.entropies.append(native.outputs[index].entropy)
            if rows.top_logprobs:
                likeliest = native.outputs[index].top[0 : rows.top_logprobs]
                result.top_tokens.extend(each.token for each in likeliest)
                result.top_logprobs.extend(each.value for each in likeliest)
        first_output += rows.output_count
        results.append(result)
    return results
