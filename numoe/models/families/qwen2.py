"""Qwen2 and Qwen2.5: dense, with biases on the queries, keys and values."""

from numoe.models.families.family import QKV_BIASES, Family

FAMILY = Family("qwen2", ("qwen2",), needs=QKV_BIASES)
