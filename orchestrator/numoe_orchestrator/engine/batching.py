"""Decides which rows go into a step, and how many steps a worker may take by itself. These functions are pure."""

from collections.abc import Mapping
from dataclasses import dataclass

from numoe.limits import MAX_OUTPUTS, max_page_table_entries
from numoe.plan import ModelPlan
from numoe_orchestrator.engine.sequence import Sequence

MAX_STEPS = 256  # A multi-step is never longer than this.
CHUNK_ROWS = 256  # Prompts get this many rows in a step that another request's next token waits for.


@dataclass
class _StepBudget:
    """What a step can still take."""

    rows: int
    outputs: int
    table_entries: int


def fill_step(sequences: list[Sequence], model: ModelPlan) -> dict[Sequence, int]:
    """Returns the number of rows for each sequence that fits, without its draft tokens.

    Decoding sequences go first. Prompts divide the remaining rows evenly, and the oldest takes any that are left.
    """
    budget = _StepBudget(model.step_rows, MAX_OUTPUTS, max_page_table_entries(model.pages))
    rows: dict[Sequence, int] = {}
    prompts = []
    for sequence in sequences:
        if sequence.is_decoding:
            _add_decoding(sequence, rows, budget)
        else:
            prompts.append(sequence)
    if not prompts:
        return rows

    if rows:
        budget.rows = min(budget.rows, max(CHUNK_ROWS, model.offload_rows))
    even_rows = budget.rows // len(prompts)
    for sequence in prompts:
        _add_prompt(sequence, even_rows, rows, budget)
    for sequence in prompts:
        _add_prompt(sequence, budget.rows, rows, budget)
    return rows


def fill_draft_step(sequences: list[Sequence], model: ModelPlan) -> dict[Sequence, int]:
    """Returns the rows with which the draft model catches up with each sequence, as far as they fit."""
    budget = _StepBudget(model.step_rows, MAX_OUTPUTS, max_page_table_entries(model.pages))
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
    size = 1 + len(sequence.draft.tokens)
    table_entries = len(sequence.cache.pages)
    if size > budget.rows or size > budget.outputs or table_entries > budget.table_entries:
        return
    rows[sequence] = 1
    budget.rows -= size
    budget.outputs -= size
    budget.table_entries -= table_entries


def _add_prompt(sequence: Sequence, limit: int, rows: dict[Sequence, int], budget: _StepBudget) -> None:
    """Gives the sequence up to `limit` rows more than it has."""
    present = rows.get(sequence, 0)
    outputs_every_row = sequence.policy.outputs_every_row
    added = min(sequence.max_rows - present, limit, budget.rows)
    if outputs_every_row:
        added = min(added, budget.outputs)
    if not added:
        return
    if not present:
        if not budget.outputs or len(sequence.cache.pages) > budget.table_entries:
            return
        budget.table_entries -= len(sequence.cache.pages)

    rows[sequence] = present + added
    budget.rows -= added
    if outputs_every_row:
        budget.outputs -= added
    elif not present:
        budget.outputs -= 1
