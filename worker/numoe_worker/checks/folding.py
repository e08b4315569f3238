"""The reference for instruction sets that take runs, and so round most types' weights to bytes or to BF16."""

import math
from dataclasses import replace

import numpy as np

from numoe.checkpoint.weight_types import FLOATS, MXFP4, Q8_0, WeightType
from numoe.graph.weights import Matrix
from numoe_worker.checks.harness import STEP_ROWS, Array, Harness, Stored
from numoe_worker.checks.reference import decode

RUN_ISAS = ("amx", "avx512-vnni", "avx-vnni")
RUN_INPUTS = 256
BLOCK_INPUTS = 32

# Folding moves a weight by less than one unit. That is 1/127 of the largest weight that the run's scales could give,
# and this allows for runs whose codes do not reach so far.
FOLDING_ERROR = 1 / 100
MXFP4_FOLDING_ERROR = 1 / 64  # Its unit is 1/48 of that weight, which keeps most blocks exact. It moves half a unit.
BF16_CUT_ERROR = 1 / 190  # Tiles move a weight of Q8_0 by at most this share of itself.


def is_folded(isa: str, kind: WeightType) -> bool:
    return isa in RUN_ISAS and kind not in (*FLOATS, Q8_0)


def is_cut_to_bf16(isa: str, kind: WeightType) -> bool:
    return isa == "amx" and kind == Q8_0


def inputs_per_scale(isa: str, kind: WeightType) -> int:
    return RUN_INPUTS if is_folded(isa, kind) else BLOCK_INPUTS


def run_peaks(weights: Array) -> Array:
    """Returns, for each weight, the largest magnitude in its run."""
    depth = weights.shape[1]
    peaks = np.maximum.reduceat(np.abs(weights), np.arange(0, depth, RUN_INPUTS), axis=1)
    return np.repeat(peaks, RUN_INPUTS, axis=1)[:, :depth]


def projector_for(isa: str, stored: Stored) -> Harness:
    return Harness(isa, {"a.b": stored}, [stored.shape[1]], lambda graph, x: graph.project(x, Matrix("a.b"))[0])


def multiplied_weights(isa: str, stored: Stored) -> Array:
    """Returns the weights as the kernels multiply them, which rows of the identity matrix bring out."""
    depth = stored.shape[1]
    harness = projector_for(isa, stored)
    steps = (np.eye(min(STEP_ROWS, depth - first), depth, first) for first in range(0, depth, STEP_ROWS))
    return np.concatenate([harness.run(rows) for rows in steps]).T


def expected_weights(isa: str, stored: Stored, error: float | None = None) -> Array:
    """Returns the gguf package's weights, each moved as folding moves it, by at most `error` of its run's largest.

    A product must match these to float32's precision. So it shows a weight that moves too far, as well as a wrong sum.
    """
    if not is_folded(isa, stored.type) and not is_cut_to_bf16(isa, stored.type):
        return decode(stored)
    matrix = replace(stored, shape=(math.prod(stored.shape[:-1]), stored.shape[-1]))
    exact = decode(matrix)
    usual_error = MXFP4_FOLDING_ERROR if stored.type == MXFP4 else FOLDING_ERROR
    if is_folded(isa, stored.type):
        allowed = run_peaks(exact) * (error or usual_error)
    else:
        allowed = np.abs(exact) * BF16_CUT_ERROR
    return np.clip(multiplied_weights(isa, matrix), exact - allowed, exact + allowed).reshape(stored.shape)
