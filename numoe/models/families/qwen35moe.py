"""Qwen3.5-MoE: Qwen3-Next, whose value heads GGUF puts in another order. For text alone, its rope is a plain one."""

from dataclasses import replace

from numoe.graph.parameters import RecurrentHeads
from numoe.models.families import qwen3next
from numoe.models.hyperparameters import GgufHyperparameters, Hyperparameters


class Qwen35(qwen3next.Qwen3Next):
    def recurrent_heads(self, settings: Hyperparameters) -> RecurrentHeads:
        return replace(super().recurrent_heads(settings), is_tiled=isinstance(settings, GgufHyperparameters))


FAMILY = Qwen35("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), needs=qwen3next.FAMILY.needs)
