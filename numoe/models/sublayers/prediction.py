"""The ends of multi-token prediction.

A predictor is a model of one block. Its row at a position reads that position's token, and the served model's last
hidden state at the position before. It drafts the next token, and its own state stands in for the served model's until
that model has caught up. With one residual stream, a hidden state is that stream, normed as for the output layer. With
several streams, a hidden state is all of them, without a norm.
"""

from dataclasses import dataclass

from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows
from numoe.graph.weights import Vector
from numoe.models.sublayers.base import RESIDUAL, CacheKind, Layer, Shapes, Sublayer
from numoe.models.sublayers.streams import Streams
from numoe.models.sublayers.vocabulary import Lookup

HIDDEN_STATES = "hidden states"
_OUTPUT_NORM = "output_norm.weight"


@dataclass(frozen=True)
class KeepStates(Sublayer):
    """This ends the last block of both models. The served model keeps a state for every row, as in a cache."""

    streams: Streams
    is_for_every_row: bool

    def cache(self) -> CacheKind | None:
        return "pages" if self.is_for_every_row else None

    def global_shapes(self) -> Shapes:
        return {_OUTPUT_NORM: (self.streams.hidden,)} if self.streams.streams == 1 else {}

    def build(self, layer: Layer) -> None:
        states = layer.values[RESIDUAL]
        if self.streams.streams == 1:
            states = layer.graph.norm(states, _OUTPUT_NORM, self.streams.epsilon)
        layer.graph.keep_states(states)


@dataclass(frozen=True)
class StatesLookup(Lookup):
    streams: Streams

    @property
    def width(self) -> int:
        return self.streams.width

    def build(self, graph: GraphBuilder) -> Rows:
        return graph.recall_states(self.width)


@dataclass(frozen=True)
class JoinStates(Sublayer):
    """This begins a predictor's block. One matrix makes each stream from the token and that stream's state."""

    streams: Streams
    norm_size: int  # The streams may share the weights of their norm.

    def takes(self) -> dict[str, int]:
        return {HIDDEN_STATES: self.streams.width}

    def stage_shapes(self) -> Shapes:
        hidden = self.streams.hidden
        return {
            "nextn.enorm.weight": (hidden,),
            "nextn.hnorm.weight": (self.norm_size,),
            "nextn.eh_proj.weight": (hidden, 2 * hidden),
        }

    def build(self, layer: Layer) -> None:
        graph = layer.graph
        name = layer.tensors.name
        hidden = self.streams.hidden
        epsilon = self.streams.epsilon
        embedded = graph.splice([(layer.values[RESIDUAL], slice(hidden))])
        embedded = graph.norm(embedded, name("nextn.enorm"), epsilon)
        states = graph.norm_groups(layer.values.pop(HIDDEN_STATES), hidden, epsilon, Vector(name("nextn.hnorm")))
        joined = [graph.join([embedded, state]) for state in graph.split(states, [hidden] * self.streams.streams)]
        layer.values[RESIDUAL] = graph.join([layer.project(rows, "nextn.eh_proj")[0] for rows in joined])
