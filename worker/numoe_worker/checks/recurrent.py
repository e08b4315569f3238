"""Checks a recurrent layer against its rule, applied one token at a time."""

from typing import NamedTuple

import numpy as np

from numoe.graph.parameters import Recurrence, RecurrentHeads, Rule
from numoe.graph.weights import Vector
from numoe.step import SequenceRows, StateSlots
from numoe_worker.checks.harness import Array, Harness, stored_floats
from numoe_worker.checks.reference import error_of, sigmoid

_LOWEST_LOG_DECAY = -0.5


class _Weights(NamedTuple):
    taps: Array
    rates: Array
    offsets: Array
    bias: Array  # Only Mamba has this and the next.
    skips: Array


def check_recurrence(isa: str, heads: RecurrentHeads) -> float:
    """Two sequences go on from a snapshot. One goes past draft tokens, of which only the first were right."""
    rng = np.random.default_rng(9)
    is_mamba = heads.rule == Rule.MAMBA
    alphas = heads.value_heads * heads.alphas_per_head
    width = heads.convolved_width + alphas + (0 if is_mamba else heads.value_heads)
    weights = _Weights(
        taps=rng.normal(size=(heads.taps, heads.convolved_width)),
        rates=-rng.uniform(0, 0.5, heads.value_heads),
        offsets=rng.normal(size=alphas),
        bias=rng.normal(size=heads.convolved_width) * is_mamba,
        skips=rng.normal(size=heads.value_heads) * is_mamba,
    )
    tensors = {name: stored_floats(values) for name, values in weights._asdict().items()}
    bias, skips = (Vector("bias"), Vector("skips")) if is_mamba else (None, None)
    recurrence = Recurrence(
        heads, Vector("taps"), Vector("rates"), Vector("offsets"), 0, bias, skips, _LOWEST_LOG_DECAY
    )
    harness = Harness(isa, tensors, [width], lambda graph, x: graph.recur(x, recurrence, "cache"))

    def run(*texts: tuple[Array, int, StateSlots]) -> float:
        """Each text is all its inputs so far, with the position that the step starts at."""
        sequences = [SequenceRows([0] * (len(x) - start), start, [0, 0], state) for x, start, state in texts]
        actual = harness.run(np.concatenate([x[start:] for x, start, _ in texts]), sequences=sequences)
        expected = [_expected(x, heads, weights)[start:] for x, start, _ in texts]
        return error_of(actual, np.concatenate(expected))

    one, other, drafted = rng.normal(size=(3, 44, width))
    other[:18] = one[:18]
    drafted[:24] = one[:24]
    return max(
        run((drafted[:2], 0, StateSlots(1, 1, 0, 2)), (one[:18], 0, StateSlots(0, 0, 0, 18))),
        run((drafted[:31], 18, StateSlots(0, 1, 18, 19)), (other[:19], 18, StateSlots(0, 2, 18, 19))),
        run((one[:25], 24, StateSlots(1, 1, 19, 19))),
        run((other[:20], 19, StateSlots(2, 2, 19, 99)), (one[:27], 25, StateSlots(1, 1, 19, 27))),
        run((one[:28], 27, StateSlots(1, 1, 27, 28)), (other[:1], 0, StateSlots(2, 2, 0, 1))),
        run((one[:43], 28, StateSlots(1, 1, 28, 31))),
        run((one[:33], 31, StateSlots(1, 3, 31, 33))),
    )


def _expected(x: Array, heads: RecurrentHeads, weights: _Weights) -> Array:
    count = heads.value_heads
    convolved = heads.convolved_width
    padded = np.pad(x[:, :convolved], ((heads.taps - 1, 0), (0, 0)))
    mixed = weights.bias + np.sum([padded[tap : tap + len(x)] * weights.taps[tap] for tap in range(heads.taps)], axis=0)
    keys_end = 2 * heads.key_heads * heads.key_size
    probes, values = np.split(mixed * sigmoid(mixed), [keys_end], axis=1)
    probes = probes.reshape(len(x), 2, heads.key_heads, heads.key_size)
    if heads.rule != Rule.MAMBA:
        probes /= np.sqrt((probes * probes).sum(axis=-1, keepdims=True) + 1e-6)
        probes[:, 0] /= np.sqrt(heads.key_size)
    key_heads = np.arange(count) % heads.key_heads if heads.is_tiled else np.arange(count) // heads.group

    state = np.zeros((count, heads.key_size, heads.value_size))
    out = []
    for position in range(len(x)):
        query, key = probes[position][:, key_heads]
        value = values[position].reshape(count, -1)
        alphas, betas = np.split(x[position, convolved:], [len(weights.offsets)])
        alphas = (alphas + weights.offsets).reshape(count, -1)
        if heads.rule == Rule.CHANNEL_DELTA:
            state *= np.exp(_LOWEST_LOG_DECAY * sigmoid(-weights.rates[:, None] * alphas))[:, :, None]
        else:
            state *= np.exp(weights.rates[:, None] * np.logaddexp(0, alphas))[:, :, None]
        if heads.rule == Rule.MAMBA:
            correction = value * np.logaddexp(0, alphas)
        else:
            correction = (value - np.einsum("hk,hkv->hv", key, state)) * sigmoid(betas)[:, None]
        state += np.einsum("hk,hv->hkv", key, correction)
        out.append((np.einsum("hk,hkv->hv", query, state) + weights.skips[:, None] * value).ravel())
    return np.array(out)
