"""Feed-forward networks: dense ones, routed experts, and the router that chooses among those."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import SWIGLU, Activation, Routing, Scoring
from numoe.graph.rows import Rows
from numoe.graph.weights import ExpertWeights, Matrix, Vector
from numoe.models.sublayers.base import Branch, Division, Layer, LayerTensors, Module, Part, Shapes
from numoe.models.sublayers.vocabulary import Lookup
from numoe.plan import EXPERTS, Shard

_SIGMOID_GATE = Routing(top_k=1, normalise=False, scoring=Scoring.SIGMOID)


@dataclass(frozen=True)
class DenseFeedForward(Module):
    """A dense block's network, or a shared expert, which every row meets."""

    kind = "dense"

    width: int
    is_shared_expert: bool = False
    has_sigmoid_gate: bool = False  # A router with one column scales the result.
    activation: Activation = SWIGLU

    @property
    def _stems(self) -> list[str]:
        suffix = "_shexp" if self.is_shared_expert else ""
        return [f"ffn_{projection}{suffix}" for projection in self.activation.projections]

    def shapes(self) -> Shapes:
        *inward, down = self._stems
        shapes: Shapes = {f"{stem}.weight": (self.width, self.hidden) for stem in inward}
        shapes[f"{down}.weight"] = (self.hidden, self.width)
        if self.has_sigmoid_gate:
            shapes["ffn_gate_inp_shexp.weight"] = (1, self.hidden)
        return shapes

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.width, tensors.input_granule(self._stems[-1]))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        x = inputs[0]
        routes = None
        if self.has_sigmoid_gate:
            routes = graph.route(x, tensors.matrix("ffn_gate_inp_shexp"), _SIGMOID_GATE, counted_layer=None)
        weights = ExpertWeights(tuple(map(tensors.name, self._stems)), shard.slices)
        return graph.experts(x, routes, weights, self.activation, label=self.kind)


@dataclass(frozen=True)
class RoutedExperts(Module):
    """Its inputs are the rows and their routes."""

    kind = EXPERTS

    experts: int
    width: int
    has_biases: bool = False
    activation: Activation = SWIGLU

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for projection in self.activation.projections:
            matrix = (self.hidden, self.width) if projection == "down" else (self.width, self.hidden)
            shapes[f"ffn_{projection}_exps.weight"] = (self.experts, *matrix)
            if self.has_biases:
                shapes[f"ffn_{projection}_exps.bias"] = (self.experts, matrix[0])
        return shapes

    def division(self, tensors: LayerTensors) -> Division:
        return Division(self.width, tensors.input_granule("ffn_down_exps"), self.experts)

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        x, routes = inputs
        stems = [f"ffn_{projection}_exps" for projection in self.activation.projections]
        biases = tuple(tensors.name(stem, "bias") for stem in stems) if self.has_biases else ()
        weights = ExpertWeights(tuple(map(tensors.name, stems)), shard.slices, biases)
        return graph.experts(x, routes, weights, self.activation, self.kind, shard.streamed, shard.cached)


@dataclass(frozen=True)
class Router(Part):
    """It is small, so it runs on the stage."""

    hidden: int
    experts: int
    routing: Routing
    has_bias: bool = False
    has_preferences: bool = False  # They sway the choice of experts, but not the weights.
    given: str = ""  # This may name a value that has each row's experts. The router then only weighs them.

    def takes(self) -> dict[str, int]:
        return {self.given: self.routing.top_k} if self.given else {}

    def stage_shapes(self) -> Shapes:
        shapes: Shapes = {"ffn_gate_inp.weight": (self.experts, self.hidden)}
        if self.has_bias:
            shapes["ffn_gate_inp.bias"] = (self.experts,)
        if self.has_preferences:
            shapes["exp_probs_b.bias"] = (self.experts,)
        return shapes

    def build(self, layer: Layer, x: Rows) -> Rows:
        name = layer.tensors.name
        bias = Vector(name("ffn_gate_inp", "bias")) if self.has_bias else None
        preferences = Vector(name("exp_probs_b", "bias")) if self.has_preferences else None
        given = layer.values.pop(self.given) if self.given else None
        matrix = Matrix(name("ffn_gate_inp"), bias=bias)
        return layer.graph.route(x, matrix, self.routing, layer.number, preferences, given)

    def check(self, where: Path) -> None:
        groups = self.routing.groups
        used_groups = self.routing.used_groups
        top_k = self.routing.top_k
        if self.experts % groups or used_groups > groups or (groups > 1 and self.experts < 2 * groups):
            raise InputError(f"{where}: {self.experts} experts cannot be chosen from {used_groups} of {groups} groups.")
        if not top_k:
            raise InputError(f"{where}: each token is to use none of the {self.experts} experts.")
        candidates = self.experts // groups * used_groups
        if top_k > candidates:
            raise InputError(f"{where}: each token is to use {top_k} of only {candidates} experts.")


@dataclass(frozen=True)
class ExpertLookup(Lookup):
    """A table that has each token's experts in one block. The value has the table's name."""

    vocabulary: int
    top_k: int

    @property
    def width(self) -> int:
        return self.top_k

    def global_shapes(self) -> Shapes:
        return {self.name: (self.vocabulary, self.top_k)}

    def build(self, graph: GraphBuilder) -> Rows:
        return graph.embed(Matrix(self.name), scale=1.0)


@dataclass(frozen=True)
class MixtureOfExperts(Branch):
    """A shared expert runs beside the routed ones, so both cost one call to each worker."""

    router: Router
    shared: DenseFeedForward | None
    routed: RoutedExperts

    def run(self, layer: Layer, x: Rows) -> list[Rows]:
        modules = (self.shared, self.routed) if self.shared else (self.routed,)
        return layer.run(modules, x, self.router.build(layer, x))


@dataclass(frozen=True)
class LatentMixture(MixtureOfExperts):
    """The routed experts work on narrower rows than the router and the shared expert do."""

    def stage_shapes(self) -> Shapes:
        return {
            "ffn_latent_down.weight": (self.routed.hidden, self.router.hidden),
            "ffn_latent_up.weight": (self.router.hidden, self.routed.hidden),
        }

    def run(self, layer: Layer, x: Rows) -> list[Rows]:
        routes = self.router.build(layer, x)
        (latent,) = layer.project(x, "ffn_latent_down")
        mixed = layer.graph.sum(layer.run((self.routed,), latent, routes))
        (routed,) = layer.project(mixed, "ffn_latent_up")
        return [routed, *self.shared.run(layer, x)] if self.shared else [routed]
