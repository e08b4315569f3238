"""Each operation against plain numpy, with weights that the gguf package decodes.

`numoe doctor --kernels` runs each check once, and the tests run them around every tile's edges.
A check returns its largest error, relative to the largest value of the right answer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from numoe.checkpoint.config import Clamp, Delta, Routing
from numoe.checkpoint.weight_types import CODED, F32, FLOATS, NATIVE, Q4_0, Q8_0, WeightType
from numoe.plan import Shard
from numoe_worker.backends.host.step import Segment
from numoe_worker.backends.protocol import Backend, Experts, Matrix, R, Vector
from numoe_worker.checks.folding import expected_weights, inputs_per_scale
from numoe_worker.checks.harness import ROOM, Array, Harness, Stored, is_gpu
from numoe_worker.checks.reference import decode, error_of, exact_rows, random_tensor, sigmoid, softmax
from numoe_worker.checks.sequences import check_attention, check_delta_net, plain_attention

_TWO, _SWIGLU = Routing(top_k=2, normalise=False), Experts(("gate", "up", "down"))

# What rounding explains: of float32, of the KV cache's halves, of BF16, and of int8 activations.
FLOAT32_ERROR, HALF_ERROR, BF16_ERROR, INT8_ERROR = 2e-5, 3e-3, 1.5e-2, 3e-2


class Check(NamedTuple):
    isa: str
    operation: str
    error: float
    allowed: float


def check_project(isa: str, kind: WeightType, rows: Sequence[int], columns: int, depth: int) -> float:
    rng = np.random.default_rng(1)
    weights = random_tensor(rng, kind, columns, depth)
    harness = Harness(isa, {"a.b": weights}, [depth], lambda b, x: b.project(x, Matrix("a.b"))[0])
    inputs = [exact_rows(rng, count, depth, inputs_per_scale(isa, kind)) for count in rows]
    expected = expected_weights(isa, weights)
    return max(error_of(harness.run(x), x @ expected.T) for x in inputs)


def check_embed(isa: str, kind: WeightType, vocabulary: int = 45, width: int = 512) -> float:
    table = random_tensor(np.random.default_rng(2), kind, vocabulary, width)
    harness = Harness(isa, {"table": table}, [], lambda b: b.embed(Matrix("table"), 1.5))
    return error_of(harness.run(segments=[Segment(tokens=range(vocabulary))]), 1.5 * decode(table))


def check_norm_and_add(isa: str, size: int = 72, runs: int = 3) -> float:
    rng = np.random.default_rng(3)
    weight, x = random_tensor(rng, F32, size), rng.normal(size=(20, runs, size))
    harness = Harness(isa, {"w": weight}, [runs * size], lambda b, x: b.add(b.norm(x, "w", 0.1), x, 0.25))
    expected = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 0.1) * decode(weight) + 0.25 * x
    return error_of(harness.run(x.reshape(20, -1)), expected.reshape(20, -1))


def check_heads(isa: str, heads: int = 3) -> float:
    """Each head's own matrix, with a bias, on a part of each head. Then a gate, and another part beside the result."""
    rng = np.random.default_rng(10)
    tensors = {"a.b": random_tensor(rng, Q8_0, heads * 64, 32), "bias": random_tensor(rng, F32, heads * 64)}

    def operation(b: Backend[R], x: R, by: R) -> R:
        (own,) = b.project(b.splice([(x, slice(32, 64))], heads), Matrix("a.b", bias=Vector("bias")))
        return b.splice(
            [(b.gate(b.gate(own, by, is_silu=True), by, is_silu=False), slice(None)), (x, slice(3, 8))], heads
        )

    def error(rows: int) -> float:
        x, by = exact_rows(rng, rows, heads * 64).reshape(rows, heads, 64), rng.normal(size=(rows, heads, 64))
        weights, bias = decode(tensors["a.b"]).reshape(heads, 64, 32), decode(tensors["bias"]).reshape(heads, 64)
        own = (np.einsum("rhi,hci->rhc", x[..., 32:], weights) + bias) * by * sigmoid(by) ** 2
        actual = harness.run(x.reshape(rows, -1), by.reshape(rows, -1))
        return error_of(actual, np.concatenate([own, x[..., 3:8]], axis=-1).reshape(rows, -1))

    harness = Harness(isa, tensors, [heads * 64] * 2, operation)
    return max(map(error, (1, 9)))


