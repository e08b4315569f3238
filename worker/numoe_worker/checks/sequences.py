"""The operations that remember a sequence: attention, and the gated delta-net."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numoe.checkpoint.config import Delta, Rope
from numoe.checkpoint.weight_types import F16, F32, Q8_0, WeightType
from numoe.plan import pages_for
from numoe_worker.backends.host.step import Segment
from numoe_worker.backends.protocol import Attention, Recurrence, Room, Vector
from numoe_worker.checks.harness import ROOM, Array, Harness, Stored
from numoe_worker.checks.reference import error_of, sigmoid, softmax


def plain_attention(size: int, adjacent: bool = False, rotated: int = 0) -> Attention:
    frequencies = 1e4 ** -np.linspace(0, 1, (rotated or size) // 2, endpoint=False)
    return Attention(size, Rope(tuple(frequencies.tolist()), adjacent), size**-0.5)


def _floats(values: Array) -> Stored:
    return Stored(F32, values.shape, values.astype(np.float32).tobytes())


def _rotated(heads: Array, attention: Attention) -> Array:
    """`heads` is [position, head, value]."""
    rope, out = attention.rope, heads.copy()
    own = np.arange(attention.rope_at, attention.rope_at + rope.size)
    first, second = own.reshape(-1, 2).T if rope.adjacent else own.reshape(2, -1)
    angles = np.arange(len(heads))[:, None, None] * np.array(rope.frequencies)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * rope.magnitude
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def _as_cached(heads: Array, kind: WeightType) -> Array:
    if kind == F16:
        return heads
    blocks = np.pad(heads, ((0, 0), (0, 0), (0, -heads.shape[-1] % 32))).reshape(*heads.shape[:2], -1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    scale, most = (np.abs(peak) / 127, 127) if kind == Q8_0 else (peak / -8, 7)
    rounded: Array = np.minimum(np.round(blocks / scale), most) * scale
    return rounded.reshape(*heads.shape[:2], -1)[..., : heads.shape[-1]]


def check_attention(
    isa: str, steps: Sequence[Sequence[int]], attention: Attention, kv_heads: int = 2, group: int = 3, room: Room = ROOM
) -> float:
    """Each step gives the rows that it takes of each sequence. The sequences' pages are shuffled."""
    rng, size, latent = np.random.default_rng(5), attention.head_size, attention.latent_size
    lengths, sinks = np.sum(steps, axis=0), rng.normal(size=kv_heads * group)
    room = replace(room, pages=max(room.pages, sum(map(pages_for, lengths))))
    free = list(rng.permutation(room.pages))
    pages = [[free.pop() for _ in range(pages_for(length))] for length in lengths]
    inputs = [[rng.normal(size=(n, heads, size)) for heads in (kv_heads * group, kv_heads, kv_heads)] for n in lengths]

    def expected(queries: Array, keys: Array, values: Array) -> Array:
        keys, count = _as_cached(_rotated(keys, attention), room.key_type), len(queries)
        values = keys[..., :latent] if latent else _as_cached(values, room.value_type)
        keys, values = (np.repeat(x, group, axis=1).swapaxes(0, 1) for x in (keys, values))
        scores = attention.scale * _rotated(queries, attention).swapaxes(0, 1) @ keys.swapaxes(1, 2)
        is_seen = np.tri(count, dtype=bool) & ~np.tri(count, k=-(attention.window or count), dtype=bool)
        sunk = np.broadcast_to(sinks[:, None, None] if attention.sinks else -np.inf, (len(sinks), count, 1))
        mixed: Array = softmax(np.concatenate([np.where(is_seen, scores, -np.inf), sunk], axis=-1))[..., :-1] @ values
        return mixed.swapaxes(0, 1).reshape(count, -1)

    answers, errors = [expected(*sequence) for sequence in inputs], []
    harness = Harness(
        isa,
        {attention.sinks.name: _floats(sinks)} if attention.sinks else {},
        [x[0].size for x in inputs[0]],
        lambda b, queries, keys, values: b.attend(queries, keys, None if latent else values, attention, 0),
        room=room,
    )
    for counts, ends in zip(steps, np.cumsum(steps, axis=0), strict=True):
        spans = {s: range(end - count, end) for s, (count, end) in enumerate(zip(counts, ends, strict=True)) if count}
        segments = [Segment(tokens=[0] * len(span), position=span.start, pages=pages[s]) for s, span in spans.items()]
        rows = [
            np.concatenate([inputs[s][i][span].reshape(len(span), -1) for s, span in spans.items()]) for i in range(3)
        ]
        right = np.concatenate([answers[s][span] for s, span in spans.items()])
        errors.append(error_of(harness.run(*rows, segments=segments), right))
    return max(errors)


