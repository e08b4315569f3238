"""Qwen3-Next: gated delta-net blocks between gated attention, and Qwen2-MoE's shared expert."""

from dataclasses import replace
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.config import Config, Delta
from numoe.checkpoint.families.family import GATED_SHARED_EXPERT, HEAD_NORMS, Block, Family, FolderKeys, take
from numoe.checkpoint.model import Tensor
from numoe.checkpoint.settings import Settings


class Qwen3Next(Family):
    def gguf_config(self, c: Config, keys: Settings) -> Config:
        sizes = [
            keys.get(f"ssm.{name}", int) for name in ("group_count", "time_step_rank", "state_size", "conv_kernel")
        ]
        return replace(c, gates_attention=True, delta=Delta(sizes[0], sizes[1], sizes[2], sizes[3]))

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "conv_kernel_dim")
        sizes = [keys.model.get(f"linear_{name}", int) for name in names]
        return replace(c, gates_attention=True, delta=Delta(sizes[0], sizes[1], sizes[2], sizes[3]))

    def gguf_block(self, block: Block, c: Config) -> None:
        """A fused matrix has all the parts of one key head, and then those of the next."""
        assert c.delta
        heads, size, group = c.delta.key_heads, c.delta.head_size, c.delta.value_heads // c.delta.key_heads
        parts_in = ("attn_qkv.weight", "attn_gate.weight")
        if fused := take(block, "ssm_in.weight", heads * (2 + 2 * group) * size, c.hidden, unless=parts_in):
            queries, keys, values, gates = recipes.by_heads(fused, (size, size, group * size, group * size))
            block["attn_qkv.weight"] = recipes.some_columns(fused, queries + keys + values)
            block["attn_gate.weight"] = recipes.some_columns(fused, gates)
        parts_ba = ("ssm_beta.weight", "ssm_alpha.weight")
        if fused := take(block, "ssm_ba.weight", 2 * heads * group, c.hidden, unless=parts_ba):
            parts = (recipes.some_columns(fused, runs) for runs in recipes.by_heads(fused, (group, group)))
            block["ssm_beta.weight"], block["ssm_alpha.weight"] = parts

    def folder_block(self, block: Block, c: Config) -> None:
        self.gguf_block(block, c)
        for name in block.keys() & {"attn_norm.weight", "ffn_norm.weight", *HEAD_NORMS}:
            block[name] = self.folder_norm(block[name])
        if "ssm_a.weight" in block:
            block["ssm_a.weight"] = recipes.mapped(block["ssm_a.weight"], _from_logarithm)

    def folder_norm(self, weight: Tensor) -> Tensor:
        return recipes.mapped(weight, lambda values: values + 1)


def _from_logarithm(values: Any) -> Any:
    import numpy as np

    return -np.exp(values)


NEEDS = (*HEAD_NORMS, *GATED_SHARED_EXPERT)
FAMILY = Qwen3Next("qwen3next", ("qwen3_next",), needs=NEEDS)
