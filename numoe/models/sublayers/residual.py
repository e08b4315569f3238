"""The usual sublayers, which add what their modules make of a normed residual stream back to that stream."""

from dataclasses import dataclass
from pathlib import Path

from numoe.graph.rows import Rows
from numoe.models.sublayers.base import RESIDUAL, Layer, Module, RmsNorm, Shapes, Sublayer
from numoe.models.sublayers.feed_forward import DenseFeedForward, RoutedExperts, Router


@dataclass(frozen=True)
class PreNorm(Sublayer):
    """residual += scale * module(norm(residual))"""

    norm: RmsNorm
    module: Module
    scale: float = 1.0

    @property
    def modules(self) -> tuple[Module, ...]:
        return (self.module,)

    def shapes(self) -> Shapes:
        return self.norm.shapes()

    def build(self, layer: Layer) -> None:
        x = self.norm.build(layer, layer.values[RESIDUAL])
        _add_to_residual(layer, layer.run(self.modules, x), self.scale)


@dataclass(frozen=True)
class MixtureOfExperts(Sublayer):
    """Like `PreNorm`, with routed experts. A shared expert runs beside them, so both cost one call to each worker."""

    norm: RmsNorm
    router: Router
    routed: RoutedExperts
    shared: DenseFeedForward | None = None
    scale: float = 1.0

    @property
    def modules(self) -> tuple[Module, ...]:
        return (self.shared, self.routed) if self.shared else (self.routed,)

    def shapes(self) -> Shapes:
        return self.norm.shapes() | self.router.shapes()

    def build(self, layer: Layer) -> None:
        x = self.norm.build(layer, layer.values[RESIDUAL])
        routes = self.router.build(layer, x)
        _add_to_residual(layer, layer.run(self.modules, x, routes), self.scale)

    def check(self, where: Path) -> None:
        super().check(where)
        self.router.check(where)


def _add_to_residual(layer: Layer, partial_results: list[Rows], scale: float) -> None:
    for result in partial_results:
        layer.graph.add(layer.values[RESIDUAL], result, scale)
