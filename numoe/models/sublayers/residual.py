"""The usual sublayer, which adds what a branch makes of the normed residual stream back to that stream."""

from dataclasses import dataclass

from numoe.models.sublayers.base import RESIDUAL, Branch, Layer, RmsNorm, Sublayer


@dataclass(frozen=True)
class PreNorm(Sublayer):
    """residual += scale * branch(norm(residual))"""

    norm: RmsNorm
    branch: Branch
    scale: float = 1.0

    def build(self, layer: Layer) -> None:
        x = self.norm.build(layer, layer.values[RESIDUAL])
        for result in self.branch.run(layer, x):
            layer.graph.add(layer.values[RESIDUAL], result, self.scale)
