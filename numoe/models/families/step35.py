"""Step 3.5: sliding blocks with more heads, a gate on each head, and a SwiGLU that is limited after its SiLU."""

from dataclasses import replace
from typing import Any

from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import Activation, ActivationKind, Scoring
from numoe.models.families.family import (
    HEAD_NORMS,
    PREFERENCES,
    SHARED_EXPERT,
    BlockTensors,
    Family,
    limited,
    plus_one,
    rearrange,
)
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.rope import gguf_scaling, make_rope
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.base import Branch

_PUBLISHED_KEYS = {
    "num_key_value_heads": "num_attention_groups",
    "n_routed_experts": "moe_num_experts",
    "num_experts_per_tok": "moe_top_k",
    "routed_scaling_factor": "moe_router_scaling_factor",
}


class Step(Family):
    def usual_config(self, keys: Settings) -> dict[str, Any]:
        layer_types = keys.get("layer_types", list)
        heads = keys.get("num_attention_heads", int)
        sliding_heads = keys.section("attention_other_setting").get("num_attention_heads", int, heads)
        sliding_heads = keys.get("num_sliding_attention_heads", int, sliding_heads)
        config = keys.renamed(_PUBLISHED_KEYS)
        config["num_attention_heads"] = [
            sliding_heads if kind == "sliding_attention" else heads for kind in layer_types
        ]
        config["rms_norm_eps"] = keys.get("rms_norm_eps", float, 1e-5)
        if isinstance(keys.unchecked("rope_theta"), list):
            config |= {"rope_theta": None, "rope_scaling": None, "rope_parameters": _published_ropes(keys, layer_types)}
        return config

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        if isinstance(settings, FolderHyperparameters):
            rearrange(tensors, [name for name in tensors if "norm" in name], plus_one)

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        """A GGUF file may have divisors for a whole head, of which the full blocks use the first."""
        if isinstance(settings, FolderHyperparameters):
            rearrange(tensors, ["output_norm.weight"], plus_one)
            return
        pairs = len(_full_attention(settings, layer=0).rope.frequencies)
        divisors = tensors.get("rope_freqs.weight")
        if divisors and len(divisors.shape) == 1 and divisors.shape[0] > pairs:
            tensors["rope_freqs.weight"] = divisors.stored_columns(range(pairs))

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        settings.keys.optional("moe_every_n_layers", int)  # The tensors say which blocks have experts.
        attention = settings.attention_by_pattern(layer)
        if not attention.window and not isinstance(settings, FolderHyperparameters):
            attention = _full_attention(settings, layer)
        return replace(self.with_options(attention, settings, tensors), has_head_gates=True)

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        routed_limit = settings.of_block(settings.key("swiglu_clamp_exp", "swiglu_limits"), layer, float, 0.0)
        shared_limit = settings.of_block(settings.key("swiglu_clamp_shexp", "swiglu_limits_shared"), layer, float, 0.0)
        return limited(ActivationKind.LIMITED_SILU, routed_limit if is_routed else shared_limit)


def _full_attention(settings: Hyperparameters, layer: int) -> GroupedQueryAttention:
    """No key of a GGUF file says that full blocks rotate half as many values as the sliding ones."""
    keys = settings.keys
    attention = settings.attention(layer)
    base = keys.get("rope.freq_base", float, 10000.0)
    rope = make_rope(attention.rope.size // 2, base, False, gguf_scaling(keys), keys.where)
    return replace(attention, rope=replace(rope, divisors=attention.rope.divisors))


def _published_ropes(keys: Settings, layer_types: list[Any]) -> dict[str, Any]:
    """Published folders have a base and a fraction for each block, and name the types of block that are scaled."""
    scaling = keys.optional("rope_scaling", dict) or {}
    scaled_types = keys.optional("yarn_only_types", list) or layer_types
    fractions = keys.get("partial_rotary_factors", list, [1.0] * len(layer_types))
    ropes = {}
    for kind, base, fraction in zip(layer_types, keys.get("rope_theta", list), fractions, strict=False):
        own_scaling = scaling if kind in scaled_types else {}
        ropes[str(kind)] = own_scaling | {"rope_theta": base, "partial_rotary_factor": fraction}
    return ropes


FAMILY = Step(
    "step35",
    ("step3p5", "step3p7"),
    needs=(*HEAD_NORMS, *SHARED_EXPERT),
    allows=PREFERENCES,
    scoring=Scoring.SIGMOID,
    folder_names={
        "self_attn.g_proj": "attn_gate.weight",
        "moe.gate": "ffn_gate_inp.weight",
        "moe.router_bias": "exp_probs_b.bias",
        **{f"moe.{name}_proj": f"ffn_{name}_exps.weight" for name in ("gate", "up", "down")},
        **{f"share_expert.{name}_proj": f"ffn_{name}_shexp.weight" for name in ("gate", "up", "down")},
    },
)
