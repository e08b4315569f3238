"""Each operation against plain numpy, with weights that the gguf package decodes.

`numoe doctor --kernels` runs each check once, and the tests run them around every tile's edges.
A check returns its largest error, relative to the largest value of the right answer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from numoe.checkpoint.weight_types import F32, FLOATS, NATIVE, Q4_0, Q8_0, WeightType
from numoe.plan import Share, pages_for
from numoe_worker.backend import Backend, Matrix, R, Rope
from numoe_worker.cpu.step import Segment
from numoe_worker.harness import PAGES, STEP_ROWS, Array, Harness, Stored, is_gpu

# What rounding explains: of float32, of the KV cache's halves, of BF16, and of int8 activations.
FLOAT32_ERROR, HALF_ERROR, BF16_ERROR, INT8_ERROR = 2e-5, 3e-3, 1.5e-2, 3e-2


class Check(NamedTuple):
    isa: str
    operation: str
    error: float
    allowed: float


def _decode_on_cpu(stored: Stored) -> Array:
    columns = math.prod(stored.shape[:-1])
    table = {"table": Stored(stored.type, (columns, stored.shape[-1]), stored.data)}
    harness = Harness("portable", table, [], lambda b: b.embed(Matrix("table"), 1))
    steps = (Segment(range(columns)[first : first + STEP_ROWS]) for first in range(0, columns, STEP_ROWS))
    return np.concatenate([harness.run(segments=[step]) for step in steps]).astype(np.float64).reshape(stored.shape)


def decode(stored: Stored) -> Array:
    """A GPU can be checked without the gguf package. The CPU's decoding, which is tested against it, then stands in."""
    if not find_spec("gguf"):
        return _decode_on_cpu(stored)
    import gguf

    raw = np.frombuffer(stored.data, np.uint8).reshape(-1, stored.type.bytes_for(stored.shape[-1]))
    with np.errstate(all="ignore"):
        values: Array = gguf.dequantize(raw, gguf.GGMLQuantizationType(stored.type.number))
    return values.astype(np.float64).reshape(stored.shape)


