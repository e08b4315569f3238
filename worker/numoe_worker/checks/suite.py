"""The checks that `numoe doctor --kernels` runs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from numoe.checkpoint.weight_types import CODED, FLOATS, NATIVE, Q4_0, Q8_0
from numoe.graph.parameters import Activation, ActivationKind, RecurrentHeads, Routing, Scoring
from numoe.graph.weights import Vector
from numoe_worker.checks.experts import check_experts, check_routing
from numoe_worker.checks.harness import CACHE, is_gpu
from numoe_worker.checks.not_numbers import check_not_numbers
from numoe_worker.checks.outputs import check_greedy, check_score
from numoe_worker.checks.products import check_embed, check_heads, check_norm_and_add, check_project
from numoe_worker.checks.recurrent import check_recurrence
from numoe_worker.checks.sequences import check_attention, plain_attention
from numoe_worker.checks.tolerances import FLOAT32_ERROR, INT8_ERROR, attention_error, product_error

_Result = tuple[str, float, float]  # This is an operation, its error, and the error that is allowed.


class Check(NamedTuple):
    isa: str
    operation: str
    error: float
    allowed: float


def check_kernels(isa: str) -> Iterator[Check]:
    for group in (_products, _experts, _sequences, _outputs):
        for result in group(isa):
            yield Check(isa, *result)


def _products(isa: str) -> Iterator[_Result]:
    has_codebooks = find_spec("gguf") is not None
    kinds = [kind for kind in NATIVE.values() if has_codebooks or kind not in CODED]
    for kind in kinds:
        depth = 530 if kind in FLOATS else 768
        yield f"project {kind.name}", check_project(isa, kind, (1, 3, 37), 45, depth), product_error(isa, kind)
    if is_gpu(isa):
        yield "NaN and Inf", max(check_not_numbers(isa, poison) for poison in (math.nan, math.inf)), 0
    else:
        yield "embed", max(check_embed(isa, kind) for kind in kinds), FLOAT32_ERROR
    yield "norm and add", check_norm_and_add(isa), FLOAT32_ERROR
    yield "each head's matrix", check_heads(isa), product_error(isa, Q8_0)


def _experts(isa: str) -> Iterator[_Result]:
    kinds = (Q4_0, Q4_0, Q8_0)
    grouped = Routing(top_k=5, scoring=Scoring.SIGMOID, scale=2.5, groups=4, used_groups=2)
    yield "route and experts", check_experts(isa, kinds, (1, 40)), INT8_ERROR
    yield "grouped routing", check_routing(isa, grouped), FLOAT32_ERROR
    yield (
        "clamped experts",
        check_experts(isa, kinds, (1, 40), activation=Activation(ActivationKind.CLAMPED_SWIGLU, 2, 1.7)),
        INT8_ERROR,
    )


def _sequences(isa: str) -> Iterator[_Result]:
    allowed = attention_error(isa)
    long_steps = [(290, 5), (1, 40), (1, 1)]
    yield "attention, rope in halves", check_attention(isa, long_steps, plain_attention(48)), allowed
    yield "attention, rope in adjacent", check_attention(isa, long_steps, plain_attention(48, adjacent=True)), allowed

    steps = [(70, 5), (1, 1)]
    windowed = replace(plain_attention(48, rotated=16), window=20, sinks=Vector("sinks"))
    yield "a window and sinks", check_attention(isa, steps, windowed), allowed
    latent = replace(plain_attention(80, adjacent=True, rotated=16), rope_at=64, latent_size=64)
    yield "latent attention", check_attention(isa, steps, latent, kv_heads=1, group=20), allowed
    quantised = replace(CACHE, key_type=Q8_0, value_type=Q4_0)
    yield "a quantised cache", check_attention(isa, steps, plain_attention(48), cache=quantised), INT8_ERROR
    yield "delta-net", check_recurrence(isa, RecurrentHeads(2, 4, 32, 32, 4)), FLOAT32_ERROR


def _outputs(isa: str) -> Iterator[_Result]:
    yield "score", check_score(isa), FLOAT32_ERROR
    yield "greedy sampling", check_greedy(isa), 0
