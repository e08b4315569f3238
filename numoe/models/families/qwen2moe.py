"""Qwen2-MoE: Qwen2's attention, and a shared expert that a sigmoid gates."""

from numoe.models.families.family import QKV_BIASES, SHARED_EXPERT, SHARED_EXPERT_GATE, Family

FAMILY = Family(
    "qwen2moe", ("qwen2_moe",), needs=(*SHARED_EXPERT, *SHARED_EXPERT_GATE), allows=QKV_BIASES, normalises_routes=False
)
