"""Qwen3-Next: gated delta-net blocks between gated attention, and Qwen2-MoE's shared expert."""

from dataclasses import replace
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import Delta
from numoe.models.bounds import check_bounds
from numoe.models.families.family import HEAD_NORMS, SHARED_EXPERT, SHARED_EXPERT_GATE, BlockTensors, Family, take
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.sublayers.base import Module
from numoe.models.sublayers.delta_net import GatedDeltaNet

# Each has the keys of Delta's sizes, in their order.
_GGUF_KEYS = ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.conv_kernel")
_FOLDER_KEYS = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_conv_kernel_dim")


class Qwen3Next(Family):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        _unfuse_projections(tensors, self.delta(settings), settings.hidden)
        if not isinstance(settings, FolderHyperparameters):
            return
        for name in tensors.keys() & {"attn_norm.weight", "ffn_norm.weight", *HEAD_NORMS}:
            tensors[name] = _plus_one(tensors[name])
        if "ssm_a.weight" in tensors:
            tensors["ssm_a.weight"] = recipes.mapped(tensors["ssm_a.weight"], _rates_from_logarithms)

    def arrange_output_norm(self, settings: Hyperparameters, weight: Tensor) -> Tensor:
        return _plus_one(weight) if isinstance(settings, FolderHyperparameters) else weight

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        # Both are read in every block, so that no key is left unread in a model that has only one of them.
        attention = replace(self.grouped_query_attention(settings, layer, tensors), is_gated=True)
        delta_net = GatedDeltaNet(settings.hidden, self.delta(settings), settings.norm_epsilon)
        return delta_net if "ssm_out.weight" in tensors else attention

    def delta(self, settings: Hyperparameters) -> Delta:
        names = _FOLDER_KEYS if isinstance(settings, FolderHyperparameters) else _GGUF_KEYS
        key_heads, value_heads, head_size, taps = (settings.keys.get(name, int) for name in names)
        delta = Delta(key_heads, value_heads, head_size, taps)
        check_bounds(delta, settings.where)
        return delta


def _unfuse_projections(tensors: BlockTensors, delta: Delta, hidden: int) -> None:
    """A fused matrix has all the projections of one key head, and then those of the next."""
    size = delta.head_size
    group = delta.value_heads // delta.key_heads

    sizes = (size, size, group * size, group * size)
    replaced = ("attn_qkv.weight", "attn_gate.weight")
    fused = take(tensors, "ssm_in.weight", (delta.key_heads * sum(sizes), hidden), unless=replaced)
    if fused:
        queries, keys, values, gates = recipes.columns_by_heads(fused, sizes)
        tensors["attn_qkv.weight"] = recipes.some_columns(fused, queries + keys + values)
        tensors["attn_gate.weight"] = recipes.some_columns(fused, gates)

    replaced = ("ssm_beta.weight", "ssm_alpha.weight")
    fused = take(tensors, "ssm_ba.weight", (delta.key_heads * 2 * group, hidden), unless=replaced)
    if fused:
        betas, alphas = recipes.columns_by_heads(fused, (group, group))
        tensors["ssm_beta.weight"] = recipes.some_columns(fused, betas)
        tensors["ssm_alpha.weight"] = recipes.some_columns(fused, alphas)


def _plus_one(weight: Tensor) -> Tensor:
    """A folder has the weights of a norm as their distance from 1."""
    return recipes.mapped(weight, lambda values: values + 1)


def _rates_from_logarithms(values: Any) -> Any:
    import numpy as np

    return -np.exp(values)


FAMILY = Qwen3Next("qwen3next", ("qwen3_next",), needs=(*HEAD_NORMS, *SHARED_EXPERT, *SHARED_EXPERT_GATE))
