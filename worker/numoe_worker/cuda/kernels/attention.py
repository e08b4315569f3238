"""Causal attention with an online softmax, on the KV cache where it lies.

A program takes one KV head and TOKENS rows. Each of its LANES is one query head of one row. With few rows the context
is cut into parts, which `merge` joins:

    state: [row][part][query head] of SIZE sums, then the maximum and the total
"""

import triton
import triton.language as tl

from numoe.plan import PAGE_TOKENS
from numoe_worker.gpu import step_table

_ROWS_AT, _PARTS_AT = tl.constexpr(step_table.ROWS_AT), tl.constexpr(step_table.PARTS_AT)
_PLACES_AT, _PAGE, _LOWEST = tl.constexpr(step_table.PLACES_AT), tl.constexpr(PAGE_TOKENS), tl.constexpr(-1e30)


@triton.jit
def _rotated(
    heads: tl.tensor,
    position: tl.tensor,
    turns: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """[head, DIM], padded with zeros. Whole turns fall off the integer product: sine is accurate only near 0."""
    i = tl.arange(0, DIM)[None, :]
    if ADJACENT:
        pair, partner = i // 2, i ^ 1
    else:
        pair, partner = i % (SIZE // 2), (i + SIZE // 2) % SIZE
    angle = (position[:, None] * tl.load(turns + pair, i < SIZE, other=0)).to(tl.float32) * (6.283185307179586 / 2**32)
    own, other = (
        tl.load(heads[:, None] + i, i < SIZE, other=0.0),
        tl.load(heads[:, None] + partner, i < SIZE, other=0.0),
    )
    return own * tl.cos(angle) + other * tl.sin(tl.where(i < partner, -angle, angle))


@triton.jit
def _cached_at(
    step: tl.tensor, table: tl.tensor, position: tl.tensor, HEADS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Of the program's head."""
    token = tl.load(step + (table + position // _PAGE)) * _PAGE + position % _PAGE
    return (token * HEADS + tl.program_id(0)) * PADDED


@triton.jit
def store(
    step: tl.tensor,
    turns: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    DIM: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    index, rows, i = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.load(step + _ROWS_AT), tl.arange(0, DIM)
    row = tl.minimum(index, rows - 1)
    position, table = tl.load(step + _PLACES_AT + 2 * row), tl.load(step + _PLACES_AT + 2 * row + 1)
    own, mask = row * STRIDE + (FIRST_HEAD + tl.program_id(0)) * SIZE, (index < rows)[:, None] & (i < SIZE)[None, :]
    at = _cached_at(step, table, position, HEADS, PADDED)[:, None] + i[None, :]
    tl.store(cached_keys + at, _rotated(keys + own, position, turns, SIZE, DIM, IS_ADJACENT).to(tl.float16), mask)
    tl.store(cached_values + at, tl.load(values + (own[:, None] + i[None, :]), mask).to(tl.float16), mask)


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
    DIM: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    first, parts, lane, i = tl.program_id(1) * TOKENS, tl.load(step + _PARTS_AT), tl.arange(0, LANES), tl.arange(0, DIM)
    end = tl.minimum(first + TOKENS, tl.load(step + _ROWS_AT))
    is_real, row = first + lane // GROUP < end, tl.minimum(first + lane // GROUP, end - 1)
    head = tl.program_id(0) * GROUP + lane % GROUP
    position, tables = tl.load(step + _PLACES_AT + 2 * row), tl.load(step + _PLACES_AT + 2 * row + 1)
    heads = queries + (row * STRIDE + (FIRST_HEAD * GROUP + head) * SIZE)
    rotated = (_rotated(heads, position, turns, SIZE, DIM, IS_ADJACENT) * SCALE).to(tl.float16)
    own = state + ((row * parts + tl.program_id(2)) * (HEADS * GROUP) + head) * (SIZE + 2)
    while first < end:  # once for each sequence among the rows
        table = tl.load(step + _PLACES_AT + 2 * first + 1)
        is_own = is_real & (tables == table)
        last = tl.max(tl.where(is_own, position, 0))
        peak, total = tl.full((LANES,), _LOWEST, tl.float32), tl.full((LANES,), 0, tl.float32)
        sums = tl.full((LANES, DIM), 0, tl.float32)
        for start in range(tl.program_id(2) * SPAN, last + 1, parts * SPAN):
            token = start + tl.arange(0, SPAN)
            at = _cached_at(step, table, tl.minimum(token, last), HEADS, PADDED)[:, None] + i[None, :]
            is_seen = token[None, :] <= position[:, None]
            keys = tl.load(cached_keys + at, (i < PADDED)[None, :], other=0.0)
            scores = tl.where(is_seen, tl.dot(rotated, tl.trans(keys)), _LOWEST)
            higher = tl.maximum(peak, tl.max(scores, 1))
            terms, shrink = tl.where(is_seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(peak - higher)
            values = tl.load(cached_values + at, (i < PADDED)[None, :], other=0.0)
            sums = tl.dot(terms.to(tl.float16), values, sums * shrink[:, None])
            peak, total = higher, total * shrink + tl.sum(terms, 1)
        tl.store(own[:, None] + i[None, :], sums, is_own[:, None] & (i < SIZE)[None, :])
        tl.store(own + SIZE, peak, is_own)
        tl.store(own + SIZE + 1, total, is_own)
        first = tl.max(tl.where(is_own, row, 0)) + 1


@triton.jit
def merge(
    step: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """A program takes RUNS query heads."""
    run, i = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None], tl.arange(0, DIM)[None, :]
    row, head, parts = run // (HEADS * GROUP), run % (HEADS * GROUP), tl.load(step + _PARTS_AT)
    is_real = row < tl.load(step + _ROWS_AT)
    peak, total = tl.full((RUNS, 1), _LOWEST, tl.float32), tl.full((RUNS, 1), 0, tl.float32)
    sums = tl.full((RUNS, DIM), 0, tl.float32)
    for part in range(parts):
        own = state + ((row * parts + part) * (HEADS * GROUP) + head) * (SIZE + 2)
        theirs = tl.load(own + SIZE, is_real, other=0.0)
        higher = tl.maximum(peak, theirs)
        shrink, weight = tl.exp(peak - higher), tl.exp(theirs - higher)
        sums = sums * shrink + weight * tl.load(own + i, is_real & (i < SIZE), other=0.0)
        peak, total = higher, total * shrink + weight * tl.load(own + SIZE + 1, is_real, other=1.0)
    tl.store(out + (row * STRIDE + (FIRST_HEAD * GROUP + head) * SIZE + i), sums / total, is_real & (i < SIZE))
