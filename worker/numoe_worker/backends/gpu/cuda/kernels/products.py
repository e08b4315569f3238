"""Weights times rows. gpu/products.py explains the rows, the tiles and the constants.

A program takes TILE_COLUMNS columns, and walks along them TILE_DEPTH weights at a time.
"""

import triton
import triton.language as tl

from numoe.graph.parameters import ActivationKind
from numoe_worker.backends.gpu.cuda.kernels.functions import sigmoid
from numoe_worker.backends.gpu.cuda.kernels.weights import decode

# Some models have activations beyond the largest half, so all are divided by this. Then they may reach a million.
_HEADROOM = tl.constexpr(16.0)
_SWIGLU = tl.constexpr(int(ActivationKind.SWIGLU))
_CLAMPED_SWIGLU = tl.constexpr(int(ActivationKind.CLAMPED_SWIGLU))
_GEGLU = tl.constexpr(int(ActivationKind.GEGLU))
_LIMITED_SILU = tl.constexpr(int(ActivationKind.LIMITED_SILU))
_SQUARED_RELU = tl.constexpr(int(ActivationKind.SQUARED_RELU))


@triton.jit
def _limited(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Unlike `minimum`, `where` lets a NaN through."""
    return tl.where(values > LIMIT, LIMIT, values)


@triton.jit
def _activated(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == _SWIGLU:
        gate *= sigmoid(gate)
    elif ACTIVATION == _GEGLU:
        gate *= sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    else:
        up = -_limited(-_limited(up, LIMIT), LIMIT)
        if ACTIVATION == _LIMITED_SILU:
            gate = _limited(gate * sigmoid(gate), LIMIT)
        else:
            gate = _limited(gate, LIMIT)
            gate *= sigmoid(SLOPE * gate)
        if ACTIVATION == _CLAMPED_SWIGLU:
            up += 1
    return gate * up


@triton.jit
def _store_result(
    out: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    IS_GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """With IS_GATED, the output holds the gate's result if there is a gate, and gets the activation."""
    if IS_GATED:
        if ACTIVATION == _SQUARED_RELU:
            values = tl.where(values < 0, 0.0, values * values)
        else:
            values = _activated(tl.load(out, mask, other=0.0), values, ACTIVATION, LIMIT, SLOPE)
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
    CAPACITY: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    RUN_COLUMNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """A program takes one row. The weights are decoded in registers."""
    first_column = tl.program_id(0) * TILE_COLUMNS
    column = first_column + tl.arange(0, TILE_COLUMNS)
    row = tl.program_id(1)
    if IS_ROUTED:
        expert = tl.load(routes + (row // TOP_K * ROUTES_STRIDE + row % TOP_K * 2))
        matrix = tl.load(places + expert) - FIRST
        if (matrix < 0) | (matrix >= CAPACITY):
            return
        weights += matrix * (COLUMNS * COLUMN_BYTES)
        bias += (FIRST + matrix) * COLUMNS
    else:
        out += FIRST
        bias += FIRST
        x += (FIRST + first_column) // RUN_COLUMNS * DEPTH
    columns = weights + tl.minimum(column, COLUMNS - 1) * COLUMN_BYTES
    sums = tl.full((TILE_COLUMNS, TILE_DEPTH), 0, tl.float32)
    for first in range(0, DEPTH, TILE_DEPTH):
        inputs = first + tl.arange(0, TILE_DEPTH)
        values = tl.load(x + (row // ROWS_PER_INPUT * X_STRIDE + inputs), inputs < DEPTH, other=0.0)
        decoded = decode(columns, codebook, first, TYPE, IS_CODED, BLOCK_WEIGHTS, BLOCK_BYTES, DEPTH, TILE_DEPTH)
        sums += decoded * values[None, :]
    totals = tl.sum(sums, 1)
    if HAS_BIAS:
        totals += tl.load(bias + column, column < COLUMNS, other=0.0)
    _store_result(out + (row * OUT_STRIDE + column), totals, column < COLUMNS, IS_GATED, ACTIVATION, LIMIT, SLOPE)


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
    CAPACITY: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    RUN_COLUMNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    COUNT_AT: tl.constexpr,
    TILES_AT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """A program takes one tile of rows, on tensor cores.

    It multiplies halves, and adds in float32. F32 weights, which routers have, get float32's precision.
    """
    first_column = tl.program_id(0) * TILE_COLUMNS
    column = first_column + tl.arange(0, TILE_COLUMNS)
    tile_index = tl.program_id(1)
    if IS_ROUTED:
        tile = order + (TILES_AT + 1 + 3 * tile_index)
        matrix = tl.load(tile) - FIRST
        start = tl.load(tile + 1)
        end = tl.load(tile + 2)
        is_empty = (tile_index >= tl.load(order + TILES_AT)) | (start >= end)
        if is_empty | (matrix < 0) | (matrix >= CAPACITY):
            return
        weights += matrix * (COLUMNS * COLUMN_BYTES)
        bias += (FIRST + matrix) * COLUMNS
        index = start + tl.arange(0, TILE_ROWS)
        row = tl.load(order + tl.minimum(index, end - 1))
    else:
        out += FIRST
        bias += FIRST
        x += (FIRST + first_column) // RUN_COLUMNS * DEPTH
        end = tl.load(step + COUNT_AT)
        index = tile_index * TILE_ROWS + tl.arange(0, TILE_ROWS)
        row = tl.minimum(index, end - 1)
    columns = weights + tl.minimum(column, COLUMNS - 1) * COLUMN_BYTES
    sums = tl.full((TILE_COLUMNS, TILE_ROWS), 0, tl.float32)
    for first in range(0, DEPTH, TILE_DEPTH):
        inputs = (first + tl.arange(0, TILE_DEPTH))[:, None]
        values = tl.load(x + ((row // ROWS_PER_INPUT * X_STRIDE)[None, :] + inputs), inputs < DEPTH, other=0.0)
        decoded = decode(columns, codebook, first, TYPE, IS_CODED, BLOCK_WEIGHTS, BLOCK_BYTES, DEPTH, TILE_DEPTH)
        if TYPE == "F32":
            sums = tl.dot(decoded, values, sums, input_precision="tf32x3")
        else:
            sums = tl.dot(decoded.to(tl.float16), (values * (1 / _HEADROOM)).to(tl.float16), sums)
    if TYPE != "F32":
        sums *= _HEADROOM
    if HAS_BIAS:
        sums += tl.load(bias + column, column < COLUMNS, other=0.0)[:, None]
    mask = (column < COLUMNS)[:, None] & (index < end)[None, :]
    _store_result(out + ((row * OUT_STRIDE)[None, :] + column[:, None]), sums, mask, IS_GATED, ACTIVATION, LIMIT, SLOPE)
