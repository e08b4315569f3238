"""GGUF's weight types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightType:
    name: str
    number: int
    block_weights: int
    block_bytes: int

    def bytes_for(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


F32 = WeightType("F32", 0, 1, 4)
F16 = WeightType("F16", 1, 1, 2)
BF16 = WeightType("BF16", 30, 1, 2)
Q4_0 = WeightType("Q4_0", 2, 32, 18)
Q8_0 = WeightType("Q8_0", 8, 32, 34)
MXFP4 = WeightType("MXFP4", 39, 32, 17)
FLOATS = (F32, F16, BF16)
I32 = WeightType("I32", 26, 1, 4)
I64 = WeightType("I64", 27, 1, 8)
INTEGERS = (I32, I64)  # Only tables of numbers may have these types.
CACHE_TYPES = {"f16": F16, "q8_0": Q8_0, "q4_0": Q4_0}

# No file has these two types. They hold the codes of the next three unchanged, in blocks of 32 weights.
# FP4_H has a half for each 16 weights, which scales their doubled FP4 values. Its codes lie as Q4_0's do.
# Q2_H has a half, which scales each code less 1. Byte i has the codes i, i + 8, i + 16 and i + 24, lowest first.
FP4_H = WeightType("FP4_H", 4, 32, 20)
Q2_H = WeightType("Q2_H", 5, 32, 10)
OWN_TYPES = (FP4_H, Q2_H)

# These types are recoded while loading.
NVFP4 = WeightType("NVFP4", 40, 64, 36)
Q1_0 = WeightType("Q1_0", 41, 128, 18)
Q2_0 = WeightType("Q2_0", 42, 64, 18)
F8_E4M3 = WeightType("F8_E4M3", 43, 1, 1)

# The quantisation blocks of these types hold indices into a codebook.
CODED = (
    WeightType("IQ1_S", 19, 256, 50),
    WeightType("IQ1_M", 29, 256, 56),
    WeightType("IQ2_XXS", 16, 256, 66),
    WeightType("IQ2_XS", 17, 256, 74),
    WeightType("IQ2_S", 22, 256, 82),
    WeightType("IQ3_XXS", 18, 256, 98),
    WeightType("IQ3_S", 21, 256, 110),
)

# The kernels read these types as they are.
NATIVE = {
    kind.number: kind
    for kind in (
        *FLOATS,
        Q4_0,
        Q8_0,
        WeightType("Q4_1", 3, 32, 20),
        WeightType("Q5_0", 6, 32, 22),
        WeightType("Q5_1", 7, 32, 24),
        WeightType("Q2_K", 10, 256, 84),
        WeightType("Q3_K", 11, 256, 110),
        WeightType("Q4_K", 12, 256, 144),
        WeightType("Q5_K", 13, 256, 176),
        WeightType("Q6_K", 14, 256, 210),
        WeightType("IQ4_NL", 20, 32, 18),
        WeightType("IQ4_XS", 23, 256, 136),
        MXFP4,
        *CODED,
        *OWN_TYPES,
    )
}

# Only ik_llama.cpp reads these types.
IK_TYPE_NAMES = {
    **dict(enumerate(("Q6_0", "IQ1_BN", "IQ2_BN", "Q8_K64", "IQ2_K", "IQ3_K", "IQ4_K", "IQ5_K", "IQ6_K"), 133)),
    **dict(enumerate(("IQ4_KS", "IQ2_KS", "IQ4_KSS"), 144)),
    **dict(enumerate(("Q8_KV", "IQ5_KS", "IQ2_KT", "IQ3_KT", "IQ4_KT", "IQ3_KS", "IQ2_KL", "IQ1_KT"), 151)),
}


def find(number: int) -> WeightType | None:
    """Returns the type that a file means by the number. Only a rare type needs the gguf package to be imported."""
    for known in (*NATIVE.values(), *INTEGERS, NVFP4, Q1_0, Q2_0, F8_E4M3):
        if known.number == number and known not in OWN_TYPES:
            return known
    import gguf
    import numpy as np

    try:
        kind = gguf.GGMLQuantizationType(number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return WeightType(kind.name, number, weights, size)
