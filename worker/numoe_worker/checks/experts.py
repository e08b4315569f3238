"""Checks of routing and of the experts."""

from collections.abc import Sequence

import numpy as np

from numoe.checkpoint.weight_types import F32, WeightType
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import SWIGLU, Activation, ActivationKind, Routing, Scoring
from numoe.graph.rows import Rows
from numoe.graph.weights import ExpertWeights, Matrix, Vector
from numoe_worker.checks.folding import expected_weights, inputs_per_scale
from numoe_worker.checks.harness import Array, Harness, stored_floats
from numoe_worker.checks.reference import decode, error_of, exact_rows, random_tensor, sigmoid, softmax

TOP_TWO = Routing(top_k=2, normalise=False)
PROJECTIONS = ("gate", "up", "down")
_HIDDEN = 256
_EXPERTS = 5


def check_routing(isa: str, routing: Routing, count: int = 24) -> float:
    """A sigmoid's choice has preferences."""

    def build(graph: GraphBuilder, x: Rows) -> Rows:
        return graph.route(x, Matrix("r.w"), routing, 0, Vector("p") if routing.scoring == Scoring.SIGMOID else None)

    rng = np.random.default_rng(11)
    logits = rng.normal(size=(30, count))
    preferences = random_tensor(rng, F32, count)
    routes = Harness(isa, {"r.w": stored_floats(np.eye(count)), "p": preferences}, [count], build).run(logits)
    actual = np.zeros_like(logits)
    np.put_along_axis(actual, routes.view(np.int32)[:, ::2], routes[:, 1::2], axis=1)
    return error_of(actual, _expected_routes(logits, decode(preferences), routing))


def _expected_routes(logits: Array, preferences: Array, routing: Routing) -> Array:
    """Returns each row's weight for every expert."""
    if routing.scoring == Scoring.SIGMOID:
        weights = sigmoid(logits)
        scores = weights + preferences
    else:
        weights = softmax(logits)
        scores = weights.copy()
    groups = scores.reshape(len(logits), routing.groups, -1)
    counted = 2 if routing.scoring == Scoring.SIGMOID else 1
    group_scores = np.sort(groups)[..., -counted:].sum(axis=-1)
    groups[group_scores < np.sort(group_scores)[:, -routing.used_groups, None]] = -np.inf
    weights[scores < np.sort(scores)[:, -routing.top_k, None]] = 0
    if routing.normalise:
        weights /= weights.sum(axis=1, keepdims=True)
    return routing.scale * weights


def check_experts(
    isa: str,
    kinds: Sequence[WeightType],
    rows: Sequence[int],
    width: int = 96,
    slices: tuple[range, ...] | None = None,
    activation: Activation = SWIGLU,
) -> float:
    """`kinds` are the types of gate, up and down. With a clamped activation, they also have biases."""
    rng = np.random.default_rng(4)
    held = slices or (range(width),) * _EXPERTS
    shapes = {"gate": (width, _HIDDEN), "up": (width, _HIDDEN), "down": (_HIDDEN, width)}
    tensors = {
        name: random_tensor(rng, kind, _EXPERTS, *shapes[name]) for name, kind in zip(shapes, kinds, strict=True)
    }
    tensors["router.weight"] = random_tensor(rng, F32, _EXPERTS, _HIDDEN)
    gate, up, down, router = (expected_weights(isa, tensor) for tensor in tensors.values())

    has_biases = activation.kind == ActivationKind.CLAMPED_SWIGLU
    biases = {}
    for name, (columns, _) in shapes.items():
        values = rng.normal(size=(_EXPERTS, columns)).astype(np.float32)
        biases[f"{name}.bias"] = values if has_biases else np.zeros_like(values)
        tensors[f"{name}.bias"] = stored_floats(values)
    gate_bias, up_bias, down_bias = biases.values()

    def build(graph: GraphBuilder, x: Rows) -> Rows:
        routes = graph.route(x, Matrix("router.weight"), TOP_TWO, 0)
        return graph.experts(
            x, routes, ExpertWeights(PROJECTIONS, held, tuple(biases) if has_biases else ()), activation
        )

    def expected(x: Array) -> Array:
        weights = _expected_routes(x @ router.T, np.zeros(_EXPERTS), TOP_TWO)
        total = np.zeros_like(x)
        for expert, columns in enumerate(map(list, held)):
            gates = x @ gate[expert, columns].T + gate_bias[expert, columns]
            ups = x @ up[expert, columns].T + up_bias[expert, columns]
            result = _activated(gates, ups, activation) @ down[expert][:, columns].T
            if 0 in columns:
                result += down_bias[expert]
            total += weights[:, expert, None] * result
        return total

    harness = Harness(isa, tensors, [_HIDDEN], build)
    scale_inputs = max(inputs_per_scale(isa, kind) for kind in kinds[:2])
    inputs = [exact_rows(rng, count, _HIDDEN, scale_inputs) for count in rows]
    return max(error_of(harness.run(x), expected(x)) for x in inputs)


def _activated(gates: Array, ups: Array, activation: Activation) -> Array:
    if activation.kind == ActivationKind.CLAMPED_SWIGLU:
        gates = np.minimum(gates, activation.limit)
        ups = np.clip(ups, -activation.limit, activation.limit) + 1
        return np.asarray(gates * sigmoid(activation.slope * gates) * ups)
    return np.asarray(gates * sigmoid(gates) * ups)
