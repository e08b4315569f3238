"""Diffusion Gemma: Gemma 4, which caches its prompt causally and then writes a canvas whose rows see each other."""

import math
from dataclasses import dataclass, replace
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.tensor import Tensor
from numoe.graph.weights import Tensors, Vector
from numoe.limits import MAX_CANVAS
from numoe.models.families import gemma4
from numoe.models.families.family import BlockTensors, columns_in
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Block, Diffusion
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.base import RESIDUAL, Layer, Module, Shapes, Sublayer
from numoe.models.sublayers.self_conditioning import GuessingOutput, SelfConditionedEmbedding, transposed_embeddings
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding

_USUAL_CANVAS_TOKENS = 256
_PROMPT_SCALE = "enc_layer_output_scale.weight"
_CANVAS_SCALE = "layer_output_scale.weight"
_SCALES = "layer_output_scales.weight"  # This is made from the two above.


@dataclass(frozen=True)
class ScalePromptAndCanvas(Sublayer):
    is_last: bool  # In the last block, only a canvas's rows come this far.

    def stage_shapes(self) -> Shapes:
        return {_SCALES: (2,)}

    def build(self, layer: Layer) -> None:
        name = layer.tensors.prefix + _SCALES
        if self.is_last:
            layer.graph.scale(layer.values[RESIDUAL], Vector(name, (range(1, 2),)))
        else:
            layer.graph.scale(layer.values[RESIDUAL], Vector(name), is_by_row=True)


class DiffusionGemma(gemma4.Gemma4):
    def usual_config(self, keys: Settings) -> dict[str, Any]:
        return {
            "enable_moe_block": bool(keys.optional("num_experts", int)),
            "attention_k_eq_v": True,
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
        }

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        super().arrange_block(settings, layer, tensors)
        names = (_PROMPT_SCALE, _CANVAS_SCALE)
        if all(name in tensors and tensors[name].shape == (1,) for name in names):
            tensors[_SCALES] = recipes.joined_vectors([tensors.pop(name) for name in names])

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        embeddings = tensors.get("token_embd.weight")
        if embeddings and len(embeddings.shape) == 2:
            for name, tokens in transposed_embeddings(embeddings.columns).items():
                tensors[name] = recipes.transposed_table(embeddings, tokens)

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        width = columns_in(tensors, "self_cond_up")
        plain = super().embedding(settings, tensors)
        return SelfConditionedEmbedding(**vars(plain), width=width, epsilon=settings.norm_epsilon)

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        *sublayers, _ = super().block(settings, layer, tensors)
        return (*sublayers, ScalePromptAndCanvas(is_last=layer == settings.layers - 1))

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        settings.keys.optional("attention.causal", bool)  # Only the canvas is not causal, whatever this says.
        attention = super().attention(settings, layer, tensors)
        assert isinstance(attention, GroupedQueryAttention)
        return replace(attention, sees_ahead=True)

    def output(self, settings: Hyperparameters, is_tied: bool) -> OutputLayer:
        plain = super().output(settings, is_tied)
        return GuessingOutput(**vars(plain), embedding_scale=math.sqrt(max(1, settings.hidden)))

    def diffusion(self, settings: Hyperparameters) -> Diffusion:
        key = settings.key("diffusion.canvas_length", "canvas_length")
        default = settings.keys.unprefixed().get(key, int, _USUAL_CANVAS_TOKENS)
        length = settings.keys.get(key, int, default)
        if not 1 <= length <= MAX_CANVAS:
            raise unsupported(settings.where, f"a canvas of {length} tokens, and not 1 to {MAX_CANVAS}")
        return Diffusion(length)


FAMILY = DiffusionGemma(
    "diffusion-gemma",
    ("diffusion_gemma",),
    folder_names={**gemma4.FAMILY.folder_names, "encoder_layer_scalar": _PROMPT_SCALE},
)
