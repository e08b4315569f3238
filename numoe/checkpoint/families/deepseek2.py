"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, routing by groups, and shared experts."""

from dataclasses import replace

from numoe.checkpoint import recipes
from numoe.checkpoint.config import Config, Latent
from numoe.checkpoint.families.family import SHARED_EXPERT, Block, Family, FolderKeys, take
from numoe.checkpoint.rope import gguf_scaling, yarn_growth
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import bounded, unsupported


class DeepSeek(Family):
    """YaRN's growth is applied to whole scores here, and not just to the part of a head that turns."""

    def gguf_config(self, c: Config, keys: Settings) -> Config:
        def length(of: str) -> int:
            return keys.optional(f"attention.{of}_length_mla", int) or keys.get(f"attention.{of}_length", int)

        weight = 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)
        latent = Latent(keys.get("attention.kv_lora_rank", int), length("value"))
        c = replace(c, rope=replace(c.rope, magnitude=1.0))
        return _with_latent(c, keys, latent, length("key"), yarn_growth(gguf_scaling(keys).factor, weight))

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        model, is_v2 = keys.model, keys.model.get("model_type", str) == "deepseek_v2"
        if (scoring := model.get("scoring_func", str, "softmax" if is_v2 else "sigmoid")) not in ("softmax", "sigmoid"):
            raise unsupported(model.where, f"the scoring function {scoring!r:.40}")
        routing = replace(
            c.routing, is_sigmoid=scoring == "sigmoid", normalise=model.get("norm_topk_prob", bool, not is_v2)
        )
        if is_v2 and model.get("topk_method", str, "greedy") == "greedy":
            routing = replace(routing, groups=1, used_groups=1)
        c = replace(c, routing=routing, rope=replace(c.rope, adjacent=model.get("rope_interleave", bool, True)))
        latent = Latent(model.get("kv_lora_rank", int), model.get("v_head_dim", int))
        growth = yarn_growth(keys.rope.get("factor", float, 1.0), keys.rope.get("mscale_all_dim", float, 0.0))
        return _with_latent(c, model, latent, model.get("qk_nope_head_dim", int) + c.rope.size, growth)

    def gguf_block(self, block: Block, c: Config) -> None:
        """Older files have one matrix that makes keys and values. Its key part is turned round, to meet the queries."""
        assert c.latent
        sizes = (c.head_size - c.rope.size, c.latent.value_size)
        both = take(block, "attn_kv_b.weight", c.heads * sum(sizes), c.latent.rank)
        if "attn_k_b.weight" in block:
            block |= {n: block[n].as_matrix() for n in ("attn_k_b.weight", "attn_v_b.weight") if n in block}
        elif both:
            keys, values = (recipes.some_columns(both, runs) for runs in recipes.by_heads(both, sizes))
            block |= {"attn_k_b.weight": recipes.transposed_heads(keys, c.heads), "attn_v_b.weight": values}


def _with_latent(c: Config, keys: Settings, latent: Latent, head_size: int, growth: float) -> Config:
    scale = growth * growth * bounded("head_size", head_size, keys.where) ** -0.5
    return replace(c, latent=latent, kv_heads=1, head_size=head_size, attention_scale=scale)


FAMILY = DeepSeek(
    "deepseek2",
    ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"),
    needs=SHARED_EXPERT,
    allows=("exp_probs_b.bias",),
    adjacent_rope_in_gguf=True,
    normalises_routes=False,
)
