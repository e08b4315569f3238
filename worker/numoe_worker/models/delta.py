"""A gated delta-net, which stands in for attention."""

from dataclasses import replace
from functools import reduce

from numoe.checkpoint.config import Delta
from numoe_worker.backends.protocol import R, Recurrence, Vector
from numoe_worker.models.block import WHOLE, Block, scaled


def delta_net(block: Block[R], x: R, key_heads: range, delta: Delta) -> R:
    b, size, taps, group = block.backend, delta.head_size, delta.taps, delta.value_heads // delta.key_heads
    heads: tuple[range, ...] = (scaled(key_heads, group),)  # runs of value heads
    if delta.is_tiled and len(key_heads) < delta.key_heads:
        heads = tuple(scaled(key_heads, 1, first) for first in range(0, delta.value_heads, delta.key_heads))
    keys_at = delta.key_heads * size
    convolved = [
        scaled(key_heads, size),
        scaled(key_heads, size, keys_at),
        *(scaled(r, size, 2 * keys_at) for r in heads),
    ]
    matrices = [block.matrix("attn_qkv", columns) for columns in convolved]
    matrices += [block.matrix(stem, run) for stem in ("ssm_alpha", "ssm_beta") for run in heads]
    parts = b.project(x, *matrices, *(block.matrix("attn_gate", scaled(run, size)) for run in heads))
    inputs, gates = parts[: len(matrices)], parts[len(matrices) :]

    by_tap = (range(run.start * taps + tap, run.stop * taps, taps) for tap in range(taps) for run in convolved)
    recurrence = Recurrence(
        replace(delta, key_heads=len(key_heads), value_heads=group * len(key_heads)),
        Vector(block.name("ssm_conv1d"), tuple(by_tap)),
        Vector(block.name("ssm_a"), heads),
        Vector(block.name("ssm_dt"), heads),
    )
    mixed = block.norm(b.recur(b.splice([(part, WHOLE) for part in inputs]), recurrence, block.layer), "ssm_norm")

    def output_of(index: int) -> R:
        width = len(heads[index]) * size
        own = b.splice([(mixed, slice(index * width, (index + 1) * width))]) if len(heads) > 1 else mixed
        gated = b.gate(own, gates[index], is_silu=True)
        return b.project(gated, block.matrix("ssm_out", inputs=scaled(heads[index], size)))[0]

    return reduce(lambda x, y: b.add(x, y, 1.0), map(output_of, range(len(heads))))
