"""The kernels trust a step, so every count and index in it is checked here."""

from collections.abc import Collection

from numoe.errors import InputError
from numoe.graph.rows import FLOAT_BYTES
from numoe.limits import (
    MAX_BIASES,
    MAX_CANVAS,
    MAX_OUTPUTS,
    MAX_RECENT,
    MAX_STEP_ROWS,
    MAX_TOP,
    MAX_UNSETTLED,
    first_page_in_window,
    mask_bytes,
    max_page_table_entries,
    pages_for,
)
from numoe.plan import ModelPlan
from numoe.step import SequenceRows, Step


def check_step(step: Step, plan: ModelPlan, vocabulary: int, guess_width: int = 0) -> None:
    """Only a diffusion model has a `guess_width`, which is that of its embeddings."""
    sequences = step.sequences
    _require("sequences", 1 <= len(sequences) <= MAX_OUTPUTS)
    _require("rows", step.row_count <= plan.step_rows)
    most_outputs = MAX_CANVAS if guess_width else MAX_OUTPUTS
    _require("outputs", sum(rows.output_count for rows in sequences) <= most_outputs)
    _require("pages", sum(len(rows.pages) for rows in sequences) <= max_page_table_entries(plan.pages))
    _require("steps", step.max_steps >= 1)
    for rows in sequences:
        _check_rows(rows, step.max_steps, plan, vocabulary)
        _check_pictures(rows)
        _check_canvas(rows, step.max_steps, guess_width)
        _check_window(rows, step.max_steps, plan)
        _check_sampling(rows, step.max_steps, vocabulary)
    if plan.slots:
        _check_states(step, plan.slots)


def _check_rows(rows: SequenceRows, max_steps: int, plan: ModelPlan, vocabulary: int) -> None:
    _require("rows", len(rows.tokens) >= 1)
    _require("outputs", not rows.targets or (len(rows.targets) == len(rows.tokens) and rows.sampler is None))
    _require("states to return", 0 <= rows.returned_states <= len(rows.tokens))
    _require("states to return", not rows.returned_states or bool(rows.canvas) or not (rows.targets or rows.sampler))
    _require("pages", _are_below(rows.pages, plan.pages))
    _require("positions", rows.position >= 0 and pages_for(_end_of(rows, max_steps)) <= len(rows.pages))
    for tokens in (rows.tokens, rows.targets, rows.recent, rows.forced, rows.biases):
        _require("tokens", _are_below(tokens, vocabulary))


def _check_pictures(rows: SequenceRows) -> None:
    """Each picture must have some of the rows, and the pictures must be in order."""
    end = rows.position + len(rows.tokens)
    earlier_end = 0
    for picture in rows.pictures:
        _require("pictures", picture.rows > 0 and picture.columns > 0 and picture.size <= MAX_STEP_ROWS)
        _require("pictures", earlier_end <= picture.start < end and picture.end > rows.position)
        _require("pictures", -picture.start <= picture.rope_shift <= 0)
        earlier_end = picture.end
    _require("pictures", -end - MAX_STEP_ROWS <= rows.rope_shift <= 0)


def _check_canvas(rows: SequenceRows, max_steps: int, guess_width: int) -> None:
    canvas = rows.canvas
    if canvas is None:
        return
    is_plain = rows.sampler is not None and not rows.draft_count and not rows.pictures and max_steps == 1
    _require("canvases", guess_width > 0 and is_plain and canvas.temperature > 0)
    # A buffer of outputs is no larger than one of rows, so repeated open rows must not outnumber the rows.
    _require("canvases", 0 < len(canvas.open_rows) <= len(rows.tokens))
    _require("canvases", _are_below(canvas.open_rows, len(rows.tokens)))
    _require("canvases", rows.returned_states in (0, len(canvas.open_rows)))
    _require("canvases", len(canvas.guesses) in (0, FLOAT_BYTES * guess_width * len(rows.tokens)))


def _check_window(rows: SequenceRows, max_steps: int, plan: ModelPlan) -> None:
    _require("window pages", _are_below(rows.window_pages, plan.window_pages))
    end = rows.first_window_page + len(rows.window_pages)
    _require("window pages", 0 <= rows.first_window_page <= end <= len(rows.pages))
    if plan.window_pages:
        _require("window pages", rows.first_window_page <= first_page_in_window(rows.position, plan.window))
        _require("window pages", pages_for(_end_of(rows, max_steps)) <= end)


def _check_sampling(rows: SequenceRows, max_steps: int, vocabulary: int) -> None:
    can_go_on = rows.sampler is not None and not rows.draft_count and not rows.mask
    _require("steps", max_steps == 1 or can_go_on)
    _require("recent tokens", len(rows.recent) <= rows.penalty_window <= MAX_RECENT)
    _require("forced tokens", len(rows.forced) in (0, max_steps))
    _require("draft tokens", 0 <= rows.draft_count < len(rows.tokens))
    _require("masks", {len(rows.mask), len(rows.breakers)} <= {0, mask_bytes(vocabulary)})
    _require("biases", len(rows.biases) <= MAX_BIASES)
    _require("likeliest tokens", 0 <= (rows.top_logprobs or 0) <= min(vocabulary, MAX_TOP))


def _check_states(step: Step, slots: int) -> None:
    """No slot may be written twice, or be written while another sequence reads it."""
    written = [rows.state.slot for rows in step.sequences]
    only_read = {rows.state.source for rows in step.sequences if rows.state.source != rows.state.slot}
    used = [*written, *only_read]
    _require("states", len(set(used)) == len(used) and _are_below(used, slots))
    for rows in step.sequences:
        state = rows.state
        _require("states", 0 <= state.settled <= min(rows.position, state.settles))
        _require("states", rows.position - state.settled <= MAX_UNSETTLED)
        _require("states", _end_of(rows, step.max_steps) - state.settles <= MAX_UNSETTLED)


def _end_of(rows: SequenceRows, max_steps: int) -> int:
    """Returns the position after the last row of the last step."""
    return rows.position + len(rows.tokens) + max_steps - 1


def _are_below(values: Collection[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def _require(what: str, holds: bool) -> None:
    if not holds:
        raise InputError(f"The step's {what} do not fit the plan.")
