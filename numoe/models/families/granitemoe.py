"""Granite MoE: a multiplier on the embeddings, the attention scores, each residual branch and the logits."""

from dataclasses import replace

from numoe.checkpoint.settings import unsupported
from numoe.models.families.family import BlockTensors, Family, rms_norm
from numoe.models.hyperparameters import GgufHyperparameters, Hyperparameters
from numoe.models.model import Block
from numoe.models.sublayers.base import Module
from numoe.models.sublayers.residual import PreNorm
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding


class Granite(Family):
    def embedding(self, settings: Hyperparameters) -> TokenEmbedding:
        scale = _multiplier(settings, "embedding_scale", "embedding_multiplier")
        return replace(super().embedding(settings), scale=scale)

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        scale = _multiplier(settings, "residual_scale", "residual_multiplier")
        attention = PreNorm(rms_norm("attn_norm", settings), self.attention(settings, layer, tensors), scale)
        return attention, replace(self.feed_forward(settings, tensors), scale=scale)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        # In Granite's GGUF files, this key says whether heads are rotated at all.
        if not settings.keys.get("rope.scaling.finetuned", bool, True):
            raise unsupported(settings.where, "attention without rope")
        plain = settings.attention(layer)
        return replace(plain, scale=_multiplier(settings, "attention.scale", "attention_multiplier", plain.scale))

    def output(self, settings: Hyperparameters, is_tied: bool) -> OutputLayer:
        divisor = _multiplier(settings, "logit_scale", "logits_scaling")
        return replace(super().output(settings, is_tied), logit_divisor=divisor)


def _multiplier(settings: Hyperparameters, gguf_key: str, folder_key: str, default: float = 1.0) -> float:
    """A multiplier of 0 means that there is none."""
    key = gguf_key if isinstance(settings, GgufHyperparameters) else folder_key
    return settings.keys.optional(key, float) or default


FAMILY = Granite("granitemoe", ("granitemoe",), adjacent_rope_in_gguf=True)
