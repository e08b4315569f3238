"""Operations on rows. gpu/ops.py says what each does. Except in `norm`, a program takes CHUNK values."""

import triton
import triton.language as tl

from numoe_worker.backends.gpu import step_table
from numoe_worker.backends.gpu.cuda.kernels.functions import sigmoid
from numoe_worker.backends.gpu.ops import RescaleKind

_ROUTES = tl.constexpr(int(RescaleKind.ROUTES))
_SOFT_CAP = tl.constexpr(int(RescaleKind.SOFT_CAP))
_BY_ROW = tl.constexpr(int(RescaleKind.BY_ROW))
_OUTPUTS_AT = tl.constexpr(step_table.OUTPUTS_AT)
_OUTPUT_ROWS_AT = tl.constexpr(step_table.OUTPUT_ROWS_AT)


@triton.jit
def norm(
    step: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    COUNT_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    RUNS_IN_ROW: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_RUNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes RUNS runs of SIZE values."""
    run = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None]
    lane = tl.arange(0, LANES)[None, :]
    offset = run // RUNS_IN_ROW * STRIDE + run % RUNS_IN_ROW * SIZE + lane
    mask = (run < tl.load(step + COUNT_AT) * RUNS_IN_ROW) & (lane < SIZE)
    values = tl.load(x + offset, mask, other=0.0)
    if HAS_BIAS:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    factor = 1 / tl.sqrt(tl.sum(values * values, 1) / SIZE + EPSILON)
    values = values * factor[:, None] * tl.load(weight + (run % WEIGHT_RUNS * SIZE + lane), mask, other=0.0)
    if HAS_BIAS:
        values += tl.load(bias + lane, lane < SIZE, other=0.0)
    tl.store(out + offset, values, mask)


@triton.jit
def add(
    step: tl.tensor,
    addend: tl.tensor,
    x: tl.tensor,
    COUNT_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    offset = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = offset < tl.load(step + COUNT_AT) * STRIDE
    sums = tl.load(x + offset, mask) + tl.load(addend + offset, mask) * SCALE
    tl.store(x + offset, sums, mask)


@triton.jit
def gate(
    step: tl.tensor,
    by: tl.tensor,
    x: tl.tensor,
    COUNT_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_STRIDE: tl.constexpr,
    RUN: tl.constexpr,
    IS_SILU: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    offset = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = (offset < tl.load(step + COUNT_AT) * STRIDE) & (offset % STRIDE < WIDTH)
    gates = tl.load(by + (offset // STRIDE * BY_STRIDE + offset % STRIDE // RUN), mask, other=0.0)
    values = tl.load(x + offset, mask, other=0.0) * sigmoid(gates)
    if IS_SILU:
        values *= gates
    tl.store(x + offset, values, mask)


@triton.jit
def rescale(
    step: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    COUNT_AT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    PLACES_AT: tl.constexpr,
    PLACE_INTS: tl.constexpr,
    IS_GIVEN_AT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    offset = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = (offset < tl.load(step + COUNT_AT) * STRIDE) & (offset % STRIDE < WIDTH)
    if KIND == _ROUTES:
        mask &= offset % 2 == 1
    values = tl.load(x + offset, mask, other=0.0)
    if KIND == _SOFT_CAP:
        values = LIMIT * (sigmoid(2 * values / LIMIT) - sigmoid(-2 * values / LIMIT))
    elif KIND == _ROUTES:
        experts = tl.load(x.to(tl.pointer_type(tl.int32)) + (offset - 1), mask, other=0)
        values *= tl.load(factors + experts)
    elif KIND == _BY_ROW:
        places = tl.load(step + PLACES_AT)
        flags_at = tl.where(places > 0, places + offset // STRIDE * PLACE_INTS + IS_GIVEN_AT, PLACES_AT)
        values *= tl.load(factors + tl.load(step + flags_at, mask, other=0))  # Without places, the flag reads as 0.
    else:
        values *= tl.load(factors)
    tl.store(x + offset, values, mask)


@triton.jit
def splice(
    step: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    COUNT_AT: tl.constexpr,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_RUN: tl.constexpr,
    X_AT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_RUN: tl.constexpr,
    OUT_AT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row = index // (RUNS * SIZE)
    run = index // SIZE % RUNS
    in_run = index % SIZE
    mask = row < tl.load(step + COUNT_AT)
    values = tl.load(x + (row * X_STRIDE + run * X_RUN + X_AT + in_run), mask)
    tl.store(out + (row * OUT_STRIDE + run * OUT_RUN + OUT_AT + in_run), values, mask)


@triton.jit
def keep_outputs(step: tl.tensor, x: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, CHUNK: tl.constexpr) -> None:
    offset = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = offset < tl.load(step + _OUTPUTS_AT) * STRIDE
    row = tl.load(step + _OUTPUT_ROWS_AT + offset // STRIDE, mask, other=0)
    values = tl.load(x + (row * STRIDE + offset % STRIDE), mask)
    tl.store(out + offset, values, mask)


@triton.jit
def clear(value: tl.tensor) -> None:
    """This is the smallest kernel, for trying the compiler."""
    tl.store(value, 0.0)
