"""A step as a GPU's kernels read it. The step table is one array of int32:

header        the numbers of rows, of outputs, of context partitions and of sequences, NmStep.window_tables_at,
              and where the places start, which is 0 without any
output rows   the index of each row that needs logits
positions     for each row, its position and where its page table starts in this same array
sequences     only for a recurrent model: each sequence's first row, rows, position and NmState
page tables
places        only with a canvas, or after a picture: each row's NmPlace
"""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from numoe.limits import MAX_CANVAS, MAX_OUTPUTS, max_page_table_entries, pages_for

ROWS_AT = 0
OUTPUTS_AT = 1
PARTITIONS_AT = 2
SEQUENCES_AT = 3
WINDOW_TABLES_AT = 4
PLACES_AT = 5
OUTPUT_ROWS_AT = 6
POSITIONS_AT = OUTPUT_ROWS_AT + MAX_CANVAS
SEQUENCE_INTS = 7
PLACE_INTS = 6
SIGHT_AT = 3
ANCHOR_AT = 4
IS_GIVEN_AT = 5
_SLOT_AT = 4  # This is where a sequence has the slot that the step writes.
_INT_BYTES = 4

# With few rows, attention cuts the context into partitions, so that the GPU has enough to do at once.
MAX_ROW_PARTITIONS = 256  # Bounds rows times partitions, in a step that has several partitions.
_MAX_PARTITIONS = 128
_MIN_PARTITION_TOKENS = 256

Grid = tuple[int, ...]  # A launch whose grid has a 0 in it is skipped.


class Shape(NamedTuple):
    """What a step's launches depend on. Kernels read everything else from the step table."""

    rows: int
    outputs: int
    partitions: int
    context: int  # The longest sequence's length, rounded up to a power of two.
    is_generation: bool  # Whether each row is a sequence of its own.
    sequences: int = 0  # Counted only for a recurrent model.

    def count(self, only_outputs: bool) -> int:
        return self.outputs if only_outputs else self.rows


def next_power_of_two(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def table_bytes(step_rows: int, pages: int) -> int:
    positions = 2 * step_rows
    sequences = SEQUENCE_INTS * MAX_OUTPUTS
    page_tables = 2 * max_page_table_entries(pages)  # Windows may have tables of their own.
    places = PLACE_INTS * step_rows
    return _INT_BYTES * (POSITIONS_AT + positions + sequences + page_tables + places)


def slots_in(table: Any, shape: Shape) -> list[int]:
    """Returns the slots that a step writes. `table` is an array of int32."""
    first = POSITIONS_AT + 2 * shape.rows + _SLOT_AT
    return [int(table[first + SEQUENCE_INTS * index]) for index in range(shape.sequences)]


def flatten(step: Any, is_recurrent: bool) -> tuple[Shape, memoryview]:
    """Turns the C library's step into its shape and the bytes of its step table."""
    rows = step.rows
    sequences = step.sequences[0 : step.sequence_count]
    table = array("i", bytes(_INT_BYTES * (POSITIONS_AT + 2 * rows)))
    for index in range(step.output_count):
        table[OUTPUT_ROWS_AT + index] = step.outputs[index].row

    if is_recurrent:
        table[SEQUENCES_AT] = step.sequence_count
        for sequence in sequences:
            state = sequence.state
            table.extend((sequence.first_row, sequence.rows, sequence.position))
            table.extend((state.source, state.slot, state.settled, state.settles))

    page_tables_at = len(table)
    longest = 1
    page_count = 0
    for sequence in sequences:
        length = sequence.position + sequence.rows
        start = POSITIONS_AT + 2 * sequence.first_row
        end = start + 2 * sequence.rows
        table[start:end:2] = array("i", range(sequence.position, length))
        table[start + 1 : end : 2] = array("i", [page_tables_at + sequence.first_page]) * sequence.rows
        longest = max(longest, length)
        page_count = sequence.first_page + pages_for(length)
    table.extend(step.pages[0 : step.window_tables_at + page_count])

    if step.has_places or any(sequence.rope_shift for sequence in sequences):
        table[PLACES_AT] = len(table)
        table.extend(_places_of(step))

    context = max(_MIN_PARTITION_TOKENS, next_power_of_two(longest))
    partitions = max(1, min(_MAX_PARTITIONS, MAX_ROW_PARTITIONS // rows, context // _MIN_PARTITION_TOKENS))
    table[ROWS_AT] = rows
    table[OUTPUTS_AT] = step.output_count
    table[WINDOW_TABLES_AT] = step.window_tables_at
    table[PARTITIONS_AT] = partitions
    shape = Shape(
        rows=rows,
        outputs=step.output_count,
        partitions=partitions,
        context=context,
        is_generation=rows == step.sequence_count,
        sequences=table[SEQUENCES_AT],
    )
    return shape, memoryview(table).cast("B")


def _places_of(step: Any) -> Iterator[int]:
    """Yields the fields of each row's NmPlace. Text after a picture has no places in the step, but shifted axes."""
    if step.has_places:
        for place in step.places[0 : step.rows]:
            yield from (*place.axes, place.sight, place.anchor, place.is_given)
        return
    for sequence in step.sequences[0 : step.sequence_count]:
        for position in range(sequence.position, sequence.position + sequence.rows):
            yield from (*[position + sequence.rope_shift] * 3, position, position, False)
