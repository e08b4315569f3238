"""A step as a GPU's kernels read it, in int32:

    rows, outputs, context parts, segments | the rows that need logits | position and page table of each row
        | for a recurrent model, each segment's first row, rows, position, and NmState | page tables

A row's page table is given as an index into this same array.
"""

from array import array
from typing import Any, NamedTuple

from numoe.plan import MAX_OUTPUTS, pages_for, table_room

ROWS_AT, OUTPUTS_AT, PARTS_AT, SEGMENTS_AT, OUTPUT_ROWS_AT = range(5)
SEGMENT_INTS = 7
PLACES_AT = OUTPUT_ROWS_AT + MAX_OUTPUTS

# With few rows, attention cuts the context into parts, so that the GPU has enough to do at once.
MOST_PARTS, MOST_ROW_PARTS, _LEAST_PART_TOKENS = 16, 64, 256


Grid = tuple[int, ...]  # of a launch. With a 0 in it, there is none.


class Shape(NamedTuple):
    """What launches depend on. Everything else, kernels read from the table."""

    rows: int
    outputs: int
    parts: int
    context: int  # of the longest sequence, rounded up to a power of two
    is_generation: bool  # Each row is a sequence of its own.
    segments: int = 0  # of a recurrent model

    def count(self, only_outputs: bool) -> int:
        return self.outputs if only_outputs else self.rows


def table_bytes(step_rows: int, pages: int) -> int:
    return 4 * (PLACES_AT + 2 * step_rows + SEGMENT_INTS * MAX_OUTPUTS + table_room(pages))


def flatten(step: Any, is_recurrent: bool) -> tuple[Shape, memoryview]:
    rows, outputs, context, pages = step.rows, step.output_count, 1, 0
    table = array("i", bytes(4 * (PLACES_AT + 2 * rows)))
    for index in range(outputs):
        table[OUTPUT_ROWS_AT + index] = step.outputs[index].row
    segments = table[SEGMENTS_AT] = step.sequence_count * is_recurrent
    for s in step.sequences[0:segments]:
        table.extend((s.first_row, s.rows, s.position, s.state.source, s.state.slot, s.state.settled, s.state.settles))
    for segment in step.sequences[0 : step.sequence_count]:
        first, end = PLACES_AT + 2 * segment.first_row, segment.position + segment.rows
        table[first : first + 2 * segment.rows : 2] = array("i", range(segment.position, end))
        table[first + 1 : first + 2 * segment.rows : 2] = array("i", [len(table) + segment.first_page]) * segment.rows
        context, pages = max(context, end), segment.first_page + pages_for(end)
    table.extend(step.pages[0:pages])
    context = max(_LEAST_PART_TOKENS, 1 << (context - 1).bit_length())
    parts = max(1, min(MOST_PARTS, MOST_ROW_PARTS // rows, context // _LEAST_PART_TOKENS))
    table[ROWS_AT], table[OUTPUTS_AT], table[PARTS_AT] = rows, outputs, parts
    return Shape(rows, outputs, parts, context, rows == step.sequence_count, segments), memoryview(table).cast("B")
