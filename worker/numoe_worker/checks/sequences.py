"""Checks of attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numoe.checkpoint.weight_types import F16, Q8_0, WeightType
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Attention, Rope
from numoe.graph.rows import Rows
from numoe.limits import pages_for
from numoe.step import SequenceRows
from numoe_worker.backends.protocol import CacheSettings
from numoe_worker.checks.harness import CACHE, Array, Harness, stored_floats
from numoe_worker.checks.reference import error_of, softmax


class _Heads(NamedTuple):
    """A sequence's inputs. Each array is [position, head, value]."""

    queries: Array
    keys: Array
    values: Array


def plain_attention(size: int, adjacent: bool = False, rotated: int = 0) -> Attention:
    frequencies = 1e4 ** -np.linspace(0, 1, (rotated or size) // 2, endpoint=False)
    return Attention(size, Rope(tuple(frequencies.tolist()), adjacent), size**-0.5)


def check_attention(
    isa: str,
    steps: Sequence[Sequence[int]],
    attention: Attention,
    kv_heads: int = 2,
    group: int = 3,
    cache: CacheSettings = CACHE,
) -> float:
    """Each step gives the number of rows that it takes of each sequence. The sequences' pages are shuffled."""

    def build(graph: GraphBuilder, queries: Rows, keys: Rows, values: Rows) -> Rows:
        return graph.attend(queries, keys, None if attention.latent_size else values, attention, "cache")

    rng = np.random.default_rng(5)
    lengths = np.sum(steps, axis=0)
    sinks = rng.normal(size=kv_heads * group)
    cache = replace(cache, pages=max(cache.pages, sum(map(pages_for, lengths))))
    free_pages = list(rng.permutation(cache.pages))
    pages = [[free_pages.pop() for _ in range(pages_for(length))] for length in lengths]
    head_counts = (kv_heads * group, kv_heads, kv_heads)
    inputs = [_Heads(*(rng.normal(size=(n, heads, attention.head_size)) for heads in head_counts)) for n in lengths]
    answers = [_expected_attention(heads, attention, sinks, cache) for heads in inputs]

    tensors = {attention.sinks.name: stored_floats(sinks)} if attention.sinks else {}
    harness = Harness(isa, tensors, [heads * attention.head_size for heads in head_counts], build, cache=cache)
    errors = []
    for counts, ends in zip(steps, np.cumsum(steps, axis=0), strict=True):
        spans = {index: range(ends[index] - count, ends[index]) for index, count in enumerate(counts) if count}
        sequences = [SequenceRows([0] * len(span), span.start, pages[index]) for index, span in spans.items()]
        rows = []
        for which in range(len(head_counts)):
            taken = np.concatenate([inputs[index][which][span] for index, span in spans.items()])
            rows.append(taken.reshape(len(taken), -1))
        expected = np.concatenate([answers[index][span] for index, span in spans.items()])
        errors.append(error_of(harness.run(*rows, sequences=sequences), expected))
    return max(errors)


def _expected_attention(heads: _Heads, attention: Attention, sinks: Array, cache: CacheSettings) -> Array:
    count, query_heads, _ = heads.queries.shape
    keys = _as_cached(_rotated(heads.keys, attention), cache.key_type)
    values = keys[..., : attention.latent_size] if attention.latent_size else _as_cached(heads.values, cache.value_type)

    # From here on, arrays are [query head, position, value].
    group = query_heads // keys.shape[1]
    queries = _rotated(heads.queries, attention).swapaxes(0, 1)
    keys = np.repeat(keys, group, axis=1).swapaxes(0, 1)
    values = np.repeat(values, group, axis=1).swapaxes(0, 1)
    is_seen = np.tri(count, dtype=bool) & ~np.tri(count, k=-(attention.window or count), dtype=bool)
    scores = np.where(is_seen, attention.scale * queries @ keys.swapaxes(1, 2), -np.inf)
    sink_scores = np.broadcast_to(sinks[:, None, None] if attention.sinks else -np.inf, (query_heads, count, 1))
    mixed: Array = softmax(np.concatenate([scores, sink_scores], axis=-1))[..., :-1] @ values
    return mixed.swapaxes(0, 1).reshape(count, -1)


def _rotated(heads: Array, attention: Attention) -> Array:
    rope = attention.rope
    places = np.arange(attention.rope_at, attention.rope_at + rope.size)
    first, second = places.reshape(-1, 2).T if rope.adjacent else places.reshape(2, -1)
    angles = np.arange(len(heads))[:, None, None] * np.array(rope.frequencies)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * rope.magnitude
    out = heads.copy()
    out[..., first] = turned.real
    out[..., second] = turned.imag
    return out


def _as_cached(heads: Array, kind: WeightType) -> Array:
    if kind == F16:
        return heads
    size = heads.shape[-1]
    blocks = np.pad(heads, ((0, 0), (0, 0), (0, -size % 32))).reshape(*heads.shape[:2], -1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    scale = np.abs(peak) / 127 if kind == Q8_0 else peak / -8
    largest_code = 127 if kind == Q8_0 else 7
    rounded: Array = np.minimum(np.round(blocks / scale), largest_code) * scale
    return rounded.reshape(*heads.shape[:2], -1)[..., :size]
