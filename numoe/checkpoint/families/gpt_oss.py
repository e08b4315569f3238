"""gpt-oss: biases everywhere, attention sinks, a sliding window in every other block, and a clamped SwiGLU."""

from dataclasses import replace

from numoe.checkpoint import recipes
from numoe.checkpoint.config import Clamp, Config
from numoe.checkpoint.families.family import QKV_BIASES, Block, Family, FolderKeys, take
from numoe.checkpoint.rope import gguf_scaling, make_rope
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.weight_types import FLOATS

_CLAMP = Clamp(limit=7.0, slope=1.702)


class GptOss(Family):
    def gguf_config(self, c: Config, keys: Settings) -> Config:
        """No key says that the model was trained on a YaRN ramp between fractions of pairs."""
        scaling, base = replace(gguf_scaling(keys), rounds=False), keys.get("rope.freq_base", float)
        return replace(
            c,
            rope=make_rope(c.rope.size, base, False, scaling, keys.where),
            window=keys.get("attention.sliding_window", int),
            windowed=frozenset(range(0, c.layers, 2)),
            clamp=_CLAMP,
        )

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        limit = keys.model.get("swiglu_limit", float, _CLAMP.limit)
        return replace(c, clamp=Clamp(limit, keys.model.get("swiglu_alpha", float, _CLAMP.slope)))

    def folder_block(self, block: Block, c: Config) -> None:
        """Gate and up take turns, column by column. Experts that are floats lie transposed."""
        for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
            if name in block and block[name].type in FLOATS and len(block[name].shape) == 3:
                block[name] = recipes.transposed(block[name])
        fused = take(block, "ffn_gate_up_exps.weight", c.experts, 2 * c.expert_width, c.hidden)
        biases = take(block, "ffn_gate_up_exps.bias", c.experts, 2 * c.expert_width)
        for first, part in enumerate(("gate", "up")):
            if fused and biases:
                block[f"ffn_{part}_exps.weight"] = recipes.some_columns(fused, [range(first, 2 * c.expert_width, 2)])
                block[f"ffn_{part}_exps.bias"] = recipes.every_other(biases, first)


_BIASES = [f"{stem}.bias" for stem in ("attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")]
FAMILY = GptOss("gpt-oss", ("gpt_oss",), needs=(*QKV_BIASES, *_BIASES, "attn_sinks.weight"))
