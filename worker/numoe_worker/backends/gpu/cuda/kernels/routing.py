"""What comes before and after the experts' products. None of it is read back to the host."""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.cuda.kernels.functions import LOWEST_KEY, sigmoid, softplus, sort_keys


@triton.jit
def _ranks(keys: tl.tensor, owner: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns the rank of each lane's owner if that is below COUNT, and else COUNT. A tie goes to the lower owner."""
    rank = owner * 0 + COUNT
    for k in range(COUNT):
        has_best_key = keys == tl.max(keys, 1)[:, None]
        is_best = owner == tl.min(tl.where(has_best_key, owner, 1 << 30), 1)[:, None]
        rank = tl.where(is_best, k, rank)
        keys = tl.where(is_best, LOWEST_KEY, keys)
    return rank


@triton.jit
def _weigh_given(
    given: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    expert: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """The experts' numbers come from a file, so they are not trusted. They may repeat."""
    total = tl.full(is_row.shape, 1e-20, tl.float32)
    for is_writing in tl.static_range(2):
        for k in range(TOP_K):
            chosen = tl.minimum(tl.maximum(tl.load(given + k, is_row, other=0.0).to(tl.int32), 0), EXPERTS - 1)
            weight = tl.sum(tl.where(expert == chosen, weights, 0.0), 1)[:, None]
            if is_writing:
                weight *= SCALE / total if NORMALISE else SCALE
                tl.store(pairs + 2 * k, chosen, is_row)
                tl.store(pairs + 2 * k + 1, weight.to(tl.int32, bitcast=True), is_row)
                tl.atomic_add(counts + chosen, chosen * 0 + 1, is_row, sem="relaxed")
            else:
                total += weight


@triton.jit
def route(
    step: tl.tensor,
    logits: tl.tensor,
    routes: tl.tensor,
    counts: tl.tensor,
    score_bias: tl.tensor,
    given: tl.tensor,
    COUNT_AT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    IS_SOFTMAX: tl.constexpr,
    GIVEN_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    USED_GROUPS: tl.constexpr,
    HAS_SCORE_BIAS: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes ROWS rows, with a lane for each expert."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.broadcast_to(tl.arange(0, LANES)[None, :], (ROWS, LANES))
    is_real = (row < tl.load(step + COUNT_AT)) & (expert < EXPERTS)
    scores = tl.load(logits + (row * LOGITS_STRIDE + expert), is_real, other=-1e30)
    if IS_SOFTMAX:
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        weights /= tl.sum(weights, 1)[:, None]
    else:
        weights = sigmoid(scores) if IS_SIGMOID else tl.sqrt(softplus(scores))
        scores = weights
    if GIVEN_STRIDE:
        is_row = row < tl.load(step + COUNT_AT)
        pairs = routes + row * ROUTES_STRIDE
        _weigh_given(
            given + row * GIVEN_STRIDE, is_row, weights, expert, pairs, counts, EXPERTS, TOP_K, NORMALISE, SCALE
        )
        return
    if HAS_SCORE_BIAS:
        scores = weights + tl.load(score_bias + expert, expert < EXPERTS, other=0.0)
    keys = tl.where(is_real, sort_keys(scores), LOWEST_KEY)

    if GROUPS > 1:  # A group's score is the sum of its best two experts, or with a softmax that of its best.
        group = expert // (EXPERTS // GROUPS)
        group_keys = tl.full((ROWS, LANES), LOWEST_KEY, tl.int32)
        for index in range(GROUPS):
            in_group = group == index
            rank_in_group = _ranks(tl.where(in_group, keys, LOWEST_KEY), expert, 2)
            is_counted = rank_in_group < (1 if IS_SOFTMAX else 2)
            group_score = tl.sum(tl.where(is_counted, scores, 0.0), 1)
            group_keys = tl.where(in_group, sort_keys(group_score)[:, None], group_keys)
        keys = tl.where(_ranks(group_keys, group, USED_GROUPS) < USED_GROUPS, keys, LOWEST_KEY)

    rank = _ranks(keys, expert, TOP_K)
    is_chosen = is_real & (rank < TOP_K)
    if NORMALISE:
        weights /= tl.sum(tl.where(rank < TOP_K, weights, 0.0), 1)[:, None] + 1e-20
    pair = routes + (row * ROUTES_STRIDE + 2 * rank)
    tl.store(pair, expert, is_chosen)
    tl.store(pair + 1, (weights * SCALE).to(tl.int32, bitcast=True), is_chosen)
    tl.atomic_add(counts + expert, rank * 0 + 1, is_chosen, sem="relaxed")


@triton.jit
def _places_of(
    assignment: tl.tensor,
    count: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns the place of each assignment's expert, or -1 if the expert is not here or the assignment is not real."""
    is_real = assignment < count
    expert = tl.load(routes + (assignment // TOP_K * ROUTES_STRIDE + assignment % TOP_K * 2), is_real, other=0)
    return tl.load(places + expert, is_real, other=-1)


@triton.jit
def sort_by_expert(
    step: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    counters: tl.tensor,
    COUNT_AT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    TILES_AT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes one place. It numbers its tiles without hearing from the others, so its last may be empty."""
    place = tl.program_id(0)
    count = tl.load(step + COUNT_AT) * TOP_K
    start = place * 0
    for first in range(0, count, CHUNK):
        found = _places_of(first + tl.arange(0, CHUNK), count, routes, places, TOP_K, ROUTES_STRIDE)
        start += tl.sum(((found >= 0) & (found < place)).to(tl.int32))

    end = start
    for first in range(0, count, CHUNK):
        assignment = first + tl.arange(0, CHUNK)
        is_here = _places_of(assignment, count, routes, places, TOP_K, ROUTES_STRIDE) == place
        tl.store(order + (end - 1 + tl.cumsum(is_here.to(tl.int32))), assignment, is_here)
        end += tl.sum(is_here.to(tl.int32))

    for index in range(end // TILE_ROWS - start // TILE_ROWS + 1):
        tile = order + (TILES_AT + 1 + 3 * (start // TILE_ROWS + place + index))
        tl.store(tile, place)
        tl.store(tile + 1, start + index * TILE_ROWS)
        tl.store(tile + 2, tl.minimum(start + (index + 1) * TILE_ROWS, end))
    tl.store(order + TILES_AT, end // TILE_ROWS + EXPERTS, place == EXPERTS - 1)
    tl.atomic_add(counters + 1, (end > start).to(tl.int32), sem="relaxed")


@triton.jit
def combine(
    step: tl.tensor,
    results: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    COUNT_AT: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    MAX_UNSORTED: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Adds up each row's weighted results from the experts that are here, in the router's order."""
    offset = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    rows = tl.load(step + COUNT_AT)
    row = offset // STRIDE
    column = offset % STRIDE
    mask = (row < rows) & (column < WIDTH)
    sums = tl.full((CHUNK,), 0, tl.float32)
    assignments = tl.full((CHUNK,), 0, tl.int32)
    for k in range(TOP_K):
        pair = routes + (row * ROUTES_STRIDE + 2 * k)
        expert = tl.load(pair, mask, other=0)
        is_here = tl.load(places + expert, mask, other=-1) >= 0
        weight = tl.load(pair + 1, is_here, other=0).to(tl.float32, bitcast=True)
        sums += weight * tl.load(results + ((row * TOP_K + k) * STRIDE + column), is_here, other=0.0)
        assignments += (is_here & (column == 0)).to(tl.int32)
    tl.store(out + offset, sums, mask)

    total = tl.sum(assignments)
    tl.atomic_add(counters, total, total > 0, sem="relaxed")
    # Each unsorted assignment reads its expert's weights. For sorted ones, `sort_by_expert` has counted the reads.
    tl.atomic_add(counters + 1, total, (total > 0) & (rows * TOP_K <= MAX_UNSORTED), sem="relaxed")
