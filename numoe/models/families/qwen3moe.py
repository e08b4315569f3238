"""Qwen3-MoE: Qwen3's attention, and routed experts."""

from numoe.models.families.family import HEAD_NORMS, Family

FAMILY = Family("qwen3moe", ("qwen3_moe",), needs=HEAD_NORMS)
