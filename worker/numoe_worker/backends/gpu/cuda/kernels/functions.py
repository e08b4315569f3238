"""Small functions that several kernels call."""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(1 - 2**31)  # This sort key is below every score's.


@triton.jit
def sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-values, 80.0)))


@triton.jit
def softplus(values: tl.tensor) -> tl.tensor:
    exponentials = tl.exp(tl.minimum(values, 20.0))
    return tl.where(values > 20, values, tl.where(values < -8, exponentials, tl.log(1 + exponentials)))


@triton.jit
def sort_keys(scores: tl.tensor) -> tl.tensor:
    """Returns integers that sort as the scores do, so that even NaNs have an order."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST_KEY + 1)
