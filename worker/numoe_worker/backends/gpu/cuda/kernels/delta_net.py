"""A gated delta-net. `DeltaNet` in gpu/ops.py has the constants and the layout of a slot.

`convolve` writes the tokens that `delta_rule` reads. They are the step's rows, and then, for each sequence, a ring's
worth of the tokens before its rows, through which a state catches up.
"""

import triton
import triton.language as tl

from numoe.limits import MAX_OUTPUTS, RING_ROWS
from numoe_worker.backends.gpu import step_table

_ROWS_AT = tl.constexpr(step_table.ROWS_AT)
_SEQUENCES_AT = tl.constexpr(step_table.SEQUENCES_AT)
_POSITIONS_AT = tl.constexpr(step_table.POSITIONS_AT)
_SEQUENCE_INTS = tl.constexpr(step_table.SEQUENCE_INTS)
_RING_ROWS = tl.constexpr(RING_ROWS)
_MAX_SEQUENCES = tl.constexpr(MAX_OUTPUTS)

# The fields of a sequence in the step table.
_FIRST_ROW = tl.constexpr(0)
_ROWS = tl.constexpr(1)
_POSITION = tl.constexpr(2)
_SOURCE = tl.constexpr(3)  # The slot that the state is read from.
_SLOT = tl.constexpr(4)  # The slot that it is written to.
_SETTLED = tl.constexpr(5)  # How many tokens the state has taken in when it is read.
_SETTLES = tl.constexpr(6)  # How many it may have taken in when it is written.


@triton.jit
def _sequence_at(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return step + (_POSITIONS_AT + 2 * tl.load(step + _ROWS_AT) + _SEQUENCE_INTS * index)


@triton.jit
def _ring_row(
    slots: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    SLOT_FLOATS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The ring is the end of a slot."""
    return slots + ((slot + 1) * SLOT_FLOATS + (position % _RING_ROWS - _RING_ROWS) * STRIDE)


@triton.jit
def _load_inputs(
    slots: tl.tensor,
    x: tl.tensor,
    sequence: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    SLOT_FLOATS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns [token, column] inputs, from the step's rows or from the ring. Before the first token, they are zero."""
    row = position - tl.load(sequence + _POSITION)
    in_step = x + (tl.load(sequence + _FIRST_ROW) + row) * STRIDE
    in_ring = _ring_row(slots, tl.load(sequence + _SOURCE), position, SLOT_FLOATS, STRIDE)
    is_in_ring = (row < 0) & (position >= 0)
    from_step = tl.load(in_step[:, None] + columns[None, :], mask & (row >= 0)[:, None], other=0.0)
    from_ring = tl.load(in_ring[:, None] + columns[None, :], mask & is_in_ring[:, None], other=0.0)
    return from_step + from_ring


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-values, 80.0)))


