"""What the checks share: inputs, decoding, and the measure of an error."""

import math
from functools import cache
from importlib.util import find_spec

import numpy as np

from numoe.checkpoint.contents import decoded
from numoe.checkpoint.weight_types import FP4_H, WeightType
from numoe.graph.weights import Matrix
from numoe.step import SequenceRows
from numoe_worker.checks.harness import STEP_ROWS, Array, Harness, Stored


def _decode_on_cpu(stored: Stored) -> Array:
    columns = math.prod(stored.shape[:-1])
    table = {"table": Stored(stored.type, (columns, stored.shape[-1]), stored.data)}
    harness = Harness("portable", table, [], lambda graph: graph.embed(Matrix("table"), 1))
    steps = [SequenceRows(range(columns)[first : first + STEP_ROWS]) for first in range(0, columns, STEP_ROWS)]
    rows = np.concatenate([harness.run(sequences=[step]) for step in steps])
    return rows.astype(np.float64).reshape(stored.shape)


def decode(stored: Stored) -> Array:
    """A GPU can be checked without the gguf package. The CPU's decoding, which is tested against it, then stands in."""
    if not find_spec("gguf"):
        return _decode_on_cpu(stored)
    raw = np.frombuffer(stored.data, np.uint8).reshape(-1, stored.type.bytes_for(stored.shape[-1]))
    values: Array = decoded(raw, stored.type)
    return values.astype(np.float64).reshape(stored.shape)


@cache
def _ordinary_blocks(kind: WeightType) -> Array:
    """Returns quantisation blocks of random bytes, in which every bit counts. None has a wild scale."""
    raw = np.random.default_rng(0).integers(0, 256, (8192, kind.block_bytes), np.uint8)
    if kind == FP4_H:  # A quantiser gives every group its largest code. By chance, an eighth of them would lack it.
        raw[:, -1] |= 0x77
    with np.errstate(all="ignore"):
        peaks = np.abs(decode(Stored(kind, (len(raw), kind.block_weights), raw.tobytes()))).max(axis=1)
    blocks: Array = raw[(peaks > 1 / 64) & (peaks < 1 / 4)]
    return blocks


def random_tensor(rng: np.random.Generator, kind: WeightType, *shape: int) -> Stored:
    blocks = _ordinary_blocks(kind)
    return Stored(kind, shape, blocks[rng.integers(0, len(blocks), math.prod(shape) // kind.block_weights)].tobytes())


def exact_rows(rng: np.random.Generator, rows: int, width: int, inputs_per_scale: int = 32) -> Array:
    """Returns values that int8 and BF16 both hold exactly, with another scale for each so many."""
    values = rng.integers(-127, 128, (rows, -(-width // inputs_per_scale), inputs_per_scale))
    values[..., ::16] = 127
    # Some kernels would take a coarser scale if two neighbours added up to more than a byte holds.
    values[..., 1::2] *= np.where(np.abs(values[..., ::2] + values[..., 1::2]) > 127, -1, 1)
    scaled: Array = values * 2.0 ** rng.integers(-8, -5, (*values.shape[:2], 1))
    return scaled.reshape(rows, -1)[:, :width]


def error_of(actual: Array, expected: Array) -> float:
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(error) else error


def softmax(logits: Array) -> Array:
    terms = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights: Array = terms / terms.sum(axis=-1, keepdims=True)
    return weights


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))
