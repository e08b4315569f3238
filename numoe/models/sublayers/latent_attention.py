"""Multi-head latent attention. The cache holds only each token's latent and its rotated key.

Keys and values are never made from those. Instead each query is taken into the latent's space, and each head's mix of
latents is taken out of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.graph.builder import WHOLE, GraphBuilder
from numoe.graph.parameters import Attention, Rope
from numoe.graph.rows import Rows
from numoe.models.sublayers.attention import check_rope_fits, head_granule, rope_shapes
from numoe.models.sublayers.base import CacheKind, Division, LayerTensors, Module, Shapes, columns_of
from numoe.plan import Shard


@dataclass(frozen=True)
class LatentAttention(Module):
    """A shard has some query heads. Every shard computes and caches the whole latent."""

    kind = "attention"

    heads: int
    head_size: int  # This is the size of a query, whose last values are rotated.
    value_size: int
    rank: int  # This is the size of the latent.
    rope: Rope
    scale: float
    epsilon: float
    query_rank: int = 0  # If this is set, the queries come from a latent of their own.
    # If this is set, the inputs also have the queries' latent, and an indexer's choices of so many tokens each.
    ratio: int = 0

    def cache(self) -> CacheKind:
        return "pages"

    @property
    def unrotated_size(self) -> int:
        return self.head_size - self.rope.size

    def shapes(self) -> Shapes:
        queries = self.heads * self.head_size
        values = self.heads * self.value_size
        shapes: Shapes = {
            "attn_kv_a_mqa.weight": (self.rank + self.rope.size, self.hidden),
            "attn_kv_a_norm.weight": (self.rank,),
            "attn_k_b.weight": (self.heads * self.rank, self.unrotated_size),
            "attn_v_b.weight": (values, self.rank),
            "attn_output.weight": (self.hidden, values),
        }
        if self.query_rank and not self.ratio:
            shapes["attn_q_a.weight"] = (self.query_rank, self.hidden)
            shapes["attn_q_a_norm.weight"] = (self.query_rank,)
        if self.query_rank:
            shapes["attn_q_b.weight"] = (queries, self.query_rank)
        else:
            shapes["attn_q.weight"] = (queries, self.hidden)
        return shapes

    def global_shapes(self) -> Shapes:
        return rope_shapes(self.rope)

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.heads, head_granule(self.value_size, tensors.input_granule("attn_output")))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (heads,) = shard.slices
        queries, latent_and_key = self._project(graph, tensors, inputs, heads)

        to_latents = tensors.matrix("attn_k_b", columns_of(heads, self.rank))
        if self.rope.size:
            unrotated = graph.splice([(queries, slice(self.unrotated_size))], len(heads))
            (absorbed,) = graph.project(unrotated, to_latents)
            queries = graph.splice([(absorbed, WHOLE), (queries, slice(self.unrotated_size, None))], len(heads))
        else:
            (queries,) = graph.project(queries, to_latents)

        latent = graph.splice([(latent_and_key, slice(self.rank))])
        latent = graph.norm(latent, tensors.name("attn_kv_a_norm"), self.epsilon)
        keys = graph.splice([(latent, WHOLE), (latent_and_key, slice(self.rank, None))])

        attention = Attention(
            keys.width, self.rope, self.scale, rope_at=self.rank, latent_size=self.rank, ratio=self.ratio or 1
        )
        choices = inputs[2] if self.ratio else None
        mixed_latents = graph.attend(queries, keys, None, attention, tensors.prefix + self.kind, choices)
        value_columns = columns_of(heads, self.value_size)
        (mixed,) = graph.project(mixed_latents, tensors.matrix("attn_v_b", value_columns))
        return graph.project(mixed, tensors.matrix("attn_output", inputs=value_columns))[0]

    def check(self, where: Path) -> None:
        check_rope_fits(self.rope, self.head_size, where)
        if self.rank % 64 or self.value_size % 64:
            raise unsupported(where, "a latent or values that are not a multiple of 64 long")
        if self.unrotated_size not in range(32, 513, 32):
            raise unsupported(where, "a latent with heads whose unrotated part is not a multiple of 32 long")

    def _project(
        self, graph: GraphBuilder, tensors: LayerTensors, inputs: Sequence[Rows], heads: range
    ) -> tuple[Rows, ...]:
        """Returns the queries, and each row's latent followed by its key."""
        x = inputs[0]
        query_columns = columns_of(heads, self.head_size)
        to_latent = tensors.matrix("attn_kv_a_mqa")
        if not self.query_rank:
            return graph.project(x, tensors.matrix("attn_q", query_columns), to_latent)
        if self.ratio:
            query_latent = inputs[1]
            (latent_and_key,) = graph.project(x, to_latent)
        else:
            query_latent, latent_and_key = graph.project(x, tensors.matrix("attn_q_a"), to_latent)
            query_latent = graph.norm(query_latent, tensors.name("attn_q_a_norm"), self.epsilon)
        (queries,) = graph.project(query_latent, tensors.matrix("attn_q_b", query_columns))
        return queries, latent_and_key
