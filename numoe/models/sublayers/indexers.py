"""Sparse attention. An indexer is a small attention of its own, which chooses the entries that a row sees.

It runs on the stage, because all the shards of an attention need the same choices.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.graph.parameters import Entries, Pooling, Rope
from numoe.graph.rows import Rows
from numoe.graph.weights import Vector
from numoe.limits import PANEL_COLUMNS
from numoe.models.sublayers.attention import check_rope_fits, rope_shapes
from numoe.models.sublayers.base import Branch, CacheKind, Layer, Module, Part, Shapes
from numoe.models.sublayers.compressed_attention import Compressor

_CHOICES = "choices"
_LAYER_NORM_EPSILON = 1e-6


class Chooser(Part, ABC):
    @abstractmethod
    def choose(self, layer: Layer, x: Rows, query_input: Rows) -> Rows:
        """`query_input` is the queries' latent, or `x` where the attention has none."""


@dataclass(frozen=True)
class EarlierChoices(Chooser):
    """Takes the choices of the last block that has an indexer."""

    choices: int

    def takes(self) -> dict[str, int]:
        return {_CHOICES: self.choices}

    def choose(self, layer: Layer, x: Rows, query_input: Rows) -> Rows:
        return layer.values[_CHOICES]


@dataclass(frozen=True)
class Indexer(Chooser):
    hidden: int
    heads: int
    head_size: int
    choices: int  # A row sees this many entries.
    rope: Rope
    ratio: int  # An entry stands for this many tokens.

    def global_shapes(self) -> Shapes:
        return rope_shapes(self.rope)

    def cache(self) -> CacheKind:
        return "states" if self.ratio > 1 else "pages"

    def gives(self) -> tuple[str, ...]:
        return (_CHOICES,)

    def choose(self, layer: Layer, x: Rows, query_input: Rows) -> Rows:
        entries = Entries(f"{layer.tensors.prefix}indexer", self.ratio, self.head_size)
        queries, head_weights = self.index(layer, x, query_input, entries)
        layer.values[_CHOICES] = layer.graph.choose(queries, head_weights, entries, self.choices)
        return layer.values[_CHOICES]

    @abstractmethod
    def index(self, layer: Layer, x: Rows, query_input: Rows, entries: Entries) -> tuple[Rows, Rows | None]:
        """Stores the new entries. Returns the rotated queries, and each head's weight if heads have any."""

    def check(self, where: Path) -> None:
        check_rope_fits(self.rope, self.head_size, where)
        if self.head_size % PANEL_COLUMNS or not self.ratio:
            raise unsupported(
                where, f"an indexer whose keys pool no token, or are not a multiple of {PANEL_COLUMNS} long"
            )


@dataclass(frozen=True)
class MeanIndexer(Indexer):
    """Qwen's indexer. An entry is the normed mean of its tokens' keys."""

    epsilon: float

    def stage_shapes(self) -> Shapes:
        return {
            "indexer.q_proj.weight": (self.heads * self.head_size, self.hidden),
            "indexer.k_proj.weight": (self.head_size, self.hidden),
            "indexer.q_norm.weight": (self.head_size,),
            "indexer.k_norm.weight": (self.head_size,),
        }

    def index(self, layer: Layer, x: Rows, query_input: Rows, entries: Entries) -> tuple[Rows, None]:
        name = layer.tensors.name
        queries, keys = layer.project(x, "indexer.q_proj", "indexer.k_proj")
        pooling = Pooling(norm=Vector(name("indexer.k_norm")), epsilon=self.epsilon, rope=self.rope)
        layer.graph.pool(keys, entries, pooling)
        queries = layer.graph.norm(queries, name("indexer.q_norm"), self.epsilon)
        return layer.graph.rotate(queries, self.head_size, self.rope), None