@triton.jit
def convolve(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes one head of TOKENS tokens through the convolution. One more takes their alphas and betas."""
    head = tl.program_id(0)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    rows = tl.load(step + _ROWS_AT)
    sequence_count = tl.load(step + _SEQUENCES_AT)
    is_row = token < rows

    # Find each token's sequence and position.
    every_index = tl.arange(0, _MAX_SEQUENCES)
    first_rows = tl.load(_sequence_at(step, every_index) + _FIRST_ROW, every_index < sequence_count, other=1 << 30)
    sequences_begun = tl.sum((first_rows[None, :] <= token[:, None]).to(tl.int32), 1)
    index = tl.where(is_row, sequences_begun - 1, (token - rows) // _RING_ROWS)
    sequence = _sequence_at(step, tl.minimum(index, sequence_count - 1))
    start = tl.load(sequence + _POSITION)
    earlier_position = tl.load(sequence + _SETTLED) + (token - rows) % _RING_ROWS
    position = tl.where(is_row, start + token - tl.load(sequence + _FIRST_ROW), earlier_position)
    is_real = (is_row | ((index < sequence_count) & (earlier_position < start)))[:, None]
    out = tokens + tl.where(is_row, token, rows + index * _RING_ROWS + position % _RING_ROWS)[:, None] * STRIDE

    if head * HEAD_SIZE == CONVOLVED:
        value_head = tl.arange(0, HEAD_LANES)
        is_head = value_head < VALUE_HEADS
        head_mask = is_real & is_head[None, :]
        alpha_columns = CONVOLVED + value_head
        beta_columns = CONVOLVED + VALUE_HEADS + value_head
        alpha = _load_inputs(slots, x, sequence, position, alpha_columns, head_mask, SLOT_FLOATS, STRIDE)
        alpha += tl.load(offsets + value_head, is_head, other=0.0)[None, :]
        exponential = tl.exp(tl.minimum(alpha, 20.0))
        softplus = tl.where(alpha < -8, exponential, tl.log(1 + exponential))
        softplus = tl.where(alpha > 20, alpha, softplus)
        decay = tl.exp(tl.load(rates + value_head, is_head, other=0.0)[None, :] * softplus)
        beta = _load_inputs(slots, x, sequence, position, beta_columns, head_mask, SLOT_FLOATS, STRIDE)
        tl.store(out + alpha_columns[None, :], decay, head_mask)
        tl.store(out + beta_columns[None, :], _sigmoid(beta), head_mask)
    else:
        lane = tl.arange(0, LANES)
        columns = head * HEAD_SIZE + lane
        mask = is_real & (lane < HEAD_SIZE)[None, :]
        values = tl.full((TOKENS, LANES), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            weights = tl.load(taps + (tap * CONVOLVED + columns), lane < HEAD_SIZE, other=0.0)
            inputs = _load_inputs(slots, x, sequence, position + 1 - TAPS + tap, columns, mask, SLOT_FLOATS, STRIDE)
            values += inputs * weights[None, :]
        values *= _sigmoid(values)
        # The heads are queries, keys and then values. Keys get the length 1, and queries 1 / sqrt(HEAD_SIZE).
        squares = (tl.sum(values * values, 1) + 1e-6) * tl.where(head < KEY_HEADS, HEAD_SIZE, 1)
        divisors = tl.where(head < 2 * KEY_HEADS, tl.sqrt(squares), 1.0)
        tl.store(out + columns[None, :], values / divisors[:, None], mask)


@triton.jit
def delta_rule(
    step: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    IS_TILED: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes 32 columns of one head's state through all of a sequence's tokens."""
    sequence = _sequence_at(step, tl.program_id(1))
    first_row = tl.load(sequence + _FIRST_ROW)
    start = tl.load(sequence + _POSITION)
    end = start + tl.load(sequence + _ROWS)
    settled = tl.load(sequence + _SETTLED)
    settles = tl.minimum(end, tl.load(sequence + _SETTLES))
    earlier_tokens_at = tl.load(step + _ROWS_AT) + tl.program_id(1) * _RING_ROWS

    head = tl.program_id(0) * 32 // HEAD_SIZE
    key_head = head % KEY_HEADS if IS_TILED else head // (VALUE_HEADS // KEY_HEADS)
    key_dim = tl.arange(0, LANES)
    is_dim = key_dim < HEAD_SIZE
    query_columns = key_head * HEAD_SIZE + key_dim
    value_columns = tl.program_id(0) * 32 + tl.arange(0, 32)

    in_slot = (head * HEAD_SIZE + key_dim[:, None]) * HEAD_SIZE + value_columns[None, :] % HEAD_SIZE
    source = slots + (tl.load(sequence + _SOURCE) * SLOT_FLOATS + in_slot)
    target = slots + (tl.load(sequence + _SLOT) * SLOT_FLOATS + in_slot)
    stored_dims = tl.where(settled > 0, HEAD_SIZE, 0)  # A new sequence starts from zeros, whatever its slot holds.
    state = tl.load(source, (key_dim < stored_dims)[:, None], other=0.0)
    if settled == settles:
        tl.store(target, state, is_dim[:, None])
    for done in range(end - settled):
        position = settled + done
        row = first_row + position - start
        token = tokens + tl.where(start > position, earlier_tokens_at + position % _RING_ROWS, row) * STRIDE
        query = tl.load(token + query_columns, is_dim, other=0.0)[:, None]
        key = tl.load(token + (KEY_HEADS * HEAD_SIZE + query_columns), is_dim, other=0.0)[:, None]
        value = tl.load(token + (2 * KEY_HEADS * HEAD_SIZE + value_columns))
        decay = tl.load(token + (CONVOLVED + head))
        beta = tl.load(token + (CONVOLVED + VALUE_HEADS + head))
        state *= decay
        error = value - tl.sum(state * key, 0)
        state += key * (error * beta)[None, :]
        result = tl.sum(state * query, 0)
        if position >= start:
            tl.store(out + (row * (VALUE_HEADS * HEAD_SIZE) + value_columns), result)
        if settles == position + 1:
            tl.store(target, state, is_dim[:, None])


@triton.jit
def save_inputs(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Puts each sequence's last input rows into its slot's ring."""
    age = tl.arange(0, _RING_ROWS)
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    sequence = _sequence_at(step, tl.program_id(1) + age * 0)  # `_load_inputs` wants a pointer for each token.
    position = tl.load(sequence + _POSITION) + tl.load(sequence + _ROWS) - 1 - age
    mask = (position >= 0)[:, None] & (columns < STRIDE)[None, :]
    ring = _ring_row(slots, tl.load(sequence + _SLOT), position, SLOT_FLOATS, STRIDE)
    inputs = _load_inputs(slots, x, sequence, position, columns, mask, SLOT_FLOATS, STRIDE)
    tl.store(ring[:, None] + columns[None, :], inputs, mask)