@cache
def _ordinary_blocks(kind: WeightType) -> Array:
    """Random bytes, in which every bit counts. Those whose scales are wild are left out."""
    raw = np.random.default_rng(0).integers(0, 256, (8192, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(decode(Stored(kind, (len(raw), kind.block_weights), raw.tobytes()))).max(axis=1)
    blocks: Array = raw[(peaks > 1 / 64) & (peaks < 1 / 4)]
    return blocks


def random_tensor(rng: np.random.Generator, kind: WeightType, *shape: int) -> Stored:
    blocks = _ordinary_blocks(kind)
    return Stored(kind, shape, blocks[rng.integers(0, len(blocks), math.prod(shape) // kind.block_weights)].tobytes())


def exact_rows(rng: np.random.Generator, rows: int, width: int) -> Array:
    """Values that int8 and BF16 both hold exactly, with another scale in each block."""
    values = rng.integers(-127, 128, (rows, -(-width // 32), 32))
    values[..., 0] = 127
    scaled: Array = values * 2.0 ** rng.integers(-8, -5, (*values.shape[:2], 1))
    return scaled.reshape(rows, -1)[:, :width]


def error_of(actual: Array, expected: Array) -> float:
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(error) else error


def _softmax(logits: Array) -> Array:
    terms = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights: Array = terms / terms.sum(axis=-1, keepdims=True)
    return weights


def check_project(isa: str, kind: WeightType, rows: Sequence[int], columns: int, depth: int) -> float:
    rng = np.random.default_rng(1)
    weights = random_tensor(rng, kind, columns, depth)
    harness = Harness(isa, {"a.b": weights}, [depth], lambda b, x: b.project(x, Matrix("a.b"))[0])
    inputs = [exact_rows(rng, count, depth) for count in rows]
    return max(error_of(harness.run(x), x @ decode(weights).T) for x in inputs)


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


def check_experts(
    isa: str, kinds: Sequence[WeightType], rows: Sequence[int], width: int = 96, share: Share | None = None
) -> float:
    """`kinds` are the types of gate, up and down."""
    rng, hidden, count, top_k = np.random.default_rng(4), 256, 5, 2
    share = share or Share(0, 0, "experts", (range(width),) * count)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    tensors = {name: random_tensor(rng, kind, count, *shapes[name]) for name, kind in zip(shapes, kinds, strict=True)}
    tensors["router.weight"] = random_tensor(rng, F32, count, hidden)
    gate, up, down, router = map(decode, tensors.values())

    def operation(b: Backend[R], x: R) -> R:
        return b.experts(x, b.route(x, Matrix("router.weight"), top_k, False, 0), "gate", "up", "down", share)

    def expected(x: Array) -> Array:
        weights, total = _softmax(x @ router.T), np.zeros_like(x)
        weights[weights < np.sort(weights)[:, -top_k, None]] = 0
        for e in range(count):
            part = list(share.parts[e])
            gates = x @ gate[e, part].T
            total += weights[:, e, None] * ((gates / (1 + np.exp(-gates)) * (x @ up[e, part].T)) @ down[e][:, part].T)
        return total

    harness = Harness(isa, tensors, [hidden], operation)
    return max(error_of(harness.run(x), expected(x)) for x in (exact_rows(rng, n, hidden) for n in rows))


def _rotated(heads: Array, rope: Rope) -> Array:
    """`heads` is [position, head, value]."""
    half = rope.head_size // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if rope.adjacent else (slice(half), slice(half, None))
    angles = np.arange(len(heads))[:, None, None] * rope.base ** (-np.arange(half) / half)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles)
    out = np.empty_like(heads)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def check_attention(isa: str, steps: Sequence[Sequence[int]], rope: Rope, kv_heads: int = 2, group: int = 3) -> float:
    """Each step gives the rows that it takes of each sequence. The sequences' pages are shuffled."""
    rng, size, scale = np.random.default_rng(5), rope.head_size, rope.head_size**-0.5
    lengths = np.sum(steps, axis=0)
    free = list(rng.permutation(room := max(PAGES, sum(map(pages_for, lengths)))))
    pages = [[free.pop() for _ in range(pages_for(length))] for length in lengths]
    inputs = [[rng.normal(size=(n, heads, size)) for heads in (kv_heads * group, kv_heads, kv_heads)] for n in lengths]

    def expected(queries: Array, keys: Array, values: Array) -> Array:
        keys, values = (np.repeat(x, group, axis=1).swapaxes(0, 1) for x in (_rotated(keys, rope), values))
        scores = scale * _rotated(queries, rope).swapaxes(0, 1) @ keys.swapaxes(1, 2)
        mixed: Array = _softmax(np.where(np.tri(len(queries), dtype=bool), scores, -np.inf)) @ values
        return mixed.swapaxes(0, 1).reshape(len(queries), -1)

    answers = [expected(*sequence) for sequence in inputs]
    harness = Harness(
        isa, {}, [x[0].size for x in inputs[0]], lambda b, *qkv: b.attend(*qkv, rope, scale, 0), pages=room
    )
    errors = []
    for counts, ends in zip(steps, np.cumsum(steps, axis=0), strict=True):
        spans = {s: range(end - count, end) for s, (count, end) in enumerate(zip(counts, ends, strict=True)) if count}
        segments = [Segment(tokens=[0] * len(span), position=span.start, pages=pages[s]) for s, span in spans.items()]
        rows = [
            np.concatenate([inputs[s][i][span].reshape(len(span), -1) for s, span in spans.items()]) for i in range(3)
        ]
        right = np.concatenate([answers[s][span] for s, span in spans.items()])
        errors.append(error_of(harness.run(*rows, segments=segments), right))
    return max(errors)


def check_score(isa: str, vocabulary: int = 1003) -> float:
    rng, rows = np.random.default_rng(6), 9
    logits, targets = rng.normal(0, 20, (rows, vocabulary)), rng.integers(0, vocabulary, rows)
    harness = Harness(isa, {}, [vocabulary], lambda b, x: b.pick(x, 0.25))
    harness.run(logits, segments=[Segment(tokens=[0] * rows, targets=targets.tolist())])
    actual = np.array([harness.step.outputs[row].logprob for row in range(rows)])
    return error_of(actual, np.log(_softmax(0.25 * logits))[range(rows), targets])


def check_greedy(isa: str, vocabulary: int = 1003) -> float:
    """The part of the sequences whose last row does not give its likeliest token."""
    logits, lengths = np.random.default_rng(7).normal(size=(10, vocabulary)), (1, 2, 3, 4)
    harness = Harness(isa, {}, [vocabulary], lambda b, x: b.pick(b.keep_outputs(x), 1))
    harness.run(logits, segments=[Segment(tokens=[0] * length, sampling={}) for length in lengths])
    tokens = [harness.step.outputs[index].token for index in range(len(lengths))]
    return float(np.mean(tokens != logits[np.cumsum(lengths) - 1].argmax(axis=1)))


def check_not_numbers(isa: str, poison: float) -> float:
    """The part of the operations that hide a row's NaN or Inf, or let it reach another sequence or a later step."""
    rng, width, share = np.random.default_rng(8), 256, Share(0, 0, "experts", (range(96),) * 5)
    shapes = {"gate": (5, 96, width), "up": (5, 96, width), "down": (5, width, 96), "a.b": (45, width)}
    tensors = {name: random_tensor(rng, Q8_0 if name == "down" else Q4_0, *shape) for name, shape in shapes.items()}
    tensors |= {"w": random_tensor(rng, F32, width), "r.b": random_tensor(rng, F32, 5, width)}
    operations: list[Callable[..., object]] = [
        lambda b, x, y, z: b.norm(x, "w", 0.1),
        lambda b, x, y, z: b.add(x, y, 0.25),
        lambda b, x, y, z: b.project(x, Matrix("a.b"))[0],
        lambda b, x, y, z: b.experts(x, b.route(x, Matrix("r.b"), 2, False, 0), "gate", "up", "down", share),
        lambda b, x, y, z: b.attend(x, y, z, Rope(64, 1e4, False), 0.1, 0),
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
    """What is allowed for `exact_rows`. Except for float32 weights, tiles round to BF16 and tensor cores to TF32."""
    return (
        FLOAT32_ERROR
        if kind == F32
        else {"amx": BF16_ERROR, "cuda": HALF_ERROR}.get(isa.partition(":")[0], FLOAT32_ERROR)
    )


def attention_error(isa: str) -> float:
    return BF16_ERROR if isa == "amx" else HALF_ERROR


def check_kernels(isa: str) -> Iterator[Check]:
    def result(operation: str, error: float, allowed: float) -> Check:
        return Check(isa, operation, error, allowed)

    for kind in NATIVE.values():
        depth = 530 if kind in FLOATS else 768
        yield result(f"project {kind.name}", check_project(isa, kind, (1, 3, 37), 45, depth), product_error(isa, kind))
    if is_gpu(isa):
        yield result("NaN and Inf", max(check_not_numbers(isa, poison) for poison in (math.nan, math.inf)), 0)
    else:
        yield result("embed", max(check_embed(isa, kind) for kind in NATIVE.values()), FLOAT32_ERROR)
    yield result("norm and add", check_norm_and_add(isa), FLOAT32_ERROR)
    yield result("route and experts", check_experts(isa, (Q4_0, Q4_0, Q8_0), (1, 40)), INT8_ERROR)
    for name, adjacent in (("halves", False), ("adjacent", True)):
        error = check_attention(isa, [(290, 5), (1, 40), (1, 1)], Rope(48, 1e4, adjacent))
        yield result(f"attention, rope in {name}", error, attention_error(isa))
    yield result("score", check_score(isa), FLOAT32_ERROR)
    yield result("greedy sampling", check_greedy(isa), 0)