def check_routing(isa: str, routing: Routing, count: int = 24) -> float:
    """A sigmoid's choice has preferences."""
    rng = np.random.default_rng(11)
    logits, preferences = rng.normal(size=(30, count)), random_tensor(rng, F32, count)
    tensors = {"r.w": Stored(F32, (count, count), np.eye(count, dtype=np.float32).tobytes()), "p": preferences}
    swayed = Vector("p") if routing.is_sigmoid else None
    routes = Harness(isa, tensors, [count], lambda b, x: b.route(x, Matrix("r.w"), routing, 0, swayed)).run(logits)
    weights = sigmoid(logits) if routing.is_sigmoid else softmax(logits)
    scores = (weights + decode(preferences) * bool(swayed)).reshape(len(logits), routing.groups, -1)
    worth = np.sort(scores)[..., -1 - routing.is_sigmoid :].sum(axis=-1)
    scores[worth < np.sort(worth)[:, -routing.used_groups, None]] = -np.inf
    weights[scores.reshape(weights.shape) < np.sort(scores.reshape(weights.shape))[:, -routing.top_k, None]] = 0
    actual = np.zeros_like(weights)
    np.put_along_axis(actual, routes.view(np.int32)[:, ::2], routes[:, 1::2], axis=1)
    return error_of(actual, routing.scale * weights / (weights.sum(axis=1, keepdims=True) if routing.normalise else 1))


def check_experts(
    isa: str,
    kinds: Sequence[WeightType],
    rows: Sequence[int],
    width: int = 96,
    shard: Shard | None = None,
    clamp: Clamp | None = None,
) -> float:
    """`kinds` are the types of gate, up and down. With a clamp, they also have biases."""
    rng, hidden, count = np.random.default_rng(4), 256, 5
    shard = shard or Shard(0, 0, "experts", (range(width),) * count)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    tensors = {name: random_tensor(rng, kind, count, *shapes[name]) for name, kind in zip(shapes, kinds, strict=True)}
    tensors["router.weight"] = random_tensor(rng, F32, count, hidden)
    gate, up, down, router = (expected_weights(isa, tensor) for tensor in tensors.values())
    biases = {
        f"{name}.bias": rng.normal(size=(count, shapes[name][0])).astype(np.float32) * bool(clamp) for name in shapes
    }
    tensors |= {name: Stored(F32, values.shape, values.tobytes()) for name, values in biases.items()}
    experts, (gate_bias, up_bias, down_bias) = (
        Experts(tuple(shapes), tuple(biases), clamp) if clamp else _SWIGLU,
        biases.values(),
    )

    def operation(b: Backend[R], x: R) -> R:
        return b.experts(x, b.route(x, Matrix("router.weight"), _TWO, 0), experts, shard)

    def expected(x: Array) -> Array:
        weights, total = softmax(x @ router.T), np.zeros_like(x)
        weights[weights < np.sort(weights)[:, -_TWO.top_k, None]] = 0
        for e, part in enumerate(map(list, shard.parts)):
            gates, ups = x @ gate[e, part].T + gate_bias[e, part], x @ up[e, part].T + up_bias[e, part]
            if clamp:
                gates, ups = np.minimum(gates, clamp.limit), np.clip(ups, -clamp.limit, clamp.limit) + 1
            active = gates * sigmoid(gates * (clamp.slope if clamp else 1)) * ups
            total += weights[:, e, None] * (active @ down[e][:, part].T + down_bias[e] * (0 in part))
        return total

    harness = Harness(isa, tensors, [hidden], operation)
    scale_inputs = max(inputs_per_scale(isa, kind) for kind in kinds[:2])
    return max(error_of(harness.run(x), expected(x)) for x in (exact_rows(rng, n, hidden, scale_inputs) for n in rows))


def check_score(isa: str, vocabulary: int = 1003) -> float:
    rng, rows = np.random.default_rng(6), 9
    logits, targets = rng.normal(0, 20, (rows, vocabulary)), rng.integers(0, vocabulary, rows)
    harness = Harness(isa, {}, [vocabulary], lambda b, x: b.pick(x, 0.25))
    harness.run(logits, segments=[Segment(tokens=[0] * rows, targets=targets.tolist())])
    actual = np.array([harness.step.outputs[row].logprob for row in range(rows)])
    return error_of(actual, np.log(softmax(0.25 * logits))[range(rows), targets])


def check_greedy(isa: str, vocabulary: int = 1003) -> float:
    """The part of the sequences whose last row does not give its likeliest token."""
    logits, lengths = np.random.default_rng(7).normal(size=(10, vocabulary)), (1, 2, 3, 4)
    harness = Harness(isa, {}, [vocabulary], lambda b, x: b.pick(b.keep_outputs(x), 1))
    harness.run(logits, segments=[Segment(tokens=[0] * length, sampling={}) for length in lengths])
    tokens = [harness.step.outputs[index].token for index in range(len(lengths))]
    return float(np.mean(tokens != logits[np.cumsum(lengths) - 1].argmax(axis=1)))