def check_delta_net(isa: str, delta: Delta) -> float:
    """Two sequences go on from a snapshot, one of them past guesses of which only the first were right."""
    rng, size, heads = np.random.default_rng(9), delta.head_size, delta.value_heads
    convolved = (2 * delta.key_heads + heads) * size
    taps, rates, offsets = rng.normal(size=(delta.taps, convolved)), -rng.uniform(0, 0.5, heads), rng.normal(size=heads)
    owners = np.arange(heads) % delta.key_heads if delta.is_tiled else np.arange(heads) * delta.key_heads // heads

    def expected(x: Array) -> Array:
        padded = np.pad(x[:, :convolved], ((delta.taps - 1, 0), (0, 0)))
        mixed = np.sum([padded[tap : tap + len(x)] * taps[tap] for tap in range(delta.taps)], axis=0)
        mixed = (mixed * sigmoid(mixed)).reshape(len(x), -1, size)
        units = mixed / np.sqrt((mixed * mixed).sum(axis=-1, keepdims=True) + 1e-6)
        state, out = np.zeros((heads, size, size)), []
        for unit, values, (alpha, beta) in zip(
            units, mixed[:, -heads:], x[:, convolved:].reshape(-1, 2, heads), strict=True
        ):
            query, key = unit[owners] / np.sqrt(size), unit[delta.key_heads + owners]
            state *= np.exp(rates * np.logaddexp(0, alpha + offsets))[:, None, None]
            error = values - np.einsum("hk,hkv->hv", key, state)
            state += np.einsum("hk,hv,h->hkv", key, error, sigmoid(beta))
            out.append(np.einsum("hk,hkv->hv", query, state).ravel())
        return np.array(out)

    def run(*parts: tuple[Array, int, tuple[int, int, int, int]]) -> float:
        segments = [Segment([0] * (len(x) - position), position, [0, 0], state=state) for x, position, state in parts]
        actual = harness.run(np.concatenate([x[position:] for x, position, _ in parts]), segments=segments)
        return error_of(actual, np.concatenate([expected(x)[position:] for x, position, _ in parts]))

    tensors = {"taps": _floats(taps), "rates": _floats(rates), "offsets": _floats(offsets)}
    recurrence = Recurrence(delta, Vector("taps"), Vector("rates"), Vector("offsets"))
    harness = Harness(isa, tensors, [convolved + 2 * heads], lambda b, x: b.recur(x, recurrence, 0))
    one, other, wrong = rng.normal(size=(3, 40, convolved + 2 * heads))
    other[:18], wrong[:24] = one[:18], one[:24]
    return max(
        run((wrong[:2], 0, (1, 1, 0, 2)), (one[:18], 0, (0, 0, 0, 18))),
        run((wrong[:31], 18, (0, 1, 18, 19)), (other[:19], 18, (0, 2, 18, 19))),
        run((one[:25], 24, (1, 1, 19, 19))),
        run((other[:20], 19, (2, 2, 19, 99)), (one[:27], 25, (1, 1, 19, 27))),
        run((one[:28], 27, (1, 1, 27, 28)), (other[:1], 0, (2, 2, 0, 1))),
    )
