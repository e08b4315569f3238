"""Granite MoE: a multiplier on the embeddings, the attention scores, each residual branch and the logits."""

from dataclasses import replace

from numoe.checkpoint.settings import unsupported
from numoe.graph.weights import Tensors
from numoe.models.families.family import BlockTensors, Family, rms_norm
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.sublayers.base import Branch, Module, Sublayer
from numoe.models.sublayers.residual import PreNorm
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding


class Granite(Family):
    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        scale = _multiplier(settings, "embedding_scale", "embedding_multiplier")
        return replace(super().embedding(settings, tensors), scale=scale)

    def sublayer(self, settings: Hyperparameters, stem: str, branch: Branch) -> Sublayer:
        scale = _multiplier(settings, "residual_scale", "residual_multiplier")
        return PreNorm(rms_norm(f"{stem}_norm", settings), branch, scale)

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
    return settings.get(gguf_key, folder_key, float, 0.0) or default


FAMILY = Granite("granitemoe", ("granitemoe",), adjacent_rope_in_gguf=True)
