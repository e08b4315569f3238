"""MiniMax-M2: OLMoE's norms across heads, rope on a part of each head, and sigmoid routing with preferences."""

from numoe.graph.parameters import Scoring
from numoe.models.families.family import PREFERENCES
from numoe.models.families.olmoe import Olmoe

FAMILY = Olmoe("minimax-m2", ("minimax_m2",), needs=PREFERENCES, scoring=Scoring.SIGMOID)
