"""Entries, each of which stands for RATIO tokens, and an indexer's choice among them. They lie as on the CPU."""

import triton
import triton.language as tl

from numoe.limits import PAGE_TOKENS
from numoe_worker.backends.gpu.cuda.kernels.attention import load_rotated
from numoe_worker.backends.gpu.cuda.kernels.functions import sort_keys
from numoe_worker.backends.gpu.cuda.kernels.history import POSITIONS_AT, load_rows, sequence_of

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


@triton.jit
def entries_at(
    step: tl.tensor,
    row: tl.tensor,
    entries: tl.tensor,
    numbers: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the first halves of some entries of a row's sequence."""
    last_token = (numbers + 1) * RATIO - 1
    page = tl.load(step + (tl.load(step + POSITIONS_AT + 2 * row + 1) + last_token // _PAGE_TOKENS))
    place = page * ((_PAGE_TOKENS + RATIO - 1) // RATIO) + last_token % _PAGE_TOKENS // RATIO
    return entries.to(tl.pointer_type(tl.float16)) + place * SIZE


@triton.jit
def rotate(
    step: tl.tensor,
    turns: tl.tensor,
    x: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes TILE_HEADS heads of one row."""
    row = tl.program_id(1)
    head = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads = x + (row * STRIDE + tl.minimum(head, HEADS - 1) * HEAD_SIZE)
    dims = ROPE_AT + tl.arange(0, DIM)
    position = tl.load(step + POSITIONS_AT + 2 * row) + head * 0
    values = load_rotated(heads, dims, position, turns, HEAD_SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE)
    tl.debug_barrier()  # Other threads may still be reading these values as their partners.
    tl.store(heads[:, None] + dims[None, :], values, (head < HEADS)[:, None] & (dims < ROPE_AT + ROPE_SIZE)[None, :])


@triton.jit
def _pooled(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    place_logits: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    dims: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAPS: tl.constexpr,
    HAS_LOGITS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Takes a softmax over an entry's tokens for each channel, TOKENS at a time."""
    width = SIZE * (1 + OVERLAPS)
    sequence = sequence_of(step, row)
    highest = tl.full(dims.shape, -1e30, tl.float32)
    total = tl.full(dims.shape, 0, tl.float32)
    sums = tl.full(dims.shape, 0, tl.float32)
    for half in tl.static_range(1 + OVERLAPS):
        columns = half * SIZE + dims
        for start in range(0, RATIO, TOKENS):
            place = start + tl.arange(0, TOKENS)
            position = first + (half - OVERLAPS) * RATIO + place
            mask = ((place < RATIO) & (position >= 0))[:, None] & (dims < SIZE)[None, :]
            values = load_rows(slots, x, sequence, position, columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS)
            logits = tl.where(mask, 0.0, -1e30)
            if HAS_LOGITS:
                logits += load_rows(slots, x, sequence, position, width + columns, mask, SLOT_FLOATS, STRIDE, RING_ROWS)
                logits += tl.load(place_logits + (place[:, None] * width + columns[None, :]), mask, other=0.0)
            new_highest = tl.maximum(highest, tl.max(logits, 0))
            terms = tl.where(mask, tl.exp(logits - new_highest[None, :]), 0.0)
            rescale = tl.exp(highest - new_highest)
            sums = sums * rescale + tl.sum(terms * values, 0)
            total = total * rescale + tl.sum(terms, 0)
            highest = new_highest
    return tl.where(dims < SIZE, sums / tl.maximum(total, 1e-30), 0.0)


@triton.jit
def pool(
    step: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    place_logits: tl.tensor,
    norm: tl.tensor,
    turns: tl.tensor,
    scratch: tl.tensor,
    entries: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAPS: tl.constexpr,
    HAS_LOGITS: tl.constexpr,
    HAS_NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    IS_ADJACENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes one row, and has work only if that ends an entry. The rope reads the entry from the scratch."""
    row = tl.program_id(0)
    end = tl.load(step + POSITIONS_AT + 2 * row) + 1
    if end % RATIO != 0:
        return
    dims = tl.arange(0, DIM)
    mask = dims < SIZE
    if RATIO == 1:
        entry = tl.load(x + (row * STRIDE + dims), mask, other=0.0)
    else:
        entry = _pooled(
            step,
            slots,
            x,
            place_logits,
            row,
            end - RATIO,
            dims,
            RATIO,
            SIZE,
            OVERLAPS,
            HAS_LOGITS,
            STRIDE,
            SLOT_FLOATS,
            RING_ROWS,
            TOKENS,
        )
    if HAS_NORM:
        entry *= tl.load(norm + dims, mask, other=0.0) / tl.sqrt(tl.sum(entry * entry) / SIZE + EPSILON)
    tl.store(scratch + (row * SIZE + dims), entry, mask)
    tl.debug_barrier()

    one = tl.arange(0, 1)
    rotated = load_rotated(
        scratch + (row * SIZE + one), dims, end - RATIO + one, turns, SIZE, ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE
    )
    target = entries_at(step, row, entries, end // RATIO - 1 + one, RATIO, SIZE)
    tl.store(target[:, None] + dims[None, :], rotated.to(tl.float16), mask[None, :])


@triton.jit
def score(
    step: tl.tensor,
    first_row: tl.tensor,
    queries: tl.tensor,
    head_weights: tl.tensor,
    entries: tl.tensor,
    keys: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    TOP: tl.constexpr,
    HEADS: tl.constexpr,
    HAS_WEIGHTS: tl.constexpr,
    STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ENTRIES: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program scores TILE_ENTRIES entries for one of a round's rows, and writes the scores as sort keys."""
    row = tl.load(first_row) + tl.program_id(1)
    count = (tl.load(step + POSITIONS_AT + 2 * row) + 1) // RATIO
    if (count <= TOP) | (tl.program_id(0) * TILE_ENTRIES >= count):
        return
    numbers = tl.program_id(0) * TILE_ENTRIES + tl.arange(0, TILE_ENTRIES)
    dims = tl.arange(0, DIM)[None, :]
    pointers = entries_at(step, row, entries, tl.minimum(numbers, count - 1), RATIO, SIZE)
    tile = tl.load(pointers[:, None] + dims, dims < SIZE, other=0.0)
    scores = tl.full((TILE_ENTRIES,), 0, tl.float32)
    for first_head in range(0, HEADS, TILE_HEADS):
        head = first_head + tl.arange(0, TILE_HEADS)[:, None]
        query = tl.load(queries + (row * STRIDE + head * SIZE + dims), (head < HEADS) & (dims < SIZE), other=0.0)
        products = tl.maximum(tl.dot(query.to(tl.float16), tl.trans(tile)), 0.0)
        if HAS_WEIGHTS:
            products *= tl.load(head_weights + (row * WEIGHTS_STRIDE + head), head < HEADS, other=0.0)
        scores += tl.sum(products, 0)
    tl.store(keys + (tl.program_id(1) * KEYS_STRIDE + numbers), sort_keys(scores), numbers < count)


@triton.jit
def keep_best(
    step: tl.tensor,
    first_row: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes one of a round's rows. It finds the lowest key that is chosen a byte at a time, by counting."""
    row = tl.load(first_row) + tl.program_id(0)
    count = (tl.load(step + POSITIONS_AT + 2 * row) + 1) // RATIO
    if count <= TOP:
        return
    own_keys = keys + tl.program_id(0) * KEYS_STRIDE
    byte = tl.arange(0, 256)
    threshold = count * 0  # These are its highest bytes so far, as a signed number.
    ties = count * 0 + TOP
    for shift in tl.static_range(24, -8, -8):
        lowest = -128 if shift == 24 else threshold * 256
        counts = tl.full((256,), 0, tl.int32)
        for first in range(0, count, CHUNK):
            numbers = first + tl.arange(0, CHUNK)
            prefixes = tl.load(own_keys + numbers, numbers < count, other=0) >> shift
            is_counted = (numbers < count) & (prefixes >= lowest) & (prefixes <= lowest + 255)
            # The other keys go to the lowest bin, which is above no other, and so is never added up.
            counts += tl.histogram(tl.where(is_counted, prefixes - lowest, 0), 256)
        above = tl.sum(counts) - tl.cumsum(counts)
        found = tl.min(tl.where(above < ties, byte, 255))
        ties -= tl.sum(tl.where(byte > found, counts, 0))
        threshold = lowest + found

    kept = count * 0
    for first in range(0, count, CHUNK):
        numbers = first + tl.arange(0, CHUNK)
        some_keys = tl.load(own_keys + numbers, numbers < count, other=0)
        is_tie = ((numbers < count) & (some_keys == threshold)).to(tl.int32)
        is_kept = (numbers < count) & ((some_keys > threshold) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties)))
        tl.store(out + (row * OUT_STRIDE + kept - 1 + tl.cumsum(is_kept.to(tl.int32))), numbers, is_kept)
        kept += tl.sum(is_kept.to(tl.int32))
        ties -= tl.sum(is_tie)
