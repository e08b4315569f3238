"""Attention to what an indexer has chosen, or to entries and a window. native/csrc/ops/gather.h says what a row sees.

No two rows see the same, so a program takes LANES query heads of one row. `merge` joins their partial results.
"""

import triton
import triton.language as tl

from numoe_worker.backends.gpu import step_table
from numoe_worker.backends.gpu.cuda.kernels.attention import LOWEST, add_tile, first_block_of, load_cached, load_rotated
from numoe_worker.backends.gpu.cuda.kernels.entries import entries_at
from numoe_worker.backends.gpu.cuda.kernels.history import POSITIONS_AT, load_rows, sequence_of

_PARTITIONS_AT = tl.constexpr(step_table.PARTITIONS_AT)


@triton.jit
def _chosen(choices: tl.tensor, index: tl.tensor, count: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """Returns some of a row's entries, of which there are `count`. Choices from another host are not trusted."""
    numbers = tl.load(choices + index, index < tl.where(count > TOP, TOP, 0), other=0)
    return tl.maximum(0, tl.minimum(tl.where(count > TOP, numbers, index), count - 1))


@triton.jit
def _store_partial(
    step: tl.tensor,
    partials: tl.tensor,
    head: tl.tensor,
    is_head: tl.tensor,
    dims: tl.tensor,
    sums: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    part = tl.program_id(1) * tl.load(step + _PARTITIONS_AT) + tl.program_id(2)
    partial = partials + (part * HEADS + head) * (VALUE_SIZE + 2)
    tl.store(partial[:, None] + dims[None, :], sums, is_head[:, None] & (dims < VALUE_SIZE)[None, :])
    tl.store(partial + VALUE_SIZE, highest, is_head)
    tl.store(partial + VALUE_SIZE + 1, total, is_head)


@triton.jit
def attend_to_chosen(
    step: tl.tensor,
    turns: tl.tensor,
    queries: tl.tensor,
    choices: tl.tensor,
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
    SCALE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    CHOICES_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.program_id(1)
    head_in_group = tl.program_id(0) // KV_HEADS * LANES + tl.arange(0, LANES)
    head = kv_head * GROUP + tl.minimum(head_in_group, GROUP - 1)
    position = tl.load(step + POSITIONS_AT + 2 * row)
    page_table = tl.load(step + POSITIONS_AT + 2 * row + 1)
    dims = tl.arange(0, DIM)

    heads = queries + (row * STRIDE + (FIRST_HEAD * GROUP + head) * HEAD_SIZE)
    positions = position + head * 0
    query = load_rotated(heads, dims, positions, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
    query = (query * SCALE).to(tl.float16)
    if TAIL > 0:
        tail_dims = DIM + tl.arange(0, TAIL)
        tail = load_rotated(heads, tail_dims, positions, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
        tail = (tail * SCALE).to(tl.float16)

    count = (position + 1) // RATIO
    chosen_places = tl.minimum(count, TOP) * RATIO
    places = chosen_places + (position + 1) % RATIO
    highest = tl.full((LANES,), LOWEST, tl.float32)
    total = tl.full((LANES,), 0, tl.float32)
    sums = tl.full((LANES, DIM), 0, tl.float32)
    for start in range(tl.program_id(2) * TILE_KEYS, places, tl.load(step + _PARTITIONS_AT) * TILE_KEYS):
        place = start + tl.arange(0, TILE_KEYS)
        in_entry = _chosen(choices + row * CHOICES_STRIDE, place // RATIO, count, TOP) * RATIO + place % RATIO
        token = tl.where(place < chosen_places, in_entry, tl.minimum(position, position + 1 - places + place))
        first_block = first_block_of(step, page_table, token, kv_head, KV_HEADS, PADDED_SIZE, False)
        keys = load_cached(cached_keys, first_block, dims, PADDED_SIZE, KEY_BYTES)
        scores = tl.dot(query, tl.trans(keys))
        if TAIL > 0:
            key_tails = load_cached(cached_keys, first_block, tail_dims, PADDED_SIZE, KEY_BYTES)
            scores = tl.dot(tail, tl.trans(key_tails), scores)
        values = keys if IS_LATENT else load_cached(cached_values, first_block, dims, PADDED_SIZE, VALUE_BYTES)
        sums, highest, total = add_tile(scores, (place < places)[None, :], values, sums, highest, total)
    _store_partial(
        step, partials, head, head_in_group < GROUP, dims, sums, highest, total, KV_HEADS * GROUP, VALUE_SIZE
    )


@triton.jit
def attend_to_entries(
    step: tl.tensor,
    turns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    choices: tl.tensor,
    partials: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    WINDOW: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    CHOICES_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    head = tl.minimum(lane, GROUP - 1)
    position = tl.load(step + POSITIONS_AT + 2 * row)
    dims = tl.arange(0, DIM)
    is_dim = (dims < HEAD_SIZE)[None, :]

    # A rotation keeps a head's length, so the norm may come after it.
    heads = queries + (row * GROUP + head) * HEAD_SIZE
    query = load_rotated(heads, dims, position + head * 0, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
    query = (query * (SCALE / tl.sqrt(tl.sum(query * query, 1) / HEAD_SIZE + EPSILON))[:, None]).to(tl.float16)

    first = tl.program_id(2) * TILE_KEYS
    stride = tl.load(step + _PARTITIONS_AT) * TILE_KEYS
    highest = tl.full((LANES,), LOWEST, tl.float32)
    total = tl.full((LANES,), 0, tl.float32)
    sums = tl.full((LANES, DIM), 0, tl.float32)
    sequence = sequence_of(step, row)
    for start in range(tl.maximum(0, position + 1 - WINDOW) + first, position + 1, stride):
        token = start + tl.arange(0, TILE_KEYS)
        mask = (token <= position)[:, None] & is_dim
        tile = load_rows(slots, keys, sequence, token, dims, mask, SLOT_FLOATS, HEAD_SIZE, RING_ROWS).to(tl.float16)
        sums, highest, total = add_tile(
            tl.dot(query, tl.trans(tile)), (token <= position)[None, :], tile, sums, highest, total
        )
    if RATIO:
        count = (position + 1) // RATIO
        for start in range(first, tl.minimum(count, TOP), stride):
            index = start + tl.arange(0, TILE_KEYS)
            numbers = _chosen(choices + row * CHOICES_STRIDE, index, count, TOP)
            tile = tl.load(
                entries_at(step, row, entries, numbers, RATIO, HEAD_SIZE)[:, None] + dims[None, :], is_dim, other=0.0
            )
            is_seen = (index < tl.minimum(count, TOP))[None, :]
            sums, highest, total = add_tile(tl.dot(query, tl.trans(tile)), is_seen, tile, sums, highest, total)
    _store_partial(step, partials, head, lane < GROUP, dims, sums, highest, total, GROUP, HEAD_SIZE)
