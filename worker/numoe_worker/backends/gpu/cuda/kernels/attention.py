"""Causal attention with an online softmax, straight from the paged KV cache. `Cache` in gpu/ops.py has its layout.

A program takes TILE_HEADS of one KV head's query heads, for TOKENS rows. Each of its LANES is one query head of one
row. With few rows, the context is cut into partitions. Each gives a partial result, and `merge` joins them:

    partials: [row][partition][query head] of VALUE_SIZE sums, then the highest score, then the softmax's total

A program holds DIM values of a head. In latent attention a key is longer than that, and the rest is its TAIL.
"""

import math

import triton
import triton.language as tl

from numoe.limits import PAGE_TOKENS
from numoe_worker.backends.gpu import step_table

_ROWS_AT = tl.constexpr(step_table.ROWS_AT)
_PARTITIONS_AT = tl.constexpr(step_table.PARTITIONS_AT)
_POSITIONS_AT = tl.constexpr(step_table.POSITIONS_AT)
_WINDOW_TABLES_AT = tl.constexpr(step_table.WINDOW_TABLES_AT)
_PLACES_AT = tl.constexpr(step_table.PLACES_AT)
_PLACE_INTS = tl.constexpr(step_table.PLACE_INTS)
_SIGHT_AT = tl.constexpr(step_table.SIGHT_AT)
_ANCHOR_AT = tl.constexpr(step_table.ANCHOR_AT)
_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
LOWEST = tl.constexpr(-1e30)
_QUARTER_TURN = tl.constexpr(1 << 30)
_RADIANS_PER_UNIT = tl.constexpr(math.tau / 2**32)

# The sizes of a quantisation block of 32 values, which tell the cache's types apart.
_F16_BYTES = tl.constexpr(64)
_Q8_BYTES = tl.constexpr(36)


