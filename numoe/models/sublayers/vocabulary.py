"""The two ends of a model: from tokens to rows, and from rows to tokens. A shard has a slice of the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from numoe.graph.builder import WHOLE, GraphBuilder
from numoe.graph.rows import Rows
from numoe.limits import PANEL_COLUMNS
from numoe.models.sublayers.base import RESIDUAL, Division, Layer, LayerTensors, Module, RmsNorm, Shapes, Sublayer
from numoe.plan import EMBEDDINGS, OUTPUT, Shard


@dataclass(frozen=True)
class TokenEmbedding(Module):
    kind = EMBEDDINGS

    vocabulary: int
    scale: float = 1.0

    def shapes(self) -> Shapes:
        return {"token_embd.weight": (self.vocabulary, self.hidden)}

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.vocabulary, PANEL_COLUMNS)

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        return graph.embed(tensors.matrix("token_embd", shard.slices[0]), self.scale)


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
    """It uses up the residual stream, and samples."""

    norm: RmsNorm
    projection: OutputProjection
    logit_divisor: float = 1.0

    @property
    def modules(self) -> tuple[Module, ...]:
        return (self.projection,)

    def shapes(self) -> Shapes:
        return self.norm.shapes()

    def build(self, layer: Layer) -> None:
        x = self.norm.build(layer, layer.values.pop(RESIDUAL))
        slices = layer.run(self.modules, x)
        logits = slices[0]
        if len(slices) > 1:
            logits = layer.graph.splice([(rows, WHOLE) for rows in slices])
        layer.graph.sample(logits, 1 / self.logit_divisor)
