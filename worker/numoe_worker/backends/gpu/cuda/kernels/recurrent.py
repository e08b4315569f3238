"""A recurrent layer. `Recur` in gpu/ops.py has the constants and the layout of a slot.

`convolve` writes the tokens that `recur` reads. They are the step's rows, and then, for each sequence, a ring's worth
of the tokens before its rows, through which a state catches up.
"""

import triton
import triton.language as tl

from numoe.graph.parameters import Rule
from numoe_worker.backends.gpu.cuda.kernels.functions import sigmoid, softplus
from numoe_worker.backends.gpu.cuda.kernels.history import (
    FIRST_ROW,
    POSITION,
    ROWS,
    ROWS_AT,
    SEQUENCES_AT,
    SETTLED,
    SETTLES,
    SLOT,
    SOURCE,
    load_rows,
    sequence_at,
    sequence_indices,
)

_CHANNEL_DELTA = tl.constexpr(int(Rule.CHANNEL_DELTA))
_MAMBA = tl.constexpr(int(Rule.MAMBA))


@triton.jit
def convolve(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program convolves one head of TOKENS tokens. Later programs copy LANES of the alphas and betas."""
    head = tl.program_id(0)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    rows = tl.load(step + ROWS_AT)
    sequence_count = tl.load(step + SEQUENCES_AT)
    is_row = token < rows

    # Find each token's sequence and position.
    index = tl.where(is_row, sequence_indices(step, token), (token - rows) // RING_ROWS)
    sequence = sequence_at(step, tl.minimum(index, sequence_count - 1))
    start = tl.load(sequence + POSITION)
    earlier_position = tl.load(sequence + SETTLED) + (token - rows) % RING_ROWS
    position = tl.where(is_row, start + token - tl.load(sequence + FIRST_ROW), earlier_position)
    is_real = (is_row | ((index < sequence_count) & (earlier_position < start)))[:, None]
    out = tokens + tl.where(is_row, token, rows + index * RING_ROWS + position % RING_ROWS)[:, None] * STRIDE

    lane = tl.arange(0, LANES)
    value_head = head - 2 * KEY_HEADS
    if value_head >= VALUE_HEADS:
        columns = CONVOLVED + (value_head - VALUE_HEADS) * LANES + lane
        mask = is_real & (columns < STRIDE)[None, :]
        values = load_rows(slots, x, sequence, position, columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS)
    else:
        columns = tl.where(value_head < 0, head * HEAD_SIZE, 2 * KEY_HEADS * HEAD_SIZE + value_head * VALUE_SIZE) + lane
        is_lane = lane < tl.where(value_head < 0, HEAD_SIZE, VALUE_SIZE)
        mask = is_real & is_lane[None, :]
        values = tl.full((TOKENS, LANES), 0, tl.float32)
        if HAS_BIAS:
            values += tl.load(bias + columns, is_lane, other=0.0)[None, :]
        for tap in tl.static_range(TAPS):
            weights = tl.load(taps + (tap * CONVOLVED + columns), is_lane, other=0.0)
            earlier = position + 1 - TAPS + tap
            values += (
                load_rows(slots, x, sequence, earlier, columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS) * weights[None, :]
            )
        values *= sigmoid(values)
        if RULE != _MAMBA:  # Keys get the length 1, and queries 1 / sqrt(HEAD_SIZE).
            squares = (tl.sum(values * values, 1) + 1e-6) * tl.where(head < KEY_HEADS, HEAD_SIZE, 1)
            values /= tl.where(value_head < 0, tl.sqrt(squares), 1.0)[:, None]
    tl.store(out + columns[None, :], values, mask)


@triton.jit
def recur(
    step: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_TILED: tl.constexpr,
    HAS_SKIPS: tl.constexpr,
    LOWEST_LOG_DECAY: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes 32 columns of one head's state through all of a sequence's tokens."""
    sequence = sequence_at(step, tl.program_id(1))
    first_row = tl.load(sequence + FIRST_ROW)
    start = tl.load(sequence + POSITION)
    end = start + tl.load(sequence + ROWS)
    settled = tl.load(sequence + SETTLED)
    settles = tl.minimum(end, tl.load(sequence + SETTLES))
    earlier_tokens_at = tl.load(step + ROWS_AT) + tl.program_id(1) * RING_ROWS

    head = tl.program_id(0) * 32 // VALUE_SIZE
    key_head = head % KEY_HEADS if IS_TILED else head // (VALUE_HEADS // KEY_HEADS)
    key_dim = tl.arange(0, LANES)
    is_dim = key_dim < HEAD_SIZE
    query_columns = key_head * HEAD_SIZE + key_dim
    value_columns = tl.program_id(0) * 32 + tl.arange(0, 32)
    rate = tl.load(rates + head)

    in_slot = (head * HEAD_SIZE + key_dim[:, None]) * VALUE_SIZE + value_columns[None, :] % VALUE_SIZE
    source = slots + (tl.load(sequence + SOURCE) * SLOT_FLOATS + in_slot)
    target = slots + (tl.load(sequence + SLOT) * SLOT_FLOATS + in_slot)
    stored_dims = tl.where(settled > 0, HEAD_SIZE, 0)  # A new sequence starts from zeros, whatever its slot holds.
    state = tl.load(source, (key_dim < stored_dims)[:, None], other=0.0)
    if settled == settles:
        tl.store(target, state, is_dim[:, None])
    for done in range(end - settled):
        position = settled + done
        row = first_row + position - start
        token = tokens + tl.where(start > position, earlier_tokens_at + position % RING_ROWS, row) * STRIDE
        query = tl.load(token + query_columns, is_dim, other=0.0)[:, None]
        key = tl.load(token + (KEY_HEADS * HEAD_SIZE + query_columns), is_dim, other=0.0)[:, None]
        value = tl.load(token + (2 * KEY_HEADS * HEAD_SIZE + value_columns))
        if RULE == _CHANNEL_DELTA:
            alphas = tl.load(token + (CONVOLVED + query_columns), is_dim, other=0.0)
            alphas += tl.load(offsets + query_columns, is_dim, other=0.0)
            state *= tl.exp(LOWEST_LOG_DECAY * sigmoid(-rate * alphas))[:, None]
            beta = sigmoid(tl.load(token + (CONVOLVED + VALUE_HEADS * HEAD_SIZE + head)))
        else:
            time_step = softplus(tl.load(token + (CONVOLVED + head)) + tl.load(offsets + head))
            state *= tl.exp(rate * time_step)
            beta = time_step if RULE == _MAMBA else sigmoid(tl.load(token + (CONVOLVED + VALUE_HEADS + head)))
        error = value if RULE == _MAMBA else value - tl.sum(state * key, 0)
        state += key * (error * beta)[None, :]
        result = tl.sum(state * query, 0)
        if HAS_SKIPS:
            result += value * tl.load(skips + head)
        if position >= start:
            tl.store(out + (row * (VALUE_HEADS * VALUE_SIZE) + value_columns), result)
        if settles == position + 1:
            tl.store(target, state, is_dim[:, None])
