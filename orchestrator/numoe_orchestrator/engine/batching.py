"""Decides which rows go into a step, and how many steps a worker may take by itself. These functions are pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from numoe.limits import MAX_OUTPUTS, MAX_STEP_ROWS, MAX_STEPS, max_page_table_entries
from numoe.plan import ModelPlan
from numoe_orchestrator.engine.sequence import Sequence

CHUNK_ROWS = 256  # A chunk has this many rows until the speed is known. A step that ends a prompt is filled no further.
CHUNK_SECONDS = 0.5  # Prompts get this much time in a step that some request's next token waits for.
_LEAST_CHUNK_ROWS = 32
_OLDEST_DIVISOR = 4  # The oldest prompt gets at least a quarter of a chunk's rows, so that no prompt starves.


@dataclass
class _StepBudget:
    """What a step can still take."""

    rows: int
    outputs: int
    table_entries: int
    step_rows: int  # The step has room for this many rows. `rows` may be less, so that nobody waits long.

    @classmethod
    def of(cls, model: ModelPlan, outputs: int) -> Self:
        return cls(model.step_rows, outputs, max_page_table_entries(model.pages), model.step_rows)


def fill_step(
    sequences: list[Sequence], model: ModelPlan, chunk_rows: int = CHUNK_ROWS, most_outputs: int = MAX_OUTPUTS
) -> dict[Sequence, int]:
    """Returns the number of rows for each sequence that fits, without its draft tokens.

    Decoding sequences go first. Prompts are finished one after another, by priority and then the shortest first.
    A step that will give some request a token has no more than a chunk of other prompts' rows.
    """
    budget = _StepBudget.of(model, most_outputs)
    rows: dict[Sequence, int] = {}
    prompts = []
    for sequence in sequences:
        if sequence.is_decoding:
            _add_decoding(sequence, rows, budget)
        else:
            prompts.append(sequence)
    if not prompts:
        return rows

    # A step that ends a prompt gives that request its first token, so other prompts fill it only this far.
    rows_with_an_ending = max(min(chunk_rows, CHUNK_ROWS), model.offload_rows)
    chunk_rows = max(chunk_rows, model.offload_rows)
    decoding_rows = sum(rows.values())
    if rows:
        budget.rows = min(budget.rows, chunk_rows)
    _add_prompt(prompts[0], min(budget.rows, chunk_rows) // _OLDEST_DIVISOR, rows, budget)
    for sequence in sorted(prompts, key=lambda each: (-each.priority, each.input_count - each.cache.computed)):
        _add_prompt(sequence, budget.rows, rows, budget)
        if sequence.cache.computed + rows.get(sequence, 0) == sequence.input_count:
            prompt_rows = sum(rows.values()) - decoding_rows
            budget.rows = min(budget.rows, max(0, rows_with_an_ending - prompt_rows))
    return rows


def next_chunk_rows(chunk_rows: int, prompt_rows: int, seconds: float) -> int:
    """Returns the size of a chunk after a step has read so many rows of prompts. It moves halfway to the right size."""
    if prompt_rows < _LEAST_CHUNK_ROWS or seconds <= 0:
        return chunk_rows
    fitting = min(MAX_STEP_ROWS, round(CHUNK_SECONDS * prompt_rows / seconds))
    if prompt_rows < fitting < chunk_rows:
        return chunk_rows  # Few rows are read less efficiently, so this step does not show that the chunk is too long.
    return max(_LEAST_CHUNK_ROWS, (chunk_rows + fitting) // 2)


def fill_draft_step(sequences: list[Sequence], model: ModelPlan) -> dict[Sequence, int]:
    """Returns the rows with which the draft model catches up with each sequence, as far as they fit."""
    budget = _StepBudget.of(model, MAX_OUTPUTS)
    rows = {}
    for sequence in sequences:
        count = min(budget.rows, len(sequence.tokens) - sequence.draft.computed)
        if count and len(sequence.cache.pages) <= budget.table_entries:
            rows[sequence] = count
            budget.rows -= count
            budget.table_entries -= len(sequence.cache.pages)
    return rows


def allowed_steps(rows: Mapping[Sequence, int]) -> int:
    """Returns the length of the longest multi-step that every sequence allows, if there are pages for it."""
    steps = MAX_STEPS
    for sequence, count in rows.items():
        if sequence.cache.computed + count < sequence.input_count:
            return 1
        steps = min(steps, sequence.policy.max_steps(sequence))
    return steps


def _add_decoding(sequence: Sequence, rows: dict[Sequence, int], budget: _StepBudget) -> None:
    own_rows = sequence.input_count - sequence.cache.computed
    size = own_rows + len(sequence.draft.tokens)
    outputs = sequence.policy.decoding_outputs + len(sequence.draft.tokens)
    table_entries = len(sequence.cache.pages)
    if size > budget.rows or outputs > budget.outputs or table_entries > budget.table_entries:
        return
    rows[sequence] = own_rows
    budget.rows -= size
    budget.step_rows -= size
    budget.outputs -= outputs
    budget.table_entries -= table_entries


def _add_prompt(sequence: Sequence, limit: int, rows: dict[Sequence, int], budget: _StepBudget) -> None:
    """Gives the sequence up to `limit` rows more than it has."""
    present = rows.get(sequence, 0)
    outputs_every_row = sequence.policy.outputs_every_row
    added = min(sequence.max_rows - present, limit, budget.rows)
    if outputs_every_row:
        added = min(added, budget.outputs)
    start = sequence.cache.computed + present
    picture = sequence.whole_picture_around(start + added) if added > 0 else None
    if picture:
        # The rows go on to the picture's end if the step has room for that. Otherwise they stop before the picture.
        end = picture.end if picture.end - start <= budget.step_rows else picture.start
        added = end - start
    if added <= 0:
        return
    if not present:
        if not budget.outputs or len(sequence.cache.pages) > budget.table_entries:
            return
        budget.table_entries -= len(sequence.cache.pages)

    rows[sequence] = present + added
    budget.rows = max(0, budget.rows - added)
    budget.step_rows -= added
    if outputs_every_row:
        budget.outputs -= added
    elif not present:
        budget.outputs -= 1
