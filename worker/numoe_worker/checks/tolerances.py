"""The errors that rounding explains."""

from numoe.checkpoint.weight_types import F32, WeightType

FLOAT32_ERROR = 2e-5
HALF_ERROR = 3e-3  # The KV cache holds halves.
BF16_ERROR = 1.5e-2
INT8_ERROR = 3e-2  # Activations become int8 for quantised weights.


def product_error(isa: str, kind: WeightType) -> float:
    """This holds for `exact_rows`. Tensor cores round all but float32 weights to TF32."""
    return HALF_ERROR if kind != F32 and isa.startswith("cuda") else FLOAT32_ERROR


def attention_error(isa: str) -> float:
    return BF16_ERROR if isa == "amx" else HALF_ERROR
