"""Checks of the operations that read matrices, and of the small ones between those."""

from collections.abc import Sequence

import numpy as np

from numoe.checkpoint.weight_types import F32, Q8_0, WeightType
from numoe.graph.builder import WHOLE, GraphBuilder
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Vector
from numoe.step import SequenceRows
from numoe_worker.checks.folding import expected_weights, inputs_per_scale, projector_for
from numoe_worker.checks.harness import Harness
from numoe_worker.checks.reference import decode, error_of, exact_rows, random_tensor, sigmoid


def check_project(isa: str, kind: WeightType, rows: Sequence[int], columns: int, depth: int) -> float:
    rng = np.random.default_rng(1)
    weights = random_tensor(rng, kind, columns, depth)
    harness = projector_for(isa, weights)
    inputs = [exact_rows(rng, count, depth, inputs_per_scale(isa, kind)) for count in rows]
    expected = expected_weights(isa, weights)
    return max(error_of(harness.run(x), x @ expected.T) for x in inputs)


def check_embed(isa: str, kind: WeightType, vocabulary: int = 45, width: int = 512) -> float:
    table = random_tensor(np.random.default_rng(2), kind, vocabulary, width)
    harness = Harness(isa, {"table": table}, [], lambda graph: graph.embed(Matrix("table"), 1.5))
    return error_of(harness.run(sequences=[SequenceRows(range(vocabulary))]), 1.5 * decode(table))


def check_norm_and_add(isa: str, size: int = 72, heads: int = 3) -> float:
    def build(graph: GraphBuilder, x: Rows) -> Rows:
        return graph.add(graph.norm(x, "w", 0.1), x, 0.25)

    rng = np.random.default_rng(3)
    weight = random_tensor(rng, F32, size)
    x = rng.normal(size=(20, heads, size))
    expected = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 0.1) * decode(weight) + 0.25 * x
    actual = Harness(isa, {"w": weight}, [heads * size], build).run(x.reshape(20, -1))
    return error_of(actual, expected.reshape(20, -1))


def check_heads(isa: str, heads: int = 3) -> float:
    """Half of each head meets that head's own matrix and bias. The result is gated, and joined with another slice."""

    def build(graph: GraphBuilder, x: Rows, by: Rows) -> Rows:
        second_halves = graph.splice([(x, slice(32, 64))], heads)
        (projected,) = graph.project(second_halves, Matrix("a.b", bias=Vector("bias")))
        graph.gate(projected, by, is_silu=True)
        graph.gate(projected, by, is_silu=False)
        return graph.splice([(projected, WHOLE), (x, slice(3, 8))], heads)

    rng = np.random.default_rng(10)
    tensors = {"a.b": random_tensor(rng, Q8_0, heads * 64, 32), "bias": random_tensor(rng, F32, heads * 64)}
    weights = expected_weights(isa, tensors["a.b"]).reshape(heads, 64, 32)
    bias = decode(tensors["bias"]).reshape(heads, 64)
    harness = Harness(isa, tensors, [heads * 64] * 2, build)
    errors = []
    for rows in (1, 9):
        x = exact_rows(rng, rows, heads * 64).reshape(rows, heads, 64)
        by = rng.normal(size=(rows, heads, 64))
        gated = (np.einsum("rhi,hci->rhc", x[..., 32:], weights) + bias) * by * sigmoid(by) ** 2
        expected = np.concatenate([gated, x[..., 3:8]], axis=-1).reshape(rows, -1)
        errors.append(error_of(harness.run(x.reshape(rows, -1), by.reshape(rows, -1)), expected))
    return max(errors)
