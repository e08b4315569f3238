"""Causal attention with an online softmax, on the KV cache where it lies.

A program takes a BUNCH of one KV head's query heads, and TOKENS rows. Each of its LANES is one query head of one
row. With few rows the context is cut into parts, which `merge` joins:

    state: [row][part][query head] of VALUE_SIZE sums, then the maximum and the total

A head is taken as DIM values, and a latent's key has a TAIL of more. Cache, in gpu/ops.py, has the layout.
"""

import triton
import triton.language as tl

from numoe.plan import PAGE_TOKENS
from numoe_worker.backends.gpu import step_table

_ROWS_AT, _PARTS_AT = tl.constexpr(step_table.ROWS_AT), tl.constexpr(step_table.PARTS_AT)
_PLACES_AT, _PAGE, _LOWEST = tl.constexpr(step_table.PLACES_AT), tl.constexpr(PAGE_TOKENS), tl.constexpr(-1e30)
_HALF_BYTES, _Q8_BYTES = tl.constexpr(64), tl.constexpr(36)  # of a block of 32


@triton.jit
def _rotated(
    heads: tl.tensor,
    i: tl.tensor,
    position: tl.tensor,
    turns: tl.tensor,
    SIZE: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
) -> tl.tensor:
    """[head, i], padded with zeros. Whole turns fall off the integer product: sine is accurate only near 0."""
    values = tl.load(heads[:, None] + i[None, :], (i < SIZE)[None, :], other=0.0)
    if ROPE_SIZE > 0:
        own = i[None, :] - ROPE_AT
        turning = (own >= 0) & (own < ROPE_SIZE)
        if IS_ADJACENT:
            pair, partner = own // 2, own ^ 1
        else:
            pair, partner = own % (ROPE_SIZE // 2), (own + ROPE_SIZE // 2) % ROPE_SIZE
        angle = (position[:, None] * tl.load(turns + pair, turning, other=0)).to(tl.float32) * (
            6.283185307179586 / 2**32
        )
        other = tl.load(heads[:, None] + (ROPE_AT + partner), turning, other=0.0)
        turned = values * tl.cos(angle) + other * tl.sin(tl.where(own < partner, -angle, angle))
        values = tl.where(turning, MAGNITUDE * turned, values)
    return values


@triton.jit
def _cached_at(
    step: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """In blocks."""
    token = tl.load(step + (table + position // _PAGE)) * _PAGE + position % _PAGE
    return (token * HEADS + head) * (PADDED // 32)


@triton.jit
def _cached(
    cache: tl.tensor,
    first: tl.tensor,
    i: tl.tensor,
    PADDED: tl.constexpr,
    BYTES: tl.constexpr,
) -> tl.tensor:
    """[token, i], as halves."""
    i, mask = i[None, :], (i < PADDED)[None, :]
    if BYTES == _HALF_BYTES:
        values = tl.load(cache.to(tl.pointer_type(tl.float16)) + (first[:, None] * 32 + i), mask, other=0.0)
    else:
        block = cache + (first[:, None] + i // 32) * BYTES
        if BYTES == _Q8_BYTES:
            codes = tl.load(block + (4 + i % 32), mask, other=0).to(tl.int32) - 128
        else:
            codes = (tl.load(block + (4 + i % 32 // 2), mask, other=0).to(tl.int32) >> (i % 2 * 4) & 15) - 8
        values = (codes * tl.load(block.to(tl.pointer_type(tl.float32)), mask, other=0.0)).to(tl.float16)
    return values


@triton.jit
def store(
    step: tl.tensor,
    turns: tl.tensor,
    rows: tl.tensor,
    cache: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    DIM: tl.constexpr,
    BYTES: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Of keys, or of values, which have no rope."""
    index, count, i = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.load(step + _ROWS_AT), tl.arange(0, DIM)
    row = tl.minimum(index, count - 1)
    position, table = tl.load(step + _PLACES_AT + 2 * row), tl.load(step + _PLACES_AT + 2 * row + 1)
    heads = rows + (row * STRIDE + (FIRST_HEAD + tl.program_id(0)) * SIZE)
    values = _rotated(heads, i, position, turns, SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
    first = _cached_at(step, table, position, tl.program_id(0), HEADS, PADDED)[:, None]
    if BYTES == _HALF_BYTES:
        halves = cache.to(tl.pointer_type(tl.float16)) + (first * 32 + i[None, :])
        tl.store(halves, values.to(tl.float16), (index < count)[:, None] & (i < PADDED)[None, :])
    else:
        blocks, b = tl.reshape(values, (TOKENS, DIM // 32, 32)), tl.arange(0, DIM // 32)[None, :]
        block, mask = cache + (first + b) * BYTES, (index < count)[:, None] & (b < PADDED // 32)
        peak = tl.max(tl.abs(blocks), 2)
        scale = peak / 127 if BYTES == _Q8_BYTES else tl.where(tl.max(blocks, 2) == peak, peak, -peak) / -8
        steps = blocks / tl.where(scale == 0, 1.0, scale)[:, :, None]
        tl.store(block.to(tl.pointer_type(tl.float32)), scale, mask)
        if BYTES == _Q8_BYTES:
            codes = (steps + 128.5).to(tl.int32)
        else:
            low, high = tl.split(tl.reshape(tl.minimum((steps + 8.5).to(tl.int32), 15), (TOKENS, DIM // 32, 16, 2)))
            codes = low | high << 4
        tl.store(block[:, :, None] + (4 + tl.arange(0, BYTES - 4)[None, None, :]), codes.to(tl.uint8), mask[:, :, None])


@triton.jit
def attend(
    step: tl.tensor,
    turns: tl.tensor,
    queries: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    state: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    KEY_BYTES: tl.constexpr,
    VALUE_BYTES: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BUNCH: tl.constexpr,
    SCALE: tl.constexpr,
    SEEN: tl.constexpr,
    IS_LATENT: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    first, parts, lane, i = tl.program_id(1) * TOKENS, tl.load(step + _PARTS_AT), tl.arange(0, LANES), tl.arange(0, DIM)
    end, kv_head = tl.minimum(first + TOKENS, tl.load(step + _ROWS_AT)), tl.program_id(0) % HEADS
    member = tl.program_id(0) // HEADS * BUNCH + lane % BUNCH
    is_real, row = (first + lane // BUNCH < end) & (member < GROUP), tl.minimum(first + lane // BUNCH, end - 1)
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    position, tables = tl.load(step + _PLACES_AT + 2 * row), tl.load(step + _PLACES_AT + 2 * row + 1)
    heads = queries + (row * STRIDE + (FIRST_HEAD * GROUP + head) * SIZE)
    rotated = (_rotated(heads, i, position, turns, SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE) * SCALE).to(
        tl.float16
    )
    if TAIL > 0:
        rest = DIM + tl.arange(0, TAIL)
        tail = (_rotated(heads, rest, position, turns, SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE) * SCALE).to(
            tl.float16
        )
    own = state + ((row * parts + tl.program_id(2)) * (HEADS * GROUP) + head) * (VALUE_SIZE + 2)
    while first < end:  # once for each sequence among the rows
        table = tl.load(step + _PLACES_AT + 2 * first + 1)
        is_own = is_real & (tables == table)
        oldest = tl.maximum(0, tl.load(step + _PLACES_AT + 2 * first) + 1 - SEEN)
        last = tl.max(tl.where(is_own, position, 0))
        peak, total = tl.full((LANES,), _LOWEST, tl.float32), tl.full((LANES,), 0, tl.float32)
        sums = tl.full((LANES, DIM), 0, tl.float32)
        for start in range(oldest + tl.program_id(2) * SPAN, last + 1, parts * SPAN):
            token = start + tl.arange(0, SPAN)
            at = _cached_at(step, table, tl.minimum(token, last), kv_head, HEADS, PADDED)
            is_seen = (token[None, :] <= position[:, None]) & (token[None, :] > position[:, None] - SEEN)
            keys = _cached(cached_keys, at, i, PADDED, KEY_BYTES)
            scores = tl.dot(rotated, tl.trans(keys))
            if TAIL > 0:
                scores = tl.dot(tail, tl.trans(_cached(cached_keys, at, rest, PADDED, KEY_BYTES)), scores)
            scores = tl.where(is_seen, scores, _LOWEST)
            higher = tl.maximum(peak, tl.max(scores, 1))
            terms, shrink = tl.where(is_seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(peak - higher)
            values = keys if IS_LATENT else _cached(cached_values, at, i, PADDED, VALUE_BYTES)
            sums = tl.dot(terms.to(tl.float16), values, sums * shrink[:, None])
            peak, total = higher, total * shrink + tl.sum(terms, 1)
        tl.store(own[:, None] + i[None, :], sums, is_own[:, None] & (i < VALUE_SIZE)[None, :])
        tl.store(own + VALUE_SIZE, peak, is_own)
        tl.store(own + VALUE_SIZE + 1, total, is_own)
        first = tl.max(tl.where(is_own, row, 0)) + 1


@triton.jit
def merge(
    step: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """A program takes RUNS query heads."""
    run, i = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None], tl.arange(0, DIM)[None, :]
    row, head, parts = run // (HEADS * GROUP), run % (HEADS * GROUP), tl.load(step + _PARTS_AT)
    is_real = row < tl.load(step + _ROWS_AT)
    peak, total = tl.full((RUNS, 1), _LOWEST, tl.float32), tl.full((RUNS, 1), 0, tl.float32)
    if HAS_SINKS:
        peak, total = tl.load(sinks + (FIRST_HEAD * GROUP + head)), total + 1
    sums, mask = tl.full((RUNS, DIM), 0, tl.float32), is_real & (i < VALUE_SIZE)
    for part in range(parts):
        own = state + ((row * parts + part) * (HEADS * GROUP) + head) * (VALUE_SIZE + 2)
        theirs = tl.load(own + VALUE_SIZE, is_real, other=0.0)
        higher = tl.maximum(peak, theirs)
        shrink, weight = tl.exp(peak - higher), tl.exp(theirs - higher)
        sums = sums * shrink + weight * tl.load(own + i, mask, other=0.0)
        peak, total = higher, total * shrink + weight * tl.load(own + VALUE_SIZE + 1, is_real, other=1.0)
    tl.store(out + (row * OUT_STRIDE + (FIRST_HEAD * GROUP + head) * VALUE_SIZE + i), sums / total, mask)
