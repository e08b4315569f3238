"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, routing by groups, and shared experts."""

from dataclasses import replace

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings
from numoe.graph.parameters import Rope, Routing, Scoring
from numoe.models.bounds import bounded, check_bounds
from numoe.models.families.family import PREFERENCES, SHARED_EXPERT, BlockTensors, Family, columns_in, take
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.rope import gguf_scaling, yarn_growth
from numoe.models.sublayers.base import Branch
from numoe.models.sublayers.latent_attention import LatentAttention


class DeepSeek(Family):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """Older files have one matrix that makes keys and values. Its key part is transposed, to meet the queries."""
        attention = self.latent_attention(settings, layer, tensors)
        check_bounds(attention, settings.where)
        attention.check(settings.where)
        sizes = (attention.unrotated_size, attention.value_size)
        fused = take(tensors, "attn_kv_b.weight", (attention.heads * sum(sizes), attention.rank))
        if "attn_k_b.weight" in tensors:
            for name in tensors.keys() & {"attn_k_b.weight", "attn_v_b.weight"}:
                tensors[name] = recipes.flattened(tensors[name])
        elif fused:
            key_columns, value_columns = recipes.columns_by_heads(fused, sizes)
            to_keys = recipes.some_columns(fused, key_columns)
            tensors["attn_k_b.weight"] = recipes.transposed_heads(to_keys, attention.heads)
            tensors["attn_v_b.weight"] = recipes.some_columns(fused, value_columns)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        return self.latent_attention(settings, layer, tensors)

    def latent_attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> LatentAttention:
        """YaRN's growth is applied to whole scores here, and not just to the part of a head that is rotated."""
        keys = settings.keys
        plain = settings.attention(layer)
        if isinstance(settings, FolderHyperparameters):
            rope = replace(plain.rope, adjacent=keys.get("rope_interleave", bool, True))
            if not keys.get("qk_rope_head_dim", int):
                rope = Rope()
            head_size = keys.get("qk_nope_head_dim", int) + rope.size
            value_size = keys.get("v_head_dim", int)
            rank = keys.get("kv_lora_rank", int)
            factor = settings.rope_keys.get("factor", float, 1.0)
            growth = yarn_growth(factor, settings.rope_keys.get("mscale_all_dim", float, 0.0))
        else:
            rope = replace(plain.rope, magnitude=1.0)
            head_size = _gguf_length(keys, "key")
            value_size = _gguf_length(keys, "value")
            rank = keys.get("attention.kv_lora_rank", int)
            weight = 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)
            growth = yarn_growth(gguf_scaling(keys).factor, weight)
        return LatentAttention(
            settings.hidden,
            plain.heads,
            head_size,
            value_size,
            rank,
            rope,
            scale=growth * growth * bounded("head_size", head_size, keys.where) ** -0.5,
            epsilon=settings.norm_epsilon,
            query_rank=columns_in(tensors, "attn_q_a"),
        )

    def routing(self, settings: Hyperparameters) -> Routing:
        if not isinstance(settings, FolderHyperparameters):
            return super().routing(settings)
        keys = settings.keys
        is_v2 = keys.get("model_type", str) == "deepseek_v2"
        routing = settings.routing(normalises=not is_v2, scoring=Scoring.SOFTMAX if is_v2 else Scoring.SIGMOID)
        if is_v2 and keys.get("topk_method", str, "greedy") == "greedy":
            return replace(routing, groups=1, used_groups=1)
        return routing


def _gguf_length(keys: Settings, of: str) -> int:
    """In newer files, the plain key has the length in the cache."""
    return keys.optional(f"attention.{of}_length_mla", int) or keys.get(f"attention.{of}_length", int)


FAMILY = DeepSeek(
    "deepseek2",
    ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"),
    needs=SHARED_EXPERT,
    allows=PREFERENCES,
    adjacent_rope_in_gguf=True,
    normalises_routes=False,
)
