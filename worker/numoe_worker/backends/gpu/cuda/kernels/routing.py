"""Before and after the experts' products. None of it is read back to the host."""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.products import TILE_SLOTS

_TILE_SLOTS, _TAKEN = tl.constexpr(TILE_SLOTS), tl.constexpr(1 - 2**31)


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """As integers, so that even NaNs have an order."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1)


@triton.jit
def _ranks(keys: tl.tensor, owner: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Of each lane's owner, among the best COUNT, or else COUNT. A tie goes to the lower number."""
    rank = owner * 0 + COUNT
    for k in range(COUNT):
        is_best = owner == tl.min(tl.where(keys == tl.max(keys, 1)[:, None], owner, 1 << 30), 1)[:, None]
        rank, keys = tl.where(is_best, k, rank), tl.where(is_best, _TAKEN, keys)
    return rank


@triton.jit
def choose(
    step: tl.tensor,
    logits: tl.tensor,
    routes: tl.tensor,
    counts: tl.tensor,
    preferences: tl.tensor,
    COUNT_AT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    USED_GROUPS: tl.constexpr,
    HAS_PREFERENCES: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None]
    expert = tl.broadcast_to(tl.arange(0, LANES)[None, :], (RUNS, LANES))
    is_real = (row < tl.load(step + COUNT_AT)) & (expert < EXPERTS)
    scores = tl.load(logits + (row * LOGITS_STRIDE + expert), is_real, other=-1e30)
    if IS_SIGMOID:
        weights = 1 / (1 + tl.exp(tl.minimum(-scores, 80.0)))
        scores = weights
    else:
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        weights /= tl.sum(weights, 1)[:, None]
    if HAS_PREFERENCES:
        scores = weights + tl.load(preferences + expert, expert < EXPERTS, other=0.0)
    keys = tl.where(is_real, _ordered(scores), _TAKEN)
    if GROUPS > 1:
        group, worth = expert // (EXPERTS // GROUPS), tl.full((RUNS, LANES), _TAKEN, tl.int32)
        for index in range(GROUPS):
            is_best = _ranks(tl.where(group == index, keys, _TAKEN), expert, 2) < (2 if IS_SIGMOID else 1)
            worth = tl.where(group == index, _ordered(tl.sum(tl.where(is_best, scores, 0.0), 1))[:, None], worth)
        keys = tl.where(_ranks(worth, group, USED_GROUPS) < USED_GROUPS, keys, _TAKEN)
    rank = _ranks(keys, expert, TOP_K)
    is_chosen = is_real & (rank < TOP_K)
    if NORMALISE:
        weights /= tl.sum(tl.where(rank < TOP_K, weights, 0.0), 1)[:, None] + 1e-20
    route = routes + (row * ROUTES_STRIDE + 2 * rank)
    tl.store(route, expert, is_chosen)
    tl.store(route + 1, (weights * SCALE).to(tl.int32, bitcast=True), is_chosen)
    tl.atomic_add(counts + expert, rank * 0 + 1, is_chosen, sem="relaxed")


@triton.jit
def _places_of(
    slot: tl.tensor, slots: tl.tensor, routes: tl.tensor, places: tl.tensor, TOP_K: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    expert = tl.load(routes + (slot // TOP_K * STRIDE + slot % TOP_K * 2), slot < slots, other=0)
    return tl.load(places + expert, slot < slots, other=-1)


@triton.jit
def group(
    step: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    visits: tl.tensor,
    COUNT_AT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    TILES_AT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes one place. Its tiles have numbers that need no word from the others, and one may be empty."""
    place, slots = tl.program_id(0), tl.load(step + COUNT_AT) * TOP_K
    first = place * 0
    for start in range(0, slots, CHUNK):
        theirs = _places_of(start + tl.arange(0, CHUNK), slots, routes, places, TOP_K, ROUTES_STRIDE)
        first += tl.sum(((theirs >= 0) & (theirs < place)).to(tl.int32))
    end = first
    for start in range(0, slots, CHUNK):
        slot = start + tl.arange(0, CHUNK)
        is_own = _places_of(slot, slots, routes, places, TOP_K, ROUTES_STRIDE) == place
        tl.store(order + (end - 1 + tl.cumsum(is_own.to(tl.int32))), slot, is_own)
        end += tl.sum(is_own.to(tl.int32))
    for index in range(end // _TILE_SLOTS - first // _TILE_SLOTS + 1):
        tile = order + (TILES_AT + 1 + 3 * (first // _TILE_SLOTS + place + index))
        tl.store(tile, place)
        tl.store(tile + 1, first + index * _TILE_SLOTS)
        tl.store(tile + 2, tl.minimum(first + (index + 1) * _TILE_SLOTS, end))
    tl.store(order + TILES_AT, end // _TILE_SLOTS + EXPERTS, place == EXPERTS - 1)
    tl.atomic_add(visits + 1, (end > first).to(tl.int32), sem="relaxed")


@triton.jit
def combine(
    step: tl.tensor,
    results: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    visits: tl.tensor,
    COUNT_AT: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    SPARSE_SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Adds up each row's visits to the experts that are here, in the router's order."""
    at, rows = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.load(step + COUNT_AT)
    row, i = at // STRIDE, at % STRIDE
    mask = (row < rows) & (i < WIDTH)
    sums, met = tl.full((CHUNK,), 0, tl.float32), tl.full((CHUNK,), 0, tl.int32)
    for k in range(TOP_K):
        route = routes + (row * ROUTES_STRIDE + 2 * k)
        is_here = tl.load(places + tl.load(route, mask, other=0), mask, other=-1) >= 0
        weight = tl.load(route + 1, is_here, other=0).to(tl.float32, bitcast=True)
        sums += weight * tl.load(results + ((row * TOP_K + k) * STRIDE + i), is_here, other=0.0)
        met += (is_here & (i == 0)).to(tl.int32)
    tl.store(out + at, sums, mask)
    total = tl.sum(met)
    tl.atomic_add(visits, total, total > 0, sem="relaxed")
    tl.atomic_add(visits + 1, total, (total > 0) & (rows * TOP_K <= SPARSE_SLOTS), sem="relaxed")  # or `group` counts
