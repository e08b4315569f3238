"""gpt-oss: biases everywhere, attention sinks, a sliding window in every other block, and a clamped SwiGLU."""

from dataclasses import replace

from numoe.checkpoint import recipes
from numoe.checkpoint.weight_types import FLOATS
from numoe.errors import InputError
from numoe.graph.parameters import Activation, ActivationKind
from numoe.models.families.family import (
    EXPERT_BIASES,
    OUTPUT_BIAS,
    QKV_BIASES,
    ROUTER_BIAS,
    SINKS,
    BlockTensors,
    Family,
    take,
)
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.rope import gguf_scaling, make_rope
from numoe.models.sublayers.base import Module


class GptOss(Family):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """In a folder, gate and up take turns, column by column, and experts that are floats lie transposed."""
        if not isinstance(settings, FolderHyperparameters):
            return
        for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
            if name in tensors and tensors[name].type in FLOATS and len(tensors[name].shape) == 3:
                tensors[name] = recipes.transposed(tensors[name])
        columns = 2 * settings.expert_width()
        fused = take(tensors, "ffn_gate_up_exps.weight", (settings.experts, columns, settings.hidden))
        biases = take(tensors, "ffn_gate_up_exps.bias", (settings.experts, columns))
        if fused and biases:
            for first, stem in enumerate(("ffn_gate_exps", "ffn_up_exps")):
                tensors[f"{stem}.weight"] = recipes.some_columns(fused, [range(first, columns, 2)])
                tensors[f"{stem}.bias"] = recipes.every_other(biases, first)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        attention = self.with_options(settings.attention(layer), settings, tensors)
        if isinstance(settings, FolderHyperparameters):
            return attention
        keys = settings.keys
        # No key says that the model was trained on a YaRN ramp between fractions of pairs.
        scaling = replace(gguf_scaling(keys), rounds=False)
        rope = make_rope(attention.rope.size, keys.get("rope.freq_base", float), False, scaling, keys.where)
        window = keys.get("attention.sliding_window", int)
        if not window:
            raise InputError(f"{keys.where} has blocks with a sliding window, but does not say its length.")
        slides = layer % 2 == 0
        return replace(attention, rope=replace(rope, divisors=attention.rope.divisors), window=window if slides else 0)

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        limit = settings.keys.get("swiglu_limit", float, 7.0)
        return Activation(ActivationKind.CLAMPED_SWIGLU, limit, slope=settings.keys.get("swiglu_alpha", float, 1.702))


FAMILY = GptOss("gpt-oss", ("gpt_oss",), needs=(*QKV_BIASES, *OUTPUT_BIAS, *SINKS, *ROUTER_BIAS, *EXPERT_BIASES))
