"""Qwen3: dense, with an RMS norm on each head of the queries and keys."""

from numoe.models.families.family import HEAD_NORMS, Family

FAMILY = Family("qwen3", ("qwen3",), needs=HEAD_NORMS)
