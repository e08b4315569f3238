"""MiMo-V2-Flash: sliding blocks with sinks and KV heads of their own, and values that are narrower than keys."""

from typing import Any

from numoe.checkpoint.settings import Settings
from numoe.graph.parameters import Scoring
from numoe.models.families.family import PREFERENCES, SINKS, BlockTensors, Family, rms_norm
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.sublayers.base import Branch, Sublayer
from numoe.models.sublayers.residual import PreNorm


class MiMo(Family):
    def usual_config(self, keys: Settings) -> dict[str, Any]:
        """Published folders have a list of flags for the sliding blocks, and those blocks' settings under "swa_"."""
        config = keys.renamed({"rms_norm_eps": "layernorm_epsilon"})
        layer_types = keys.optional("layer_types", list)
        if not layer_types:
            pattern = keys.get("hybrid_layer_pattern", list)
            layer_types = ["sliding_attention" if slides else "full_attention" for slides in pattern]
            config["rope_parameters"] = {"sliding_attention": {"rope_theta": keys.get("swa_rope_theta", float)}}
        kv_heads = keys.get("num_key_value_heads", int)
        sliding_kv_heads = keys.get("swa_num_key_value_heads", int, 2 * kv_heads)
        by_block = [sliding_kv_heads if kind == "sliding_attention" else kv_heads for kind in layer_types]
        return config | {"layer_types": layer_types, "num_key_value_heads": by_block}

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        return self.with_options(settings.attention_by_pattern(layer), settings, tensors)

    def sublayer(self, settings: Hyperparameters, stem: str, branch: Branch) -> Sublayer:
        """Attention's result is linear in its values, so their scale is applied to that result."""
        value_scale = settings.get("attention.value_scale", "attention_value_scale", float, 0.0) or 1.0
        return PreNorm(rms_norm(f"{stem}_norm", settings), branch, value_scale if stem == "attn" else 1.0)


FAMILY = MiMo(
    "mimo2",
    ("mimo_v2_flash",),
    allows=(*SINKS, *PREFERENCES),
    scoring=Scoring.SIGMOID,
    folder_names={"self_attn.attention_sink_bias": "attn_sinks.weight"},
)
