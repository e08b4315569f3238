"""Llama, Mistral and Mixtral, which GGUF calls one architecture."""

from numoe.models.families.family import OUTPUT_BIAS, QKV_BIASES, Family

FAMILY = Family(
    "llama",
    ("llama", "mistral", "mixtral", "idefics3", "smolvlm"),
    allows=(*QKV_BIASES, *OUTPUT_BIAS),
    adjacent_rope_in_gguf=True,
)
