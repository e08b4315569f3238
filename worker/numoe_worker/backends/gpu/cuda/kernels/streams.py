"""The operations on several residual streams, which graph/operations.py describes.

A program takes CHUNK values of each of one row's streams, as [stream, value]. Streams have no padding.
"""

import triton
import triton.language as tl

from numoe_worker.backends.gpu.cuda.kernels.functions import sigmoid


@triton.jit
def _tile(
    STREAMS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the program's columns of one stream, its offsets in all the streams, and the mask for those."""
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    stream = tl.arange(0, LANES)[:, None]
    offsets = (tl.program_id(1) * STREAMS + stream) * SIZE + columns[None, :]
    return columns, offsets, (stream < STREAMS) & (columns < SIZE)[None, :]


@triton.jit
def merge_streams(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    columns, offsets, mask = _tile(STREAMS, SIZE, LANES, CHUNK)
    values = tl.load(x + offsets, mask, other=0.0)
    if GATES_WIDTH == STREAMS * SIZE:
        values *= sigmoid(tl.load(gates + offsets, mask, other=0.0))
    elif GATES_WIDTH:
        stream = tl.arange(0, LANES)[:, None]
        values *= sigmoid(tl.load(gates + (row * GATES_STRIDE + stream), stream < STREAMS, other=0.0)) + EPSILON
    else:
        values /= STREAMS
    tl.store(out + (row * SIZE + columns), tl.sum(values, 0), columns < SIZE)


@triton.jit
def update_streams(
    x: tl.tensor,
    addend: tl.tensor,
    gates: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    GATES_AT: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ITERATIONS: tl.constexpr,
    EPSILON: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    columns, offsets, mask = _tile(STREAMS, SIZE, LANES, CHUNK)
    stream = tl.arange(0, LANES)
    own_gates = gates + (row * GATES_STRIDE + GATES_AT)
    values = tl.load(x + offsets, mask, other=0.0)
    if ITERATIONS:
        in_square = (stream < STREAMS)[:, None] & (stream < STREAMS)[None, :]
        logits = tl.load(own_gates + (STREAMS + stream[:, None] * STREAMS + stream[None, :]), in_square, other=-1e30)
        mixing = tl.exp(logits - tl.max(logits, 1)[:, None])
        mixing = tl.where(in_square, mixing / tl.sum(mixing, 1)[:, None] + EPSILON, 0.0)
        mixing /= tl.sum(mixing, 0)[None, :] + EPSILON
        for _ in range(ITERATIONS - 1):
            mixing /= tl.sum(mixing, 1)[:, None] + EPSILON
            mixing /= tl.sum(mixing, 0)[None, :] + EPSILON
        values = tl.sum(mixing[:, :, None] * values[:, None, :], 0)
    weights = 2 * sigmoid(tl.load(own_gates + stream, stream < STREAMS, other=0.0))
    values += weights[:, None] * tl.load(addend + (row * SIZE + columns), columns < SIZE, other=0.0)[None, :]
    tl.store(x + offsets, values, mask)


@triton.jit
def match_streams(
    x: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Unlike the others, a program takes one whole stream."""
    row = tl.program_id(1)
    lane = tl.arange(0, LANES)
    mask = lane < SIZE
    offsets = (row * STREAMS + tl.program_id(0)) * SIZE + lane
    score = tl.sum(tl.load(x + offsets, mask, other=0.0) * tl.load(keys + offsets, mask, other=0.0)) / SIZE**0.5
    root = tl.sqrt(tl.abs(score))
    weight = sigmoid(tl.where(score < 0, -root, root))
    tl.store(out + offsets, weight * tl.load(values + (row * SIZE + lane), mask, other=0.0), mask)