@triton.jit
def place_of(step: tl.tensor, row: tl.tensor, field: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Returns one field of the row's place. In a step without places, each is the row's position."""
    places = tl.load(step + _PLACES_AT)
    offsets = tl.where(places > 0, places + _PLACE_INTS * row + field, 0)
    return tl.where(places > 0, tl.load(step + offsets), position)


@triton.jit
def sine_of(fraction: tl.tensor) -> tl.tensor:
    """Takes an angle in 2^-32 of a turn. The library's sine would need local memory, for angles that never occur."""
    is_beyond = (fraction > _QUARTER_TURN) | (fraction < -_QUARTER_TURN)
    mirrored = _QUARTER_TURN - (fraction - _QUARTER_TURN)
    angle = tl.where(is_beyond, mirrored, fraction).to(tl.float32) * _RADIANS_PER_UNIT
    series = 1 - angle * angle * (1 / 110)
    for power in tl.static_range(9, 1, -2):
        series = 1 - angle * angle * (1 / (power * (power - 1))) * series
    return angle * series


@triton.jit
def load_rotated(
    heads: tl.tensor,
    dims: tl.tensor,
    position: tl.tensor,
    turns: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    HAS_AXES: tl.constexpr = False,
    step: tl.tensor = None,
    row: tl.tensor = None,
) -> tl.tensor:
    """Returns [head, dimension] values after rope, padded with zeros. Axes need each head's row of the step."""
    values = tl.load(heads[:, None] + dims[None, :], (dims < HEAD_SIZE)[None, :], other=0.0)
    if ROPE_SIZE > 0:
        rope_dim = dims[None, :] - ROPE_AT
        is_rotary = (rope_dim >= 0) & (rope_dim < ROPE_SIZE)
        if IS_ADJACENT:
            pair = rope_dim // 2
            partner = rope_dim ^ 1
        else:
            pair = rope_dim % (ROPE_SIZE // 2)
            partner = (rope_dim + ROPE_SIZE // 2) % ROPE_SIZE
        positions = position[:, None]
        if HAS_AXES:
            axis = tl.load(turns + (ROPE_SIZE // 2 + pair), is_rotary, other=0)
            positions = place_of(step, row[:, None], axis, positions)
        # Whole turns overflow out of the integer product.
        fraction = positions * tl.load(turns + pair, is_rotary, other=0)
        partners = tl.load(heads[:, None] + (ROPE_AT + partner), is_rotary, other=0.0)
        sine = sine_of(fraction)
        rotated = values * sine_of(fraction + _QUARTER_TURN) + partners * tl.where(rope_dim < partner, -sine, sine)
        values = tl.where(is_rotary, MAGNITUDE * rotated, values)
    return values


@triton.jit
def first_block_of(
    step: tl.tensor,
    page_table: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
) -> tl.tensor:
    """Returns the index in the cache of the first quantisation block of a token's head."""
    if HAS_WINDOW:
        page_table += tl.load(step + _WINDOW_TABLES_AT)
    page = tl.load(step + (page_table + position // _PAGE_TOKENS))
    token = page * _PAGE_TOKENS + position % _PAGE_TOKENS
    return (token * KV_HEADS + head) * (PADDED_SIZE // 32)


@triton.jit
def load_cached(
    cache: tl.tensor,
    first_block: tl.tensor,
    dims: tl.tensor,
    PADDED_SIZE: tl.constexpr,
    BYTES: tl.constexpr,
) -> tl.tensor:
    """Returns [token, dimension] values as float16."""
    dim = dims[None, :]
    mask = (dims < PADDED_SIZE)[None, :]
    if BYTES == _F16_BYTES:
        values = tl.load(cache.to(tl.pointer_type(tl.float16)) + (first_block[:, None] * 32 + dim), mask, other=0.0)
    else:
        block = cache + (first_block[:, None] + dim // 32) * BYTES
        if BYTES == _Q8_BYTES:
            codes = tl.load(block + (4 + dim % 32), mask, other=0).to(tl.int32) - 128
        else:
            nibbles = tl.load(block + (4 + dim % 32 // 2), mask, other=0).to(tl.int32)
            codes = ((nibbles >> (dim % 2 * 4)) & 15) - 8
        scale = tl.load(block.to(tl.pointer_type(tl.float32)), mask, other=0.0)
        values = (codes * scale).to(tl.float16)
    return values


@triton.jit
def add_tile(
    scores: tl.tensor, is_visible: tl.tensor, values: tl.tensor, sums: tl.tensor, highest: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one step of the online softmax, and returns its last three arguments as they are after that."""
    scores = tl.where(is_visible, scores, LOWEST)
    new_highest = tl.maximum(highest, tl.max(scores, 1))
    terms = tl.where(is_visible, tl.exp(scores - new_highest[:, None]), 0.0)
    rescale = tl.exp(highest - new_highest)
    sums = tl.dot(terms.to(tl.float16), values, sums * rescale[:, None])
    return sums, new_highest, total * rescale + tl.sum(terms, 1)


@triton.jit
def store_kv(
    step: tl.tensor,
    turns: tl.tensor,
    rows: tl.tensor,
    cache: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BYTES: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    HAS_AXES: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Caches one head of TOKENS rows: either their keys, or their values, for which ROPE_SIZE is 0."""
    head = tl.program_id(0)
    index = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row_count = tl.load(step + _ROWS_AT)
    dims = tl.arange(0, DIM)
    row = tl.minimum(index, row_count - 1)
    is_real = (index < row_count)[:, None]
    position = tl.load(step + _POSITIONS_AT + 2 * row)
    page_table = tl.load(step + _POSITIONS_AT + 2 * row + 1)
    heads = rows + (row * STRIDE + (FIRST_HEAD + head) * HEAD_SIZE)
    values = load_rotated(
        heads, dims, position, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE, HAS_AXES, step, row
    )
    first_block = first_block_of(step, page_table, position, head, KV_HEADS, PADDED_SIZE, HAS_WINDOW)[:, None]
    if BYTES == _F16_BYTES:
        target = cache.to(tl.pointer_type(tl.float16)) + (first_block * 32 + dims[None, :])
        tl.store(target, values.to(tl.float16), is_real & (dims < PADDED_SIZE)[None, :])
    else:
        blocks = tl.reshape(values, (TOKENS, DIM // 32, 32))
        block_index = tl.arange(0, DIM // 32)[None, :]
        target = cache + (first_block + block_index) * BYTES
        mask = is_real & (block_index < PADDED_SIZE // 32)
        magnitude = tl.max(tl.abs(blocks), 2)
        if BYTES == _Q8_BYTES:
            scale = magnitude / 127
        else:  # The value of the largest magnitude gets the code -8, whichever its sign.
            extreme = tl.where(tl.max(blocks, 2) == magnitude, magnitude, -magnitude)
            scale = extreme / -8
        scaled = blocks / tl.where(scale == 0, 1.0, scale)[:, :, None]
        tl.store(target.to(tl.pointer_type(tl.float32)), scale, mask)
        if BYTES == _Q8_BYTES:
            codes = (scaled + 128.5).to(tl.int32)
        else:
            nibbles = tl.minimum((scaled + 8.5).to(tl.int32), 15)
            low, high = tl.split(tl.reshape(nibbles, (TOKENS, DIM // 32, 16, 2)))
            codes = low | (high << 4)
        code_offsets = 4 + tl.arange(0, BYTES - 4)[None, None, :]
        tl.store(target[:, :, None] + code_offsets, codes.to(tl.uint8), mask[:, :, None])


@triton.jit
def attend(
    step: tl.tensor,
    turns: tl.tensor,
    queries: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    partials: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    KEY_BYTES: tl.constexpr,
    VALUE_BYTES: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SCALE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    HAS_AXES: tl.constexpr,
    SEES_AHEAD: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    IS_LATENT: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """The partitions are interleaved: they take turns at the context's tiles of TILE_KEYS tokens."""
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.program_id(1) * TOKENS
    end_row = tl.minimum(first_row + TOKENS, tl.load(step + _ROWS_AT))
    partition = tl.program_id(2)
    partitions = tl.load(step + _PARTITIONS_AT)
    lane = tl.arange(0, LANES)
    dims = tl.arange(0, DIM)

    # A lane past the last row or head repeats the last, and stores nothing.
    head_in_group = tl.program_id(0) // KV_HEADS * TILE_HEADS + lane % TILE_HEADS
    lane_row = first_row + lane // TILE_HEADS
    is_real = (lane_row < end_row) & (head_in_group < GROUP)
    row = tl.minimum(lane_row, end_row - 1)
    head = kv_head * GROUP + tl.minimum(head_in_group, GROUP - 1)
    position = tl.load(step + _POSITIONS_AT + 2 * row)
    lane_page_table = tl.load(step + _POSITIONS_AT + 2 * row + 1)
    partial = partials + ((row * partitions + partition) * (KV_HEADS * GROUP) + head) * (VALUE_SIZE + 2)

    heads = queries + (row * STRIDE + (FIRST_HEAD * GROUP + head) * HEAD_SIZE)
    sight = place_of(step, row, _SIGHT_AT, position) if SEES_AHEAD else position
    anchor = place_of(step, row, _ANCHOR_AT, position) if SEES_AHEAD else position
    query = load_rotated(
        heads, dims, position, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE, HAS_AXES, step, row
    )
    query = (query * SCALE).to(tl.float16)
    if TAIL > 0:
        tail_dims = DIM + tl.arange(0, TAIL)
        tail = load_rotated(heads, tail_dims, position, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
        tail = (tail * SCALE).to(tl.float16)

    # This loop runs once for each sequence among the rows. A sequence is known by its page table.
    while first_row < end_row:
        page_table = tl.load(step + _POSITIONS_AT + 2 * first_row + 1)
        in_sequence = is_real & (lane_page_table == page_table)
        first_anchor = tl.load(step + _POSITIONS_AT + 2 * first_row)
        if SEES_AHEAD:
            first_anchor = place_of(step, first_row, _ANCHOR_AT, first_anchor)
        oldest = tl.maximum(0, first_anchor + 1 - SLIDING_WINDOW)
        newest = tl.max(tl.where(in_sequence, sight, 0))
        highest = tl.full((LANES,), LOWEST, tl.float32)
        total = tl.full((LANES,), 0, tl.float32)
        sums = tl.full((LANES, DIM), 0, tl.float32)
        for start in range(oldest + partition * TILE_KEYS, newest + 1, partitions * TILE_KEYS):
            token = start + tl.arange(0, TILE_KEYS)
            first_block = first_block_of(
                step, page_table, tl.minimum(token, newest), kv_head, KV_HEADS, PADDED_SIZE, HAS_WINDOW
            )
            is_visible = (token[None, :] <= sight[:, None]) & (token[None, :] > anchor[:, None] - SLIDING_WINDOW)
            keys = load_cached(cached_keys, first_block, dims, PADDED_SIZE, KEY_BYTES)
            scores = tl.dot(query, tl.trans(keys))
            if TAIL > 0:
                key_tails = load_cached(cached_keys, first_block, tail_dims, PADDED_SIZE, KEY_BYTES)
                scores = tl.dot(tail, tl.trans(key_tails), scores)
            values = keys if IS_LATENT else load_cached(cached_values, first_block, dims, PADDED_SIZE, VALUE_BYTES)
            sums, highest, total = add_tile(scores, is_visible, values, sums, highest, total)
        tl.store(partial[:, None] + dims[None, :], sums, in_sequence[:, None] & (dims < VALUE_SIZE)[None, :])
        tl.store(partial + VALUE_SIZE, highest, in_sequence)
        tl.store(partial + VALUE_SIZE + 1, total, in_sequence)
        first_row = tl.max(tl.where(in_sequence, row, 0)) + 1


@triton.jit
def merge(
    step: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    KV_HEADS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """A program takes TILE_HEADS query heads, which are counted through all the rows."""
    index = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dim = tl.arange(0, DIM)[None, :]
    row = index // (KV_HEADS * GROUP)
    head = index % (KV_HEADS * GROUP)
    partitions = tl.load(step + _PARTITIONS_AT)
    is_real = row < tl.load(step + _ROWS_AT)
    mask = is_real & (dim < VALUE_SIZE)
    if HAS_SINKS:  # A sink is one more score, whose value is zero.
        highest = tl.load(sinks + (FIRST_HEAD * GROUP + head))
        total = tl.full((TILE_HEADS, 1), 1, tl.float32)
    else:
        highest = tl.full((TILE_HEADS, 1), LOWEST, tl.float32)
        total = tl.full((TILE_HEADS, 1), 0, tl.float32)
    sums = tl.full((TILE_HEADS, DIM), 0, tl.float32)
    for partition in range(partitions):
        partial = partials + ((row * partitions + partition) * (KV_HEADS * GROUP) + head) * (VALUE_SIZE + 2)
        partial_highest = tl.load(partial + VALUE_SIZE, is_real, other=0.0)
        new_highest = tl.maximum(highest, partial_highest)
        rescale = tl.exp(highest - new_highest)
        weight = tl.exp(partial_highest - new_highest)
        sums = sums * rescale + weight * tl.load(partial + dim, mask, other=0.0)
        total = total * rescale + weight * tl.load(partial + VALUE_SIZE + 1, is_real, other=1.0)
        highest = new_highest
    tl.store(out + (row * OUT_STRIDE + (FIRST_HEAD * GROUP + head) * VALUE_SIZE + dim), sums / total, mask)
