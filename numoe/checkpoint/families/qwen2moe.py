"""Qwen2-MoE: Qwen2's attention, and a shared expert that a sigmoid gates."""

from numoe.checkpoint.families.family import GATED_SHARED_EXPERT, QKV_BIASES, Family

FAMILY = Family("qwen2moe", ("qwen2_moe",), needs=GATED_SHARED_EXPERT, allows=QKV_BIASES, normalises_routes=False)
