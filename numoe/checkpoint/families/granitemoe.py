"""Granite MoE: a multiplier on the embeddings, the attention scores, each residual branch and the logits."""

from dataclasses import replace

from numoe.checkpoint.config import Config
from numoe.checkpoint.families.family import Family, FolderKeys
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import refuse_any


class Granite(Family):
    def gguf_config(self, c: Config, keys: Settings) -> Config:
        # In Granite's files, this key says whether heads are rotated at all.
        refuse_any(keys.where, {"attention without rope": not keys.get("rope.scaling.finetuned", bool, True)})
        return _scaled(c, keys, "attention.scale", "embedding_scale", "residual_scale", "logit_scale")

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        names = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
        return _scaled(c, keys.model, *names)


def _scaled(c: Config, keys: Settings, attention: str, embedding: str, residual: str, logits: str) -> Config:
    """0 also means that there is none."""
    return replace(
        c,
        attention_scale=keys.optional(attention, float) or c.attention_scale,
        embedding_scale=keys.optional(embedding, float) or 1.0,
        residual_scale=keys.optional(residual, float) or 1.0,
        logit_divisor=keys.optional(logits, float) or 1.0,
    )


FAMILY = Granite("granitemoe", ("granitemoe",), adjacent_rope_in_gguf=True)
