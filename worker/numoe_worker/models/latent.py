"""Latent attention. The cache holds only each token's latent and its rotated key.

Keys and values are never made from those. Instead each query is taken into the latent's space, and each head's mix of
latents out of it. Every share computes and caches the whole latent.
"""

from numoe.checkpoint.config import Latent, Rope
from numoe_worker.backends.protocol import Attention, R
from numoe_worker.models.block import WHOLE, Block, scaled


def latent_attention(block: Block[R], x: R, heads: range, rope: Rope, latent: Latent) -> R:
    b, c, rank = block.backend, block.config, latent.rank
    own, still = scaled(heads, c.head_size), c.head_size - rope.size
    asking = block.matrix("attn_q_a") if latent.query_rank else block.matrix("attn_q", own)
    queries, both = b.project(x, asking, block.matrix("attn_kv_a_mqa"))
    if latent.query_rank:
        (queries,) = b.project(block.norm(queries, "attn_q_a_norm"), block.matrix("attn_q_b", own))
    (taken,) = b.project(b.splice([(queries, slice(still))], len(heads)), block.matrix("attn_k_b", scaled(heads, rank)))
    queries = b.splice([(taken, WHOLE), (queries, slice(still, None))], len(heads))
    latents = block.norm(b.splice([(both, slice(rank))]), "attn_kv_a_norm")
    keys = b.splice([(latents, WHOLE), (both, slice(rank, None))])
    attention = Attention(rank + rope.size, rope, c.attention_scale, rope_at=rank, latent_size=rank)
    values = scaled(heads, latent.value_size)
    (mixed,) = b.project(b.attend(queries, keys, None, attention, block.layer), block.matrix("attn_v_b", values))
    return b.project(mixed, block.matrix("attn_output", inputs=values))[0]
