"""DeepSeek-V4's attention. A row sees a short window of tokens, and entries that each compress a few earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Attention, Entries, Pooling, Rope
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Vector
from numoe.models.sublayers.attention import check_rope_fits, head_granule
from numoe.models.sublayers.base import CacheKind, Division, LayerTensors, Module, Shapes, columns_of
from numoe.plan import Shard

INDEXED_RATIO = 4  # Entries of this many tokens overlap, and an indexer chooses among them.
_MAX_WINDOW = 4096  # Each sequence's slot holds the window.


@dataclass(frozen=True)
class Compressor:
    stem: str
    hidden: int
    head_size: int
    ratio: int
    rope: Rope
    epsilon: float

    def shapes(self) -> Shapes:
        width = 2 * self.head_size if self.ratio == INDEXED_RATIO else self.head_size
        return {
            f"{self.stem}_kv.weight": (width, self.hidden),
            f"{self.stem}_gate.weight": (width, self.hidden),
            f"{self.stem}_ape.weight": (self.ratio, width),
            f"{self.stem}_norm.weight": (self.head_size,),
        }

    def matrices(self, tensors: LayerTensors) -> list[Matrix]:
        return [tensors.matrix(f"{self.stem}_kv"), tensors.matrix(f"{self.stem}_gate")]

    def pooling(self, tensors: LayerTensors) -> Pooling:
        return Pooling(
            place_logits=Vector(tensors.name(f"{self.stem}_ape")),
            overlaps=self.ratio == INDEXED_RATIO,
            norm=Vector(tensors.name(f"{self.stem}_norm")),
            epsilon=self.epsilon,
            rope=self.rope,
            rope_at=self.head_size - self.rope.size,
        )


@dataclass(frozen=True)
class CompressedAttention(Module):
    """A shard has some groups of heads, and all of the one head that is both key and value.

    Its inputs are the rows, the queries' latent, and an indexer's choices if there are any.
    """

    kind = "attention"

    heads: int
    head_size: int
    query_rank: int
    groups: int  # The output goes through a latent for each group of heads.
    group_rank: int
    rope: Rope
    window: int
    ratio: int  # With 0, there are no entries.
    epsilon: float

    @property
    def _compressor(self) -> Compressor:
        return Compressor("attn_compressor", self.hidden, self.head_size, self.ratio, self.rope, self.epsilon)

    def cache(self) -> CacheKind:
        return "states"

    def shapes(self) -> Shapes:
        queries = self.heads * self.head_size
        shapes: Shapes = {
            "attn_q_b.weight": (queries, self.query_rank),
            "attn_kv.weight": (self.head_size, self.hidden),
            "attn_kv_a_norm.weight": (self.head_size,),
            "attn_sinks.weight": (self.heads,),
            "attn_output_a.weight": (self.groups * self.group_rank, queries // self.groups),
            "attn_output_b.weight": (self.hidden, self.groups * self.group_rank),
        }
        if self.ratio:
            shapes |= self._compressor.shapes()
        return shapes

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.groups, head_granule(self.group_rank, tensors.input_granule("attn_output_b")))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (groups,) = shard.slices
        heads = columns_of(groups, self.heads // self.groups)
        x, query_latent, *choices = inputs
        size = self.head_size
        rope_at = size - self.rope.size
        cache = tensors.prefix + self.kind

        keys, entries = self._compress(graph, tensors, x)
        keys = graph.norm(keys, tensors.name("attn_kv_a_norm"), self.epsilon)
        graph.rotate(keys, size, self.rope, rope_at)
        (queries,) = graph.project(query_latent, tensors.matrix("attn_q_b", columns_of(heads, size)))
        sinks = Vector(tensors.name("attn_sinks"), (heads,))
        attention = Attention(size, self.rope, size**-0.5, rope_at, self.window, sinks, latent_size=size)
        mixed = graph.attend_to_entries(queries, keys, attention, self.epsilon, cache, entries, *choices)

        # The values carry their keys' rotation. Undoing the row's own rotation leaves only the distances.
        backwards = replace(self.rope, frequencies=tuple(-frequency for frequency in self.rope.frequencies))
        graph.rotate(mixed, size, backwards, rope_at)
        latent_columns = columns_of(groups, self.group_rank)
        (latents,) = graph.project(mixed, tensors.matrix("attn_output_a", latent_columns))
        return graph.project(latents, tensors.matrix("attn_output_b", inputs=latent_columns))[0]

    def check(self, where: Path) -> None:
        check_rope_fits(self.rope, self.head_size, where)
        if self.heads % self.groups:
            raise InputError(f"{where}: {self.heads} heads cannot make {self.groups} equal groups.")
        if self.head_size % 32 or self.group_rank % 64:
            raise unsupported(where, "compressed heads that are not a multiple of 32 long, or groups' latents of 64")
        if not 1 <= self.window <= _MAX_WINDOW:
            raise unsupported(where, f"compressed attention whose window is not from 1 to {_MAX_WINDOW} tokens")

    def _compress(self, graph: GraphBuilder, tensors: LayerTensors, x: Rows) -> tuple[Rows, Entries | None]:
        """Stores the new entries, if there are any. Returns the rows' own keys, and the cache of entries."""
        if not self.ratio:
            return graph.project(x, tensors.matrix("attn_kv"))[0], None
        keys, *pooled = graph.project(x, tensors.matrix("attn_kv"), *self._compressor.matrices(tensors))
        entries = Entries(f"{tensors.prefix}entries", self.ratio, self.head_size)
        graph.pool(graph.join(pooled), entries, self._compressor.pooling(tensors))
        return keys, entries