def check_not_numbers(isa: str, poison: float) -> float:
    """The part of the operations that hide a row's NaN or Inf, or let it reach another sequence or a later step."""
    rng, width, shard = np.random.default_rng(8), 256, Shard(0, 0, "experts", (range(96),) * 5)
    shapes = {"gate": (5, 96, width), "up": (5, 96, width), "down": (5, width, 96), "a.b": (45, width)}
    tensors = {name: random_tensor(rng, Q8_0 if name == "down" else Q4_0, *shape) for name, shape in shapes.items()}
    tensors |= {"w": random_tensor(rng, F32, width), "r.b": random_tensor(rng, F32, 5, width)}
    operations: list[Callable[..., object]] = [
        lambda b, x, y, z: b.norm(x, "w", 0.1),
        lambda b, x, y, z: b.add(x, y, 0.25),
        lambda b, x, y, z: b.project(x, Matrix("a.b"))[0],
        lambda b, x, y, z: b.experts(x, b.route(x, Matrix("r.b"), _TWO, 0), _SWIGLU, shard),
        lambda b, x, y, z: b.attend(x, y, z, replace(plain_attention(64), scale=0.1), 0),
    ]

    def behaves(harness: Harness, rows: int) -> bool:
        clean = exact_rows(rng, rows + 1, width)
        spoiled = np.where((np.arange(rows + 1) == rows)[:, None] & (np.arange(width) == 7), poison, clean)
        segments = [Segment(tokens=[0] * rows, pages=[0]), Segment(tokens=[0], pages=[1])]
        before, during, after = (harness.run(x, x, x, segments=segments) for x in (clean, spoiled, clean))
        is_shown = not np.isfinite(during[rows]).all() and np.isfinite(before).all()
        return bool(is_shown and np.array_equal(during[:rows], before[:rows]) and np.array_equal(after, before))

    harnesses = (Harness(isa, tensors, [width] * 3, operation) for operation in operations)
    return float(np.mean([not behaves(harness, rows) for harness in harnesses for rows in (2, 20)]))


def product_error(isa: str, kind: WeightType) -> float:
    """What is allowed for `exact_rows`. Tensor cores round all but float32 weights to TF32."""
    return HALF_ERROR if kind != F32 and isa.startswith("cuda") else FLOAT32_ERROR


def attention_error(isa: str) -> float:
    return BF16_ERROR if isa == "amx" else HALF_ERROR


def check_kernels(isa: str) -> Iterator[Check]:
    def result(operation: str, error: float, allowed: float) -> Check:
        return Check(isa, operation, error, allowed)

    kinds = [kind for kind in NATIVE.values() if kind not in CODED or find_spec("gguf")]  # It has the codebooks.
    for kind in kinds:
        depth = 530 if kind in FLOATS else 768
        yield result(f"project {kind.name}", check_project(isa, kind, (1, 3, 37), 45, depth), product_error(isa, kind))
    if is_gpu(isa):
        yield result("NaN and Inf", max(check_not_numbers(isa, poison) for poison in (math.nan, math.inf)), 0)
    else:
        yield result("embed", max(check_embed(isa, kind) for kind in kinds), FLOAT32_ERROR)
    yield result("norm and add", check_norm_and_add(isa), FLOAT32_ERROR)
    yield result("route and experts", check_experts(isa, (Q4_0, Q4_0, Q8_0), (1, 40)), INT8_ERROR)
    for name, adjacent in (("halves", False), ("adjacent", True)):
        error = check_attention(isa, [(290, 5), (1, 40), (1, 1)], plain_attention(48, adjacent))
        yield result(f"attention, rope in {name}", error, attention_error(isa))
    yield result("each head's matrix", check_heads(isa), product_error(isa, Q8_0))
    yield result("grouped routing", check_routing(isa, Routing(5, True, True, 2.5, 4, 2)), FLOAT32_ERROR)
    yield result("clamped experts", check_experts(isa, (Q4_0, Q4_0, Q8_0), (1, 40), clamp=Clamp(2, 1.7)), INT8_ERROR)
    steps, windowed = [(70, 5), (1, 1)], replace(plain_attention(48, rotated=16), window=20, sinks=Vector("sinks"))
    yield result("a window and sinks", check_attention(isa, steps, windowed), attention_error(isa))
    latent = replace(plain_attention(80, True, 16), rope_at=64, latent_size=64)
    yield result("latent attention", check_attention(isa, steps, latent, 1, 20), attention_error(isa))
    room = replace(ROOM, key_type=Q8_0, value_type=Q4_0)
    yield result("a quantised cache", check_attention(isa, steps, plain_attention(48), room=room), INT8_ERROR)
    yield result("delta-net", check_delta_net(isa, Delta(2, 4, 32, 4)), FLOAT32_ERROR)
    yield result("score", check_score(isa), FLOAT32_ERROR)
    yield result("greedy sampling", check_greedy(isa), 0)
