"""Sublayers for several residual streams, which lie side by side in a row and start as copies of the embedding."""

from dataclasses import dataclass
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Vector
from numoe.limits import PANEL_COLUMNS
from numoe.models.sublayers.base import RESIDUAL, Branch, Layer, Part, Reader, RmsNorm, Shapes, Sublayer


@dataclass(frozen=True)
class Streams(Part):
    streams: int
    hidden: int
    epsilon: float  # This is for their norms.

    @property
    def width(self) -> int:
        return self.streams * self.hidden

    def norm_each(self, layer: Layer, x: Rows, stem: str) -> Rows:
        return layer.graph.norm_groups(x, self.hidden, self.epsilon, Vector(layer.tensors.name(stem)))

    def check(self, where: Path) -> None:
        if self.hidden % PANEL_COLUMNS:
            raise unsupported(where, f"residual streams that are not a multiple of {PANEL_COLUMNS} long")


@dataclass(frozen=True)
class MeanOfStreams(Reader):
    streams: Streams
    norm: RmsNorm

    def build(self, layer: Layer, x: Rows) -> Rows:
        return self.norm.build(layer, layer.graph.merge_streams(x, self.streams.streams))


@dataclass(frozen=True)
class StreamWeigher(Reader):
    """DeepSeek's reader. One matrix makes `gate_count` gates from all streams. The first gates weigh the streams."""

    stem: str
    streams: Streams
    gate_count: int
    floor: float  # Each weight, and each sum of Sinkhorn's method, gains this much.
    norm: RmsNorm

    def stage_shapes(self) -> Shapes:
        return {
            f"{self.stem}_fn.weight": (self.gate_count, self.streams.width),
            f"{self.stem}_base.weight": (self.gate_count,),
        }

    def gates(self, layer: Layer, x: Rows) -> Rows:
        name = layer.tensors.name
        normed = layer.graph.norm_groups(x, x.width, self.streams.epsilon)
        return layer.graph.project(normed, Matrix(name(f"{self.stem}_fn"), bias=Vector(name(f"{self.stem}_base"))))[0]

    def weigh(self, layer: Layer, x: Rows, gates: Rows) -> Rows:
        return self.norm.build(layer, layer.graph.merge_streams(x, self.streams.streams, gates, self.floor))

    def build(self, layer: Layer, x: Rows) -> Rows:
        return self.weigh(layer, x, self.gates(layer, x))


@dataclass(frozen=True)
class MixedStreams(Sublayer):
    """DeepSeek's hyper-connection. The weigher's other gates say how the streams mix, and what each gains."""

    weigher: StreamWeigher
    branch: Branch
    iterations: int

    def build(self, layer: Layer) -> None:
        residual = layer.values[RESIDUAL]
        gates = self.weigher.gates(layer, residual)
        result = layer.graph.sum(self.branch.run(layer, self.weigher.weigh(layer, residual, gates)))
        gates_at = self.weigher.streams.streams
        layer.graph.update_streams(residual, result, gates, gates_at, self.iterations, self.weigher.floor)


@dataclass(frozen=True)
class StreamGater(Reader):
    """Qwen's reader. Each value of the normed streams has a gate, which comes through a small bottleneck.

    Everything that reads the normed streams divides them by their number, so the norm's weight has that factor.
    """

    stem: str
    streams: Streams
    bottleneck: int

    def stage_shapes(self) -> Shapes:
        width = self.streams.width
        return {
            f"{self.stem}_norm.weight": (width,),
            f"{self.stem}_down.weight": (self.bottleneck, width),
            f"{self.stem}_up.weight": (width, self.bottleneck),
        }

    def read(self, layer: Layer, x: Rows, *stems: str) -> tuple[Rows, ...]:
        """Returns the merged streams, and then the products of the normed streams with these other matrices."""
        normed = self.streams.norm_each(layer, x, f"{self.stem}_norm")
        narrow, *others = layer.project(normed, f"{self.stem}_down", *stems)
        layer.graph.gate(narrow, narrow, is_silu=False)
        (gates,) = layer.project(narrow, f"{self.stem}_up")
        return layer.graph.merge_streams(normed, self.streams.streams, gates), *others

    def build(self, layer: Layer, x: Rows) -> Rows:
        return self.read(layer, x)[0]


@dataclass(frozen=True)
class GatedStreams(Sublayer):
    """Qwen's hyper-connection. Each stream gains the branch's result, times a gate of its own."""

    gater: StreamGater
    branch: Branch

    def stage_shapes(self) -> Shapes:
        streams = self.gater.streams
        return {f"{self.gater.stem}_inject.weight": (streams.streams, streams.width)}

    def build(self, layer: Layer) -> None:
        residual = layer.values[RESIDUAL]
        x, gates = self.gater.read(layer, residual, f"{self.gater.stem}_inject")
        layer.graph.update_streams(residual, layer.graph.sum(self.branch.run(layer, x)), gates)
