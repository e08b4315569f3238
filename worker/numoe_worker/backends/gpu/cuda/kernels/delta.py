"""A gated delta-net. Recur, in gpu/ops.py, has the constants and the layout of a slot.

The prepared tokens are the step's rows, and then for each segment a ring's worth of those before them.
"""

import triton
import triton.language as tl

from numoe.plan import MAX_OUTPUTS, RING_ROWS
from numoe_worker.backends.gpu import step_table

_ROWS_AT, _SEGMENTS_AT = tl.constexpr(step_table.ROWS_AT), tl.constexpr(step_table.SEGMENTS_AT)
_PLACES_AT, _INTS = tl.constexpr(step_table.PLACES_AT), tl.constexpr(step_table.SEGMENT_INTS)
_RING, _MOST_SEGMENTS = tl.constexpr(RING_ROWS), tl.constexpr(MAX_OUTPUTS)
_FIRST_ROW, _ROWS, _POSITION, _SOURCE, _SLOT, _SETTLED, _SETTLES = map(tl.constexpr, range(step_table.SEGMENT_INTS))


@triton.jit
def _segment(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return step + (_PLACES_AT + 2 * tl.load(step + _ROWS_AT) + _INTS * index)


@triton.jit
def _in_ring(
    slots: tl.tensor, slot: tl.tensor, position: tl.tensor, SLOT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    return slots + ((slot + 1) * SLOT + (position % _RING - _RING) * STRIDE)


@triton.jit
def _inputs(
    slots: tl.tensor,
    x: tl.tensor,
    own: tl.tensor,
    position: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    SLOT: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """[token, i], from the step's rows or from the ring. Before the first token there are zeros."""
    row = position - tl.load(own + _POSITION)
    new = x + (tl.load(own + _FIRST_ROW) + row) * STRIDE
    old = _in_ring(slots, tl.load(own + _SOURCE), position, SLOT, STRIDE)
    values = tl.load(new[:, None] + i[None, :], mask & (row >= 0)[:, None], other=0.0)
    return values + tl.load(old[:, None] + i[None, :], mask & ((row < 0) & (position >= 0))[:, None], other=0.0)


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-values, 80.0)))


