"""Qwen3.5: Qwen3.5-MoE, with a dense feed-forward network."""

from numoe.models.families.family import HEAD_NORMS
from numoe.models.families.qwen35moe import Qwen35

FAMILY = Qwen35("qwen35", ("qwen3_5", "qwen3_5_text"), needs=HEAD_NORMS)
