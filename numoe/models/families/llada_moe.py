"""LLaDA-MoE: Qwen3-MoE with no causal mask, which fills in the masked places of a text."""

from dataclasses import replace

from numoe.checkpoint.settings import unsupported
from numoe.limits import MAX_CANVAS
from numoe.models.families.family import HEAD_NORMS, BlockTensors, Family
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Diffusion
from numoe.models.sublayers.base import Branch

_USUAL_MASK_TOKEN = 156895


class LladaMoe(Family):
    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        if settings.keys.get("attention.causal", bool, False):
            raise unsupported(settings.where, "causal attention in a diffusion model")
        return replace(self.with_options(settings.attention(layer), settings, tensors), sees_ahead=True)

    def diffusion(self, settings: Hyperparameters) -> Diffusion:
        mask_token = settings.keys.unprefixed().get("tokenizer.ggml.mask_token_id", int, _USUAL_MASK_TOKEN)
        if not 0 <= mask_token < settings.vocabulary:
            raise unsupported(settings.where, f"the mask token {mask_token}, outside its vocabulary")
        return Diffusion(MAX_CANVAS, mask_token)


FAMILY = LladaMoe("llada-moe", (), needs=HEAD_NORMS, normalises_routes=False)
