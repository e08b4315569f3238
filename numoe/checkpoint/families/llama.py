"""Llama, Mistral and Mixtral, which GGUF calls one architecture."""

from numoe.checkpoint.families.family import QKV_BIASES, Family

FAMILY = Family(
    "llama", ("llama", "mistral", "mixtral"), allows=(*QKV_BIASES, "attn_output.bias"), adjacent_rope_in_gguf=True
)
