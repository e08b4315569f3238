"""Attention whose query heads share KV heads."""

from numoe.checkpoint.config import Rope
from numoe_worker.backends.protocol import Attention, R
from numoe_worker.models.block import Block, scaled


def grouped_attention(block: Block[R], x: R, kv_heads: range, rope: Rope) -> R:
    b, c = block.backend, block.config
    heads, size = scaled(kv_heads, c.heads // c.kv_heads), c.head_size
    queries, keys, values = b.project(
        x,
        block.matrix("attn_q", scaled(heads, size * (1 + c.gates_attention))),
        block.matrix("attn_k", scaled(kv_heads, size)),
        block.matrix("attn_v", scaled(kv_heads, size)),
    )
    if c.gates_attention:
        queries, gates = (b.splice([(queries, half)], len(heads)) for half in (slice(size), slice(size, None)))
    window = c.window if block.layer in c.windowed else 0
    attention = Attention(size, rope, c.attention_scale, window=window, sinks=block.vector("attn_sinks", heads))
    queries, keys = block.norm(queries, "attn_q_norm"), block.norm(keys, "attn_k_norm")
    mixed = b.attend(queries, keys, values, attention, block.layer)
    if c.gates_attention:
        mixed = b.gate(mixed, gates, is_silu=False)
    return b.project(mixed, block.matrix("attn_output", inputs=scaled(heads, size)))[0]
