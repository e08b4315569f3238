"""OLMoE: one RMS norm over all of a row's queries, and one over its keys."""

from dataclasses import replace

from numoe.models.families.family import BlockTensors, Family
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.sublayers.attention import HeadNorms
from numoe.models.sublayers.base import Module


class Olmoe(Family):
    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        return replace(settings.attention(layer), norms=HeadNorms(settings.norm_epsilon, spans_heads=True))


FAMILY = Olmoe("olmoe", ("olmoe",), normalises_routes=False)