@triton.jit
def prepare(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT: tl.constexpr,
    LANES: tl.constexpr,
    GATES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes one head of some tokens through the convolution. The last takes their alphas and betas."""
    token, rows = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.load(step + _ROWS_AT)
    count, every = tl.load(step + _SEGMENTS_AT), tl.arange(0, _MOST_SEGMENTS)
    firsts = tl.load(_segment(step, every) + _FIRST_ROW, every < count, other=1 << 30)
    index = tl.where(
        token < rows, tl.sum((firsts[None, :] <= token[:, None]).to(tl.int32), 1) - 1, (token - rows) // _RING
    )
    own = _segment(step, tl.minimum(index, count - 1))
    start, earlier = tl.load(own + _POSITION), tl.load(own + _SETTLED) + (token - rows) % _RING
    position = tl.where(token < rows, start + token - tl.load(own + _FIRST_ROW), earlier)
    is_real = ((token < rows) | ((index < count) & (earlier < start)))[:, None]
    out = tokens + tl.where(token < rows, token, rows + index * _RING + position % _RING)[:, None] * STRIDE
    if tl.program_id(0) * SIZE == CONVOLVED:
        head = tl.arange(0, GATES)
        is_head = is_real & (head < VALUE_HEADS)[None, :]
        alpha = _inputs(slots, x, own, position, CONVOLVED + head, is_head, SLOT, STRIDE)
        alpha += tl.load(offsets + head, head < VALUE_HEADS, other=0.0)[None, :]
        grown = tl.exp(tl.minimum(alpha, 20.0))
        softplus = tl.where(alpha > 20, alpha, tl.where(alpha < -8, grown, tl.log(1 + grown)))
        decay = tl.exp(tl.load(rates + head, head < VALUE_HEADS, other=0.0)[None, :] * softplus)
        beta = _inputs(slots, x, own, position, CONVOLVED + VALUE_HEADS + head, is_head, SLOT, STRIDE)
        tl.store(out + (CONVOLVED + head)[None, :], decay, is_head)
        tl.store(out + (CONVOLVED + VALUE_HEADS + head)[None, :], _sigmoid(beta), is_head)
    else:
        lane, values = tl.arange(0, LANES), tl.full((TOKENS, LANES), 0, tl.float32)
        i, mask = tl.program_id(0) * SIZE + lane, is_real & (lane < SIZE)[None, :]
        for tap in tl.static_range(TAPS):
            weights = tl.load(taps + (tap * CONVOLVED + i), lane < SIZE, other=0.0)
            values += _inputs(slots, x, own, position + 1 - TAPS + tap, i, mask, SLOT, STRIDE) * weights[None, :]
        values *= _sigmoid(values)
        squares = (tl.sum(values * values, 1) + 1e-6) * tl.where(tl.program_id(0) < KEY_HEADS, SIZE, 1)
        lengths = tl.where(tl.program_id(0) < 2 * KEY_HEADS, tl.sqrt(squares), 1.0)
        tl.store(out + i[None, :], values / lengths[:, None], mask)


@triton.jit
def recur(
    step: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    IS_TILED: tl.constexpr,
    CONVOLVED: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes 32 columns of one head's state through all of a segment's tokens."""
    own, i, value = _segment(step, tl.program_id(1)), tl.arange(0, LANES), tl.program_id(0) * 32 + tl.arange(0, 32)
    head, mask = tl.program_id(0) * 32 // SIZE, (i < SIZE)[:, None]
    query = (head % KEY_HEADS if IS_TILED else head // (VALUE_HEADS // KEY_HEADS)) * SIZE + i
    first_row, start, settled = tl.load(own + _FIRST_ROW), tl.load(own + _POSITION), tl.load(own + _SETTLED)
    end, earlier = start + tl.load(own + _ROWS), tl.load(step + _ROWS_AT) + tl.program_id(1) * _RING
    settles, at = tl.minimum(end, tl.load(own + _SETTLES)), (head * SIZE + i[:, None]) * SIZE + value[None, :] % SIZE
    state = tl.load(
        slots + (tl.load(own + _SOURCE) * SLOT + at), (i < tl.where(settled > 0, SIZE, 0))[:, None], other=0.0
    )
    kept = slots + (tl.load(own + _SLOT) * SLOT + at)
    if settled == settles:
        tl.store(kept, state, mask)
    for done in range(end - settled):
        position = settled + done
        row = first_row + position - start
        token = tokens + tl.where(start > position, earlier + position % _RING, row) * STRIDE
        key = tl.load(token + (KEY_HEADS * SIZE + query), i < SIZE, other=0.0)[:, None]
        state *= tl.load(token + (CONVOLVED + head))
        error = tl.load(token + (2 * KEY_HEADS * SIZE + value)) - tl.sum(state * key, 0)
        state += key * (error * tl.load(token + (CONVOLVED + VALUE_HEADS + head)))[None, :]
        answer = tl.sum(state * tl.load(token + query, i < SIZE, other=0.0)[:, None], 0)
        if position >= start:
            tl.store(out + (row * (VALUE_HEADS * SIZE) + value), answer)
        if settles == position + 1:
            tl.store(kept, state, mask)


@triton.jit
def remember(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Puts each segment's last inputs into its slot's ring."""
    back, i = tl.arange(0, _RING), tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    own = _segment(step, tl.program_id(1) + back * 0)
    position = tl.load(own + _POSITION) + tl.load(own + _ROWS) - 1 - back
    mask = (position >= 0)[:, None] & (i < STRIDE)[None, :]
    ring = _in_ring(slots, tl.load(own + _SLOT), position, SLOT, STRIDE)
    tl.store(ring[:, None] + i[None, :], _inputs(slots, x, own, position, i, mask, SLOT, STRIDE), mask)
