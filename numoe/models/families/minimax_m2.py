"""MiniMax-M2: OLMoE's norms across heads, rope on a part of each head, and sigmoid routing with preferences."""

from dataclasses import replace

from numoe.graph.parameters import Routing
from numoe.models.families.family import PREFERENCES
from numoe.models.families.olmoe import Olmoe
from numoe.models.hyperparameters import Hyperparameters


class MiniMax(Olmoe):
    def routing(self, settings: Hyperparameters) -> Routing:
        return replace(super().routing(settings), is_sigmoid=True)


FAMILY = MiniMax("minimax-m2", ("minimax_m2",), needs=PREFERENCES)
