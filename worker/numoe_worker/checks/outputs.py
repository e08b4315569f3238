"""Checks of scoring and sampling."""

import numpy as np

from numoe.step import Sampler, SequenceRows
from numoe_worker.checks.harness import Harness
from numoe_worker.checks.reference import error_of, softmax


def check_score(isa: str, vocabulary: int = 1003) -> float:
    rows = 9
    rng = np.random.default_rng(6)
    logits = rng.normal(0, 20, (rows, vocabulary))
    targets = rng.integers(0, vocabulary, rows)
    harness = Harness(isa, {}, [vocabulary], lambda graph, x: graph.sample(x, 0.25))
    harness.run(logits, sequences=[SequenceRows([0] * rows, targets=targets.tolist())])
    actual = np.array([harness.step.outputs[row].logprob for row in range(rows)])
    return error_of(actual, np.log(softmax(0.25 * logits))[range(rows), targets])


def check_greedy(isa: str, vocabulary: int = 1003) -> float:
    """Returns the fraction of the sequences whose last row does not give its likeliest token."""
    lengths = (1, 2, 3, 4)
    logits = np.random.default_rng(7).normal(size=(sum(lengths), vocabulary))
    harness = Harness(isa, {}, [vocabulary], lambda graph, x: graph.sample(graph.keep_outputs(x), 1))
    harness.run(logits, sequences=[SequenceRows([0] * length, sampler=Sampler()) for length in lengths])
    tokens = [harness.step.outputs[index].token for index in range(len(lengths))]
    return float(np.mean(tokens != logits[np.cumsum(lengths) - 1].argmax(axis=1)))
