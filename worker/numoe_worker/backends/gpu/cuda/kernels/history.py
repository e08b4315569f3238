"""A sequence's last rows. They lie in a ring of RING_ROWS rows at the end of its slot, each at its position's place."""

import triton
import triton.language as tl

from numoe.limits import MAX_OUTPUTS
from numoe_worker.backends.gpu import step_table
from numoe_worker.backends.gpu.cuda.kernels.functions import sigmoid

ROWS_AT = tl.constexpr(step_table.ROWS_AT)
SEQUENCES_AT = tl.constexpr(step_table.SEQUENCES_AT)
POSITIONS_AT = tl.constexpr(step_table.POSITIONS_AT)
_SEQUENCE_INTS = tl.constexpr(step_table.SEQUENCE_INTS)
_MAX_SEQUENCES = tl.constexpr(MAX_OUTPUTS)

# The fields of a sequence in the step table.
FIRST_ROW = tl.constexpr(0)
ROWS = tl.constexpr(1)
POSITION = tl.constexpr(2)
SOURCE = tl.constexpr(3)  # The slot that the state is read from.
SLOT = tl.constexpr(4)  # The slot that it is written to.
SETTLED = tl.constexpr(5)  # How many tokens the state has taken in when it is read.
SETTLES = tl.constexpr(6)  # How many it may have taken in when it is written.


@triton.jit
def sequence_at(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return step + (POSITIONS_AT + 2 * tl.load(step + ROWS_AT) + _SEQUENCE_INTS * index)


@triton.jit
def sequence_indices(step: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns the index of each row's sequence."""
    every_index = tl.arange(0, _MAX_SEQUENCES)
    is_sequence = every_index < tl.load(step + SEQUENCES_AT)
    first_rows = tl.load(sequence_at(step, every_index) + FIRST_ROW, is_sequence, other=1 << 30)
    return tl.sum((first_rows[None, :] <= rows[:, None]).to(tl.int32), 1) - 1


@triton.jit
def sequence_of(step: tl.tensor, row: tl.tensor) -> tl.tensor:
    return sequence_at(step, tl.sum(sequence_indices(step, row + tl.arange(0, 1))))


@triton.jit
def _ring_row(
    slots: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    SLOT_FLOATS: tl.constexpr,
    STRIDE: tl.constexpr,
    RING_ROWS: tl.constexpr,
) -> tl.tensor:
    return slots + ((slot + 1) * SLOT_FLOATS + (position % RING_ROWS - RING_ROWS) * STRIDE)


@triton.jit
def load_rows(
    slots: tl.tensor,
    x: tl.tensor,
    sequence: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    SLOT_FLOATS: tl.constexpr,
    STRIDE: tl.constexpr,
    RING_ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns [position, column] values, from the step's rows or the ring. Before the first token, they are 0."""
    row = position - tl.load(sequence + POSITION)
    in_step = x + (tl.load(sequence + FIRST_ROW) + row) * STRIDE
    in_ring = _ring_row(slots, tl.load(sequence + SOURCE), position, SLOT_FLOATS, STRIDE, RING_ROWS)
    is_in_ring = (row < 0) & (position >= 0)
    from_step = tl.load(in_step[:, None] + columns[None, :], mask & (row >= 0)[:, None], other=0.0)
    from_ring = tl.load(in_ring[:, None] + columns[None, :], mask & is_in_ring[:, None], other=0.0)
    return from_step + from_ring


@triton.jit
def remember(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program puts CHUNK columns of TOKENS of a sequence's last rows into its slot's ring."""
    age = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    sequence = sequence_at(step, tl.program_id(1))
    position = tl.load(sequence + POSITION) + tl.load(sequence + ROWS) - 1 - age
    mask = ((position >= 0) & (age < RING_ROWS))[:, None] & (columns < STRIDE)[None, :]
    ring = _ring_row(slots, tl.load(sequence + SLOT), position, SLOT_FLOATS, STRIDE, RING_ROWS)
    rows = load_rows(slots, x, sequence, position, columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS)
    tl.store(ring[:, None] + columns[None, :], rows, mask)


@triton.jit
def convolve_dilated(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes CHUNK columns of one row, which has no padding. There are at most four taps."""
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row = tl.program_id(1)
    tap = tl.arange(0, 4)
    position = tl.load(step + POSITIONS_AT + 2 * row) - (TAPS - 1 - tap) * DILATION
    mask = (tap < TAPS)[:, None] & (columns < STRIDE)[None, :]
    inputs = load_rows(slots, x, sequence_of(step, row), position, columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS)
    sums = tl.sum(inputs * tl.load(taps + (tap[:, None] * STRIDE + columns[None, :]), mask, other=0.0), 0)
    tl.store(out + (row * STRIDE + columns), sums * sigmoid(sums), columns < STRIDE)
