"""The kernels of the instruction set that NUMOE_TEST_ISA names, one below, at and one above each tile's size.

test_kernels.py runs this file in a process of its own for each instruction set and build.
"""

import os
from dataclasses import replace

import gguf
import numpy as np
import pytest

from numoe.checkpoint import weight_types
from numoe.checkpoint.weight_types import BF16, F16, F32, FLOATS, NATIVE, Q4_0, Q8_0
from numoe.graph.parameters import Activation, ActivationKind, RecurrentHeads, Routing, Rule, Scoring
from numoe.graph.weights import Matrix, Vector
from numoe.step import SequenceRows
from numoe_worker.checks import folding
from numoe_worker.checks.experts import check_experts, check_routing
from numoe_worker.checks.folding import expected_weights, inputs_per_scale
from numoe_worker.checks.harness import CACHE, Harness, Stored
from numoe_worker.checks.outputs import check_greedy, check_score
from numoe_worker.checks.products import check_embed, check_heads, check_norm_and_add, check_project
from numoe_worker.checks.recurrent import check_recurrence
from numoe_worker.checks.reference import decode, error_of, exact_rows, random_tensor
from numoe_worker.checks.sequences import check_attention, plain_attention
from numoe_worker.checks.tolerances import FLOAT32_ERROR, HALF_ERROR, INT8_ERROR, attention_error, product_error

ISA = os.environ["NUMOE_TEST_ISA"]
TYPES = {kind.name: kind for kind in NATIVE.values()}
ROWS = (*range(1, 14), 15, 16, 17, 31, 32, 33, 63, 64, 65)
SHORT_SUM_ISAS = ("avx512", "avx2", "sse4", "portable")
every_type = pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)


def projector(stored, buffer="packed", **part):
    return Harness(
        ISA,
        {"a.b": stored},
        [len(part.get("inputs", range(stored.shape[1])))],
        lambda b, x: b.project(x, Matrix("a.b", **part))[0],
        buffer,
    )


@every_type
def test_products_around_every_edge(kind):
    block = max(32, kind.block_weights)
    depths = (1, 31, 32, 33, 511, 513) if kind in FLOATS else sorted({block, 3 * block, 256, 512, 512 + block})
    allowed = product_error(ISA, kind)
    assert check_project(ISA, kind, ROWS, 33, 2 * block) < allowed
    for columns in (7, 31, 32, 65):
        assert check_project(ISA, kind, (1, 6), columns, block) < allowed
    for depth in depths:
        assert check_project(ISA, kind, (1, 6), 40, depth) < allowed


@pytest.mark.parametrize("kind", [k for k in TYPES.values() if folding.is_folded(ISA, k)], ids=lambda kind: kind.name)
def test_folding_rounds_to_nearest(kind):
    stored = random_tensor(np.random.default_rng(0), kind, 64, 768)
    exact = decode(stored)
    errors = (folding.multiplied_weights(ISA, stored) - exact) / folding.run_peaks(exact)
    assert abs(errors.mean()) < 2e-4
    assert abs(np.mean(errors * np.sign(exact))) < 2e-3
    assert errors.std() < 1 / 200  # Rounding to IQ1's unit, 1/72 of the peak, gives 1/250. Others give less.


@pytest.mark.skipif(ISA != "amx", reason="only tiles take Q8_0 as BF16")
def test_the_cut_to_bf16_has_no_bias():
    stored = random_tensor(np.random.default_rng(0), TYPES["Q8_0"], 64, 768)
    exact = decode(stored)
    multiplied = folding.multiplied_weights(ISA, stored)
    assert not multiplied[exact == 0].any()
    errors = multiplied[exact != 0] / exact[exact != 0] - 1
    assert abs(errors.mean()) < 1e-4
    assert errors.std() < 2e-3  # Rounding to the nearest gives 1.7e-3.


def test_products_of_several_chunks():
    assert check_project(ISA, Q4_0, (127, 129, 255, 256, 257, 1000), 40, 64) < product_error(ISA, Q4_0)


