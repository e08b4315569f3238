"""Operations on rows. A program takes CHUNK values, or RUNS runs of them."""

import triton
import triton.language as tl

from numoe_worker.backends.gpu import step_table

_OUTPUTS_AT, _OUTPUT_ROWS_AT = tl.constexpr(step_table.OUTPUTS_AT), tl.constexpr(step_table.OUTPUT_ROWS_AT)


@triton.jit
def norm(
    step: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    COUNT_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    RUNS_IN_ROW: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    run, i = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None], tl.arange(0, LANES)[None, :]
    at = run // RUNS_IN_ROW * STRIDE + run % RUNS_IN_ROW * SIZE + i
    mask = (run < tl.load(step + COUNT_AT) * RUNS_IN_ROW) & (i < SIZE)
    values = tl.load(x + at, mask, other=0.0)
    factor = 1 / tl.sqrt(tl.sum(values * values, 1) / SIZE + EPSILON)
    tl.store(out + at, values * factor[:, None] * tl.load(weight + i, i < SIZE), mask)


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
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = at < tl.load(step + COUNT_AT) * STRIDE
    tl.store(x + at, tl.load(x + at, mask) + tl.load(addend + at, mask) * SCALE, mask)


@triton.jit
def gate(
    step: tl.tensor,
    by: tl.tensor,
    x: tl.tensor,
    COUNT_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_SILU: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = at < tl.load(step + COUNT_AT) * STRIDE
    gates = tl.load(by + at, mask, other=0.0)
    values = tl.load(x + at, mask, other=0.0) / (1 + tl.exp(tl.minimum(-gates, 80.0)))
    tl.store(x + at, values * gates if IS_SILU else values, mask)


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
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row, run, i = at // (RUNS * SIZE), at // SIZE % RUNS, at % SIZE
    mask = row < tl.load(step + COUNT_AT)
    values = tl.load(x + (row * X_STRIDE + run * X_RUN + X_AT + i), mask)
    tl.store(out + (row * OUT_STRIDE + run * OUT_RUN + OUT_AT + i), values, mask)


@triton.jit
def keep_outputs(step: tl.tensor, x: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, CHUNK: tl.constexpr) -> None:
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    mask = at < tl.load(step + _OUTPUTS_AT) * STRIDE
    row = tl.load(step + _OUTPUT_ROWS_AT + at // STRIDE, mask, other=0)
    tl.store(out + at, tl.load(x + (row * STRIDE + at % STRIDE), mask), mask)
