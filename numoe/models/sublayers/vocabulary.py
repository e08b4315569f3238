"""The two ends of a model: from tokens to rows, and from rows to tokens. A shard has a slice of the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows
from numoe.limits import PANEL_COLUMNS
from numoe.models.sublayers.base import RESIDUAL, Division, Layer, LayerTensors, Module, Part, Reader, Shapes, Sublayer
from numoe.plan import EMBEDDINGS, OUTPUT, Shard


@dataclass(frozen=True)
class Lookup(Part, ABC):
    """A block's input that follows from the tokens. It is made beside the embeddings, and passed on."""

    name: str

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def build(self, graph: GraphBuilder) -> Rows: ...


@dataclass(frozen=True)
class TokenEmbedding(Module):
    """Its result is each token's embedding, and then the lookups' values. With lookups, it is not divided."""

    kind = EMBEDDINGS

    vocabulary: int
    scale: float = 1.0
    streams: int = 1  # The residual stream starts as so many copies.
    lookups: tuple[Lookup, ...] = ()
    picture_values: tuple[str, ...] = ()  # With pictures, these name what an encoder gives: RESIDUAL, and any others.

    def shapes(self) -> Shapes:
        return {"token_embd.weight": (self.vocabulary, self.hidden)}

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.vocabulary, self.vocabulary if self.lookups else PANEL_COLUMNS)

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        embedded = graph.embed(tensors.matrix("token_embd", shard.slices[0]), self.scale)
        return graph.join([embedded, *(lookup.build(graph) for lookup in self.lookups)])

    def result_width(self, shard: Shard) -> int:
        return self.hidden + sum(lookup.width for lookup in self.lookups)

    def values_in(self, graph: GraphBuilder, result: Rows) -> dict[str, Rows]:
        embedded, *looked_up = graph.split(result, [self.hidden, *(lookup.width for lookup in self.lookups)])
        values = {lookup.name: rows for lookup, rows in zip(self.lookups, looked_up, strict=True)}
        for index, name in enumerate(self.picture_values):
            if name == RESIDUAL:
                graph.insert_given(embedded)
            else:
                values[name] = graph.given_values(self.hidden, at=index * self.hidden)
        return {RESIDUAL: graph.join([embedded] * self.streams), **values}


@dataclass(frozen=True)
class OutputProjection(Module):
    """The shards' results are joined, and not summed."""

    kind = OUTPUT

    vocabulary: int
    is_tied: bool  # It uses the embeddings' table.

    @property
    def _stem(self) -> str:
        return "token_embd" if self.is_tied else "output"

    def shapes(self) -> Shapes:
        return {f"{self._stem}.weight": (self.vocabulary, self.hidden)}

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.vocabulary, PANEL_COLUMNS)

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        return graph.project(inputs[0], tensors.matrix(self._stem, shard.slices[0]))[0]

    def result_width(self, shard: Shard) -> int:
        return shard.size


@dataclass(frozen=True)
class OutputLayer(Sublayer):
    """Turns the residual stream into logits, and samples from them."""

    reader: Reader
    projection: OutputProjection
    logit_divisor: float = 1.0

    def build(self, layer: Layer) -> None:
        x = self.reader.build(layer, layer.values.pop(RESIDUAL))
        logits = layer.graph.join(self.projection.run(layer, x))
        layer.graph.return_states(x)
        layer.graph.sample(logits, 1 / self.logit_divisor)
