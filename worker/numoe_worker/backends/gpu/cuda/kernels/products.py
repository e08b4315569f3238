"""Weights times rows. gpu/products.py explains slots, tiles and the constants. A program takes WIDE columns."""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.cuda.kernels.weights import decode
from numoe_worker.backends.gpu.products import TILE_SLOTS

_TILE_SLOTS = tl.constexpr(TILE_SLOTS)


@triton.jit
def _put(
    out: tl.tensor, values: tl.tensor, mask: tl.tensor, IS_GATED: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr
) -> None:
    if IS_GATED:
        gate = tl.load(out, mask, other=0.0)
        if LIMIT > 0:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values)) + 1
        values *= gate / (1 + tl.exp(tl.minimum(-SLOPE * gate, 80.0)))
    tl.store(out, values, mask)


@triton.jit
def matrix_vector(
    weights: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    codebook: tl.tensor,
    routes: tl.tensor,
    places: tl.tensor,
    TYPE: tl.constexpr,
    IS_CODED: tl.constexpr,
    BLOCK_WEIGHTS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    COLUMN_BYTES: tl.constexpr,
    FIRST: tl.constexpr,
    ROOM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    VISITS_PER_X: tl.constexpr,
    RUN_COLUMNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
) -> None:
    """For one slot. The weights are decoded in registers."""
    slot, column = tl.program_id(1), tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    if IS_ROUTED:
        matrix = tl.load(places + tl.load(routes + (slot // TOP_K * ROUTES_STRIDE + slot % TOP_K * 2))) - FIRST
        if (matrix < 0) | (matrix >= ROOM):
            return
        weights += matrix * (COLUMNS * COLUMN_BYTES)
        bias += (FIRST + matrix) * COLUMNS
    else:
        out += FIRST
        bias += FIRST
        x += (FIRST + tl.program_id(0) * WIDE) // RUN_COLUMNS * DEPTH
    columns = weights + tl.minimum(column, COLUMNS - 1) * COLUMN_BYTES
    sums = tl.full((WIDE, DEEP), 0, tl.float32)
    for first in range(0, DEPTH, DEEP):
        inputs = first + tl.arange(0, DEEP)
        values = tl.load(x + (slot // VISITS_PER_X * X_STRIDE + inputs), inputs < DEPTH, other=0.0)
        sums += (
            decode(columns, codebook, first, TYPE, IS_CODED, BLOCK_WEIGHTS, BLOCK_BYTES, DEPTH, DEEP) * values[None, :]
        )
    totals = tl.sum(sums, 1)
    if HAS_BIAS:
        totals += tl.load(bias + column, column < COLUMNS, other=0.0)
    _put(out + (slot * OUT_STRIDE + column), totals, column < COLUMNS, IS_GATED, LIMIT, SLOPE)


@triton.jit
def matrix_matrix(
    weights: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    codebook: tl.tensor,
    step: tl.tensor,
    order: tl.tensor,
    TYPE: tl.constexpr,
    IS_CODED: tl.constexpr,
    BLOCK_WEIGHTS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    COLUMN_BYTES: tl.constexpr,
    FIRST: tl.constexpr,
    ROOM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    VISITS_PER_X: tl.constexpr,
    RUN_COLUMNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    COUNT_AT: tl.constexpr,
    TILES_AT: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
) -> None:
    """For one tile, on tensor cores. TF32 has the range that activations need, and routers get float32's precision."""
    column = tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    if IS_ROUTED:
        tile = order + (TILES_AT + 1 + 3 * tl.program_id(1))
        matrix, start, end = tl.load(tile) - FIRST, tl.load(tile + 1), tl.load(tile + 2)
        if (tl.program_id(1) >= tl.load(order + TILES_AT)) | (start >= end) | (matrix < 0) | (matrix >= ROOM):
            return
        weights += matrix * (COLUMNS * COLUMN_BYTES)
        bias += (FIRST + matrix) * COLUMNS
        index = start + tl.arange(0, _TILE_SLOTS)
        slot = tl.load(order + tl.minimum(index, end - 1))
    else:
        out += FIRST
        bias += FIRST
        x += (FIRST + tl.program_id(0) * WIDE) // RUN_COLUMNS * DEPTH
        index, end = tl.program_id(1) * _TILE_SLOTS + tl.arange(0, _TILE_SLOTS), tl.load(step + COUNT_AT)
        slot = tl.minimum(index, end - 1)
    columns = weights + tl.minimum(column, COLUMNS - 1) * COLUMN_BYTES
    sums = tl.full((WIDE, _TILE_SLOTS), 0, tl.float32)
    for first in range(0, DEPTH, DEEP):
        inputs = (first + tl.arange(0, DEEP))[:, None]
        values = tl.load(x + ((slot // VISITS_PER_X * X_STRIDE)[None, :] + inputs), inputs < DEPTH, other=0.0)
        decoded = decode(columns, codebook, first, TYPE, IS_CODED, BLOCK_WEIGHTS, BLOCK_BYTES, DEPTH, DEEP)
        sums = tl.dot(decoded, values, sums, input_precision="tf32x3" if TYPE == "F32" else "tf32")
    if HAS_BIAS:
        sums += tl.load(bias + column, column < COLUMNS, other=0.0)[:, None]
    mask = (column < COLUMNS)[:, None] & (index < end)[None, :]
    _put(out + ((slot * OUT_STRIDE)[None, :] + column[:, None]), sums, mask, IS_GATED, LIMIT, SLOPE)