@pytest.mark.parametrize("kind", [k for k in TYPES.values() if k not in FLOATS], ids=lambda kind: kind.name)
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_overflow(kind, byte):
    """Every code is at an extreme, and so is every activation."""
    scales = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": (), "IQ1_M": ()}
    block = bytearray([byte] * kind.block_bytes)
    for offset in scales.get(kind.name, (0, 2) if kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K", "FP4_H") else (0,)):
        block[offset : offset + 2] = np.float16(0.5).tobytes()
    if kind.name == "MXFP4":
        block[0] = 126
    if kind.name == "IQ1_M":  # Its half is scattered over four bytes. This is 0.5 too.
        block[49::2] = [byte & 15 | nibble << 4 for nibble in (0, 0, 8, 3)]
    stored = Stored(kind, (32, 256), bytes(block) * (32 * 256 // kind.block_weights))
    harness = projector(stored)
    # Codes near zero are only a few units, so folding moves them by a larger part of their size.
    weights = expected_weights(ISA, stored, error=1 / 16)
    for x in (np.full((1, 256), 127.0), np.full((5, 256), -127.0)):
        # Where sums start in 16 bits, the scale is 2, and each value rounds up to 64 of that. No pair is larger.
        rounded = x * 128 / 127 if ISA in SHORT_SUM_ISAS else x
        expected = rounded @ weights.T
        np.testing.assert_allclose(harness.run(x), expected, rtol=product_error(ISA, kind), atol=0.1)


@every_type
def test_embedding(kind):
    assert check_embed(ISA, kind) < FLOAT32_ERROR


def test_every_finite_half_is_read_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 64)
    harness = Harness(ISA, {"t": Stored(F16, halves.shape, halves.tobytes())}, [], lambda b: b.embed(Matrix("t"), 1))
    assert np.array_equal(harness.run(sequences=[SequenceRows(tokens=range(len(halves)))]), halves)


@every_type
@pytest.mark.parametrize("buffer", ["packed", "host", "mapped"])
def test_a_part_of_a_matrix_in_each_buffer(kind, buffer):
    """It is deeper than a slab, and ends with the file."""
    rng, depth = np.random.default_rng(0), 3859 if kind in FLOATS else 3840
    stored = random_tensor(rng, kind, 70, depth)
    harness, weights = projector(stored, buffer, columns=range(11, 70), inputs=range(256, depth)), decode(stored)
    multiplied = expected_weights(ISA, stored)[11:, 256:]
    for x in (exact_rows(rng, rows, depth - 256, inputs_per_scale(ISA, kind)) for rows in (1, 7)):
        assert error_of(harness.run(x), x @ multiplied.T) < product_error(ISA, kind)
    harness = Harness(ISA, {"t": stored}, [], lambda b: b.embed(Matrix("t", range(32, 70)), 1), buffer)
    weights[:32] = 0
    assert error_of(harness.run(sequences=[SequenceRows(tokens=range(70))]), weights) < FLOAT32_ERROR


@pytest.mark.parametrize("source", FLOATS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("target", [F32, Q8_0, Q4_0], ids=lambda kind: kind.name)
def test_quantising_while_loading_matches_the_gguf_package(source, target):
    values = np.random.default_rng(0).normal(size=(45, 96)).astype(np.float32)
    values[3] = 0
    data = gguf.quantize(values, gguf.GGMLQuantizationType(source.number)).tobytes()
    stored, kind = Stored(source, values.shape, data, target), gguf.GGMLQuantizationType(target.number)
    exact = decode(stored).astype(np.float32)
    expected = gguf.dequantize(gguf.quantize(exact, kind), kind)
    harness = Harness(ISA, {"t": stored}, [], lambda b: b.embed(Matrix("t"), 1))
    actual = harness.run(sequences=[SequenceRows(tokens=range(45))])
    assert np.mean(actual == expected) > 0.99  # The two may break a tie differently.
    assert np.abs(actual - exact).sum() <= 1.001 * np.abs(expected - exact).sum()


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
@pytest.mark.parametrize("buffer", ["mapped", "host"])
def test_other_types_are_converted(name, buffer):
    rng, kind = np.random.default_rng(0), weight_types.find(gguf.GGMLQuantizationType[name].value)
    stored, x = random_tensor(rng, kind, 1100, 512), exact_rows(rng, 2, 256)
    actual = projector(Stored(kind, stored.shape, stored.data, Q8_0), buffer, inputs=range(256, 512)).run(x)
    assert error_of(actual, x @ decode(stored)[:, 256:].T) < INT8_ERROR


@pytest.mark.parametrize("size", [3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 1024])
def test_norm(size):
    assert check_norm_and_add(ISA, size) < FLOAT32_ERROR


@pytest.mark.parametrize("names", ["Q4_0 Q4_0 Q4_1", "Q4_K Q3_K Q6_K", "F16 Q8_0 BF16", "MXFP4 F32 IQ4_NL"])
def test_experts_with_mixed_types(names):
    kinds = [TYPES[name] for name in names.split()]
    assert check_experts(ISA, kinds, (1, 2, 13, 170), width=256) < INT8_ERROR


@pytest.mark.parametrize("rows", [1, 40, 400])
def test_experts_whose_last_run_is_short(rows):
    """Threads share the runs of a few rows, and take whole runs of many."""
    assert check_experts(ISA, (Q4_0, Q4_0, Q4_0), (rows,), width=3 * 256 + 96) < INT8_ERROR


def test_float_experts_of_an_odd_width_and_several_chunks():
    assert check_experts(ISA, [F32] * 3, (1, 700), width=45) < FLOAT32_ERROR


@pytest.mark.parametrize("bounds", [(0, 0, 0, 96, 0, 96, 0, 96, 0, 0), (0, 32, 32, 96, 0, 0, 64, 96, 32, 64)])
def test_a_shard_of_the_experts(bounds):
    slices = tuple(map(range, bounds[::2], bounds[1::2]))
    assert check_experts(ISA, (BF16, BF16, Q8_0), (30,), slices=slices) < INT8_ERROR
    assert (
        check_experts(
            ISA, [F32] * 3, (1, 200), slices=slices, activation=Activation(ActivationKind.CLAMPED_SWIGLU, 2, 1.7)
        )
        < FLOAT32_ERROR
    )


@pytest.mark.parametrize(
    ("size", "adjacent"), [(2, True), (14, False), (16, True), (34, True), (64, False), (128, False)]
)
def test_attention_for_each_head_size(size, adjacent):
    steps = [(31, 1), (1, 32), (1, 0), (40, 1)]
    assert check_attention(ISA, steps, plain_attention(size, adjacent=adjacent)) < attention_error(ISA)


@pytest.mark.parametrize(("kv_heads", "group"), [(1, 1), (1, 8), (3, 2), (1, 50)])
def test_attention_over_a_context_of_several_parts(kv_heads, group):
    steps = [(255,), (1,), (1,), (300 if group < 50 else 3,), (1,), (2,), (7,)]
    assert check_attention(ISA, steps, plain_attention(32), kv_heads, group) < attention_error(ISA)


@pytest.mark.parametrize("size", [96, 160, 288])
def test_attention_around_the_rows_and_inputs_of_a_16_bit_run(size):
    steps = [(127,), (11,), (12,), (13,), (15,), (96,), (97,)]
    assert check_attention(ISA, steps, plain_attention(size), 1, 1) < attention_error(ISA)


def test_an_unquantised_models_attention_keeps_the_bits_of_halves():
    cache, steps = replace(CACHE, is_precise=True), [(300, 1), (1, 40), (1, 1)]
    assert check_attention(ISA, steps, plain_attention(96), cache=cache) < HALF_ERROR


def test_f16_weights_keep_the_bits_of_their_rows():
    rng = np.random.default_rng(0)
    stored, x = random_tensor(rng, F16, 40, 600), rng.normal(size=(20, 600))
    assert error_of(projector(stored).run(x), x @ decode(stored).T) < FLOAT32_ERROR


def extreme_heads(case):
    rng = np.random.default_rng(0)
    queries, keys, values = rng.normal(size=(3, 300, 128))
    if case == "the largest sums":
        return np.ones_like(queries), np.sign(keys[:, :1]) * np.ones_like(keys), np.full_like(values, -65504)
    if case == "zeros":
        queries[::2], keys[::3], values[:, ::2] = 0, 0, 0
    if case == "tiny and huge columns":
        values *= np.logspace(-4, 3, 128)
    if case == "a long thin tail":  # Each other token weighs 1/20,000 of the first, which has no value.
        queries[:], keys[:], values[:] = 1, 0, 1
        keys[0], values[0] = np.log(20000) / 128**0.5, 0
    if case == "outlier keys":
        keys[:, 5] += 30
    return queries, keys, values


@pytest.mark.parametrize(
    "case", ["the largest sums", "zeros", "tiny and huge columns", "a long thin tail", "outlier keys"]
)
def test_attention_on_extreme_heads(case):
    attention = plain_attention(128)
    attention = replace(attention, scale=128**-0.5, rope=replace(attention.rope, frequencies=(0.0,) * 64))
    queries, keys, values = (x.astype(np.float16).astype(float) for x in extreme_heads(case))
    harness = Harness(ISA, {}, [128] * 3, lambda b, *qkv: b.attend(*qkv, attention, "cache"))
    actual = harness.run(queries, keys, values, sequences=[SequenceRows(tokens=[0] * 300, pages=range(10))])
    terms = np.tril(np.exp(queries @ keys.T * attention.scale))
    expected, sizes = terms @ values / terms.sum(axis=1, keepdims=True), np.abs(values).max(axis=0) + 1e-9
    assert np.abs((actual - expected) / sizes).max() < attention_error(ISA)


@pytest.mark.parametrize("window", [1, 31, 32, 33, 290])
def test_a_window_with_sinks_and_rope_on_a_part(window):
    attention = replace(plain_attention(48, rotated=20), window=window, sinks=Vector("sinks"))
    attention = replace(attention, rope=replace(attention.rope, magnitude=1.2))
    assert check_attention(ISA, [(300, 1), (1, 40), (70, 1), (1, 0)], attention, 1) < attention_error(ISA)


@pytest.mark.parametrize("kind", [F16, Q8_0, Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("is_latent", [False, True])
def test_each_type_of_cache(kind, is_latent):
    attention = replace(plain_attention(80, True, 16), rope_at=64, latent_size=64 * is_latent)
    cache, steps = replace(CACHE, key_type=kind, value_type=kind), [(270, 1), (1, 33), (1, 1)]
    allowed = attention_error(ISA) if kind == F16 else INT8_ERROR
    assert check_attention(ISA, steps, attention, 2 - is_latent, 5, cache) < allowed


@pytest.mark.parametrize(
    "delta",
    [
        RecurrentHeads(1, 1, 128, 128, 4),
        RecurrentHeads(2, 6, 32, 32, 4, is_tiled=True),
        RecurrentHeads(3, 6, 96, 96, 2),
        RecurrentHeads(3, 3, 64, 64, 4, Rule.CHANNEL_DELTA),
        RecurrentHeads(2, 8, 128, 64, 4, Rule.MAMBA),
        RecurrentHeads(16, 32, 32, 64, 3),
    ],
    ids=str,
)
def test_a_recurrent_layer(delta):
    assert check_recurrence(ISA, delta) < FLOAT32_ERROR


@pytest.mark.parametrize("scoring", [Scoring.SOFTMAX, Scoring.SIGMOID])
@pytest.mark.parametrize(("normalise", "groups"), [(False, 1), (True, 1), (False, 6)])
def test_routing(scoring, normalise, groups):
    routing = Routing(4, normalise, scoring, 1.5, groups, min(groups, 2))
    assert check_routing(ISA, routing) < FLOAT32_ERROR


def test_a_matrix_for_each_head():
    assert check_heads(ISA) < product_error(ISA, Q8_0)


def test_a_page_forgets_its_last_owner():
    harness = Harness(ISA, {}, [32] * 3, lambda b, *qkv: b.attend(*qkv, plain_attention(32), "cache"))
    harness.run(*[np.full((20, 32), np.nan)] * 3, sequences=[SequenceRows(tokens=[0] * 20, pages=[0])])
    actual = harness.run(*[np.ones((6, 32))] * 3, sequences=[SequenceRows(tokens=[0] * 6, pages=[0])])
    assert error_of(actual, np.ones((6, 32))) < attention_error(ISA)


@pytest.mark.parametrize("vocabulary", [2, 15, 16, 17, 49155])
def test_score_and_greedy_sampling(vocabulary):
    assert check_greedy(ISA, vocabulary) == 0
    assert check_score(ISA, vocabulary) < FLOAT32_ERROR
