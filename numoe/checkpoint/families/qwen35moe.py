"""Qwen3.5-MoE: Qwen3-Next, whose value heads GGUF puts in another order. For text alone, its rope is a plain one."""

from dataclasses import replace

from numoe.checkpoint.config import Config
from numoe.checkpoint.families.qwen3next import NEEDS, Qwen3Next
from numoe.checkpoint.settings import Settings


class Qwen35(Qwen3Next):
    def gguf_config(self, c: Config, keys: Settings) -> Config:
        c = super().gguf_config(c, keys)
        return replace(c, delta=c.delta and replace(c.delta, is_tiled=True))


FAMILY = Qwen35("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), needs=NEEDS)