@dataclass(frozen=True)
class LatentIndexer(Indexer):
    """DeepSeek-V3.2's and GLM's indexer. Its keys have a layer norm. Where an entry has several, gates weigh them."""

    query_rank: int

    def stage_shapes(self) -> Shapes:
        shapes = _query_shapes(self, self.query_rank)
        shapes["indexer.attn_k.weight"] = (self.head_size, self.hidden)
        shapes["indexer.k_norm.weight"] = (self.head_size,)
        shapes["indexer.k_norm.bias"] = (self.head_size,)
        if self.ratio > 1:
            shapes["indexer_compressor_gate.weight"] = (self.head_size, self.hidden)
            shapes["indexer_compressor_ape.weight"] = (self.ratio, self.head_size)
        return shapes

    def index(self, layer: Layer, x: Rows, query_input: Rows, entries: Entries) -> tuple[Rows, Rows]:
        graph = layer.graph
        name = layer.tensors.name
        gate_stems = ["indexer_compressor_gate"] if self.ratio > 1 else []
        head_weights, keys, *gates = layer.project(x, "indexer.proj", "indexer.attn_k", *gate_stems)
        keys = graph.norm(keys, name("indexer.k_norm"), _LAYER_NORM_EPSILON, bias=name("indexer.k_norm", "bias"))
        place_logits = Vector(name("indexer_compressor_ape")) if gates else None
        graph.pool(graph.join([keys, *gates]), entries, Pooling(place_logits, rope=self.rope))
        (queries,) = layer.project(query_input, "indexer.attn_q_b")
        return graph.rotate(queries, self.head_size, self.rope), head_weights


@dataclass(frozen=True)
class CompressingIndexer(Indexer):
    """DeepSeek-V4's indexer. It makes entries as its attention does, and the rope turns a head's last values."""

    query_rank: int
    epsilon: float

    @property
    def _compressor(self) -> Compressor:
        return Compressor("indexer_compressor", self.hidden, self.head_size, self.ratio, self.rope, self.epsilon)

    def stage_shapes(self) -> Shapes:
        return _query_shapes(self, self.query_rank) | self._compressor.shapes()

    def index(self, layer: Layer, x: Rows, query_input: Rows, entries: Entries) -> tuple[Rows, Rows]:
        graph = layer.graph
        matrices = self._compressor.matrices(layer.tensors)
        head_weights, *pooled = graph.project(x, layer.tensors.matrix("indexer.proj"), *matrices)
        graph.pool(graph.join(pooled), entries, self._compressor.pooling(layer.tensors))
        (queries,) = layer.project(query_input, "indexer.attn_q_b")
        return graph.rotate(queries, self.head_size, self.rope, self.head_size - self.rope.size), head_weights


def _query_shapes(indexer: Indexer, query_rank: int) -> Shapes:
    return {
        "indexer.attn_q_b.weight": (indexer.heads * indexer.head_size, query_rank),
        "indexer.proj.weight": (indexer.heads, indexer.hidden),
    }


@dataclass(frozen=True)
class QueryLatent(Part):
    """An attention and its indexer make their queries of the same latent, so the stage computes it."""

    hidden: int
    query_rank: int
    epsilon: float

    def stage_shapes(self) -> Shapes:
        return {"attn_q_a.weight": (self.query_rank, self.hidden), "attn_q_a_norm.weight": (self.query_rank,)}

    def build(self, layer: Layer, x: Rows) -> Rows:
        (latent,) = layer.project(x, "attn_q_a")
        return layer.graph.norm(latent, layer.tensors.name("attn_q_a_norm"), self.epsilon)


@dataclass(frozen=True)
class SparseAttention(Branch):
    """The attention's inputs are the rows, the queries' latent if there is one, and the choices if there are any."""

    query_latent: QueryLatent | None
    chooser: Chooser | None
    attention: Module

    def run(self, layer: Layer, x: Rows) -> list[Rows]:
        inputs = [x]
        if self.query_latent:
            inputs.append(self.query_latent.build(layer, x))
        if self.chooser:
            inputs.append(self.chooser.choose(layer, x, query_input=inputs[-1]))
        return layer.run((self.attention,), *inputs)
