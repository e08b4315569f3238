"""Checks that a NaN or an infinity shows in its own row, and reaches no other sequence and no later step."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numoe.checkpoint.weight_types import F32, Q4_0, Q8_0
from numoe.graph.rows import Rows
from numoe.graph.weights import ExpertWeights, Matrix
from numoe.step import SequenceRows
from numoe_worker.checks.experts import PROJECTIONS, TOP_TWO
from numoe_worker.checks.harness import Harness
from numoe_worker.checks.reference import exact_rows, random_tensor
from numoe_worker.checks.sequences import plain_attention

_WIDTH = 256
_EXPERTS = ExpertWeights(PROJECTIONS, (range(96),) * 5)


def check_not_numbers(isa: str, poison: float) -> float:
    """Returns the fraction of the trials that fail."""
    rng = np.random.default_rng(8)
    tensors = {
        "gate": random_tensor(rng, Q4_0, 5, 96, _WIDTH),
        "up": random_tensor(rng, Q4_0, 5, 96, _WIDTH),
        "down": random_tensor(rng, Q8_0, 5, _WIDTH, 96),
        "a.b": random_tensor(rng, Q4_0, 45, _WIDTH),
        "w": random_tensor(rng, F32, _WIDTH),
        "r.b": random_tensor(rng, F32, 5, _WIDTH),
    }
    builds: list[Callable[..., Rows]] = [
        lambda graph, x, y, z: graph.norm(x, "w", 0.1),
        lambda graph, x, y, z: graph.add(x, y, 0.25),
        lambda graph, x, y, z: graph.project(x, Matrix("a.b"))[0],
        lambda graph, x, y, z: graph.experts(x, graph.route(x, Matrix("r.b"), TOP_TWO, 0), _EXPERTS),
        lambda graph, x, y, z: graph.attend(x, y, z, replace(plain_attention(64), scale=0.1), "cache"),
    ]
    failures = []
    for build in builds:
        harness = Harness(isa, tensors, [_WIDTH] * 3, build)
        failures += [not _contains(harness, rng, rows, poison) for rows in (2, 20)]
    return float(np.mean(failures))


def _contains(harness: Harness, rng: np.random.Generator, rows: int, poison: float) -> bool:
    """A clean sequence has so many rows. A second sequence has one row, which is poisoned in the second of 3 steps."""
    clean = exact_rows(rng, rows + 1, _WIDTH)
    poisoned = clean.copy()
    poisoned[rows, 7] = poison
    sequences = [SequenceRows([0] * rows, pages=[0]), SequenceRows([0], pages=[1])]
    before, during, after = (harness.run(x, x, x, sequences=sequences) for x in (clean, poisoned, clean))
    is_shown = np.isfinite(before).all() and not np.isfinite(during[rows]).all()
    return bool(is_shown and np.array_equal(during[:rows], before[:rows]) and np.array_equal(after, before))
