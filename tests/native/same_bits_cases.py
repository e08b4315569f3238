"""A row's result does not depend on the rows beside it, on the threads, or on any choice that a worker times.

test_kernels.py runs this file in a process of its own for each instruction set, which NUMOE_TEST_ISA names.
"""

import os
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from numoe.checkpoint.weight_types import F16, F32, NATIVE, Q4_0, Q8_0
from numoe.graph.parameters import Routing
from numoe.graph.weights import ExpertWeights, Matrix, Vector
from numoe.limits import pages_for
from numoe.step import SequenceRows
from numoe_native import lib
from numoe_worker.backends.cpu.tuning import NEVER, has_choice_of_unit
from numoe_worker.checks.harness import CACHE, Harness
from numoe_worker.checks.reference import random_tensor
from numoe_worker.checks.sequences import plain_attention

ISA = os.environ["NUMOE_TEST_ISA"]
TYPES = {kind.name: kind for kind in NATIVE.values()}


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def in_steps(harness, rows, lengths):
    """The steps have these lengths, and then one takes the rest."""
    return np.concatenate([harness.run(step) for step in np.split(rows, np.cumsum(lengths))])


def projector(kind, isa=ISA, buffer="packed"):
    """Returns a harness and rows for it. Where the type allows, the last run is short."""
    rng, depth = np.random.default_rng(0), 512 + max(96, kind.block_weights)
    tensors = {"a.b": random_tensor(rng, kind, 170, depth)}
    harness = Harness(isa, tensors, [depth], lambda b, x: b.project(x, Matrix("a.b"))[0], buffer, threads=1)
    return harness, rng.normal(size=(70, depth))


def experts(names, threads):
    rng, hidden, width, count = np.random.default_rng(1), 256, 512, 6
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    kinds = dict(zip(shapes, names.split(), strict=True))
    tensors = {name: random_tensor(rng, TYPES[kinds[name]], count, *shape) for name, shape in shapes.items()}
    tensors["r.w"] = random_tensor(rng, F32, count, hidden)

    def operation(b, x):
        routes = b.route(x, Matrix("r.w"), Routing(top_k=3, normalise=True), 0)
        return b.experts(x, routes, ExpertWeights(tuple(shapes), (range(width),) * count))

    return Harness(ISA, tensors, [hidden], operation, threads=threads), rng.normal(size=(150, hidden))


@pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)
def test_a_product_in_steps_of_any_length(kind):
    harness, rows = projector(kind)
    together = harness.run(rows)
    assert_same_bits(in_steps(harness, rows, [1, 2, 3, 4, 5, 7, 13, 17]), together)
    assert_same_bits(projector(kind, buffer="mapped")[0].run(rows[:6]), together[:6])


@pytest.mark.skipif(ISA != "amx", reason="only AMX has tiles")
@pytest.mark.parametrize(
    "kind", [kind for kind in TYPES.values() if has_choice_of_unit(kind)], ids=lambda kind: kind.name
)
def test_tiles_and_vectors_agree(kind):
    harness, rows = projector(kind)
    on_vectors = projector(kind, "avx512-vnni")[0].run(rows)
    counter = harness.recorder.counters["a"]
    lib.nm_set_tile_rows(harness.runtime.handle, kind.number, 2)
    assert_same_bits(in_steps(harness, rows, [2, 16, 17]), on_vectors)
    assert counter.vector_macs == 0
    lib.nm_set_tile_rows(harness.runtime.handle, kind.number, NEVER)
    assert_same_bits(harness.run(rows), on_vectors)
    assert counter.vector_macs == counter.tile_macs


@pytest.mark.parametrize("names", ["Q4_0 Q4_0 Q4_1", "Q4_K Q4_K Q6_K", "Q8_0 F16 Q8_0"])
def test_experts_in_steps_of_any_length_and_on_any_threads(names):
    harness, rows = experts(names, threads=2)
    together = harness.run(rows)
    assert_same_bits(in_steps(harness, rows, [1, 1, 2, 9, 40]), together)
    for threads in (1, 3, 7, 64, 200):
        assert_same_bits(in_steps(experts(names, threads)[0], rows, [1, 9]), together)


@pytest.mark.parametrize(("kind", "depth"), [(F32, 1000), (Q4_0, 4096 + 96), (Q8_0, 4096)], ids=["F32", "Q4_0", "Q8_0"])
def test_a_narrow_matrix_is_cut_by_depth_on_any_threads(kind, depth):
    """The longest step also writes its output around the caches, on a CPU with tiles."""
    rng = np.random.default_rng(3)
    tensors = {"a.b": random_tensor(rng, kind, 70, depth)}
    rows = rng.normal(size=(270, depth))

    def on(threads):
        return Harness(ISA, tensors, [depth], lambda b, x: b.project(x, Matrix("a.b"))[0], threads=threads)

    together = on(1).run(rows)
    for threads in (3, 64, 200):
        assert_same_bits(in_steps(on(threads), rows[:40], [1, 5]), together[:40])


@pytest.mark.parametrize("streams", range(1, lib.NM_MAX_STREAMS + 1))
def test_any_way_of_reading(streams):
    for harness, rows in (projector(Q4_0), projector(TYPES["Q6_K"]), experts("Q4_K Q4_K Q8_0", threads=2)):
        expected = harness.run(rows[:3])
        lib.nm_set_reading(harness.runtime.handle, (streams, 700))
        assert_same_bits(in_steps(harness, rows[:3], [1, 1]), expected)


PLAIN = plain_attention(32)
ATTENTIONS = {
    "plain": (PLAIN, F16),
    "a window and sinks": (replace(PLAIN, window=150, sinks=Vector("sinks")), F16),
    "a window over parts": (replace(PLAIN, window=530), F16),
    "latent": (replace(plain_attention(48, True, 16), rope_at=32, latent_size=32), F16),
    "a Q8_0 cache": (PLAIN, Q8_0),
    "a Q4_0 cache": (PLAIN, Q4_0),
}


@pytest.mark.parametrize(("attention", "kind"), ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_in_steps_of_any_length(attention, kind):
    """Short steps share a context's parts among the threads, and long ones do not."""
    rng, length, group = np.random.default_rng(2), 1100, 3
    tensors = {"sinks": random_tensor(rng, F32, group)}
    widths = [heads * attention.head_size for heads in (group, 1, 1)]
    inputs = [2 * rng.normal(size=(length, width)) for width in widths]

    def attended(cuts, threads):
        harness = Harness(
            ISA,
            tensors,
            widths,
            lambda b, queries, keys, values: b.attend(
                queries, keys, None if attention.latent_size else values, attention, "cache"
            ),
            cache=replace(CACHE, key_type=kind, value_type=kind),
            threads=threads,
        )
        outputs = []
        for start, end in pairwise([0, *cuts, length]):
            sequence = SequenceRows(tokens=[0] * (end - start), position=start, pages=range(pages_for(length)))
            outputs.append(harness.run(*(rows[start:end] for rows in inputs), sequences=[sequence]))
        return np.concatenate(outputs)

    cuts = [1, 2, 31, 33, 127, 128, 129, 300, 511, 512, 513, 650, 651, 680, 1023, 1024, 1025, 1040, 1041, 1099]
    expected = attended([1000], threads=1)
    assert_same_bits(attended(cuts, threads=3), expected)
    assert_same_bits(attended([1000, 1098, 1099], threads=64), expected)
