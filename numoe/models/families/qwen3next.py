"""Qwen3-Next: gated delta-net blocks between gated attention, and Qwen2-MoE's shared expert."""

from dataclasses import replace

from numoe.checkpoint import recipes
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import RecurrentHeads
from numoe.models.bounds import check_bounds
from numoe.models.families.family import (
    HEAD_NORMS,
    SHARED_EXPERT,
    SHARED_EXPERT_GATE,
    BlockTensors,
    Family,
    plus_one,
    rates_from_logarithms,
    rearrange,
    take,
)
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.base import Branch
from numoe.models.sublayers.recurrent import GatedDeltaNet


class Qwen3Next(Family):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        _unfuse_projections(tensors, self.recurrent_heads(settings), settings.hidden)
        if isinstance(settings, FolderHyperparameters):
            _add_one_to_norms(tensors)
            rearrange(tensors, ["ssm_a.weight"], rates_from_logarithms)

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        if isinstance(settings, FolderHyperparameters):
            _add_one_to_norms(tensors)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        # Both are read in every block, so that no key is left unread in a model that has only one of them.
        attention = self.gated_attention(settings, layer, tensors)
        delta_net = GatedDeltaNet(settings.hidden, self.recurrent_heads(settings), settings.norm_epsilon)
        return delta_net if "ssm_out.weight" in tensors else attention

    def gated_attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> GroupedQueryAttention:
        return replace(self.with_options(settings.attention(layer), settings, tensors), is_gated=True)

    def recurrent_heads(self, settings: Hyperparameters) -> RecurrentHeads:
        heads = RecurrentHeads(
            key_heads=settings.get("ssm.group_count", "linear_num_key_heads", int),
            value_heads=settings.get("ssm.time_step_rank", "linear_num_value_heads", int),
            key_size=settings.get("ssm.state_size", "linear_key_head_dim", int),
            value_size=settings.get("ssm.state_size", "linear_value_head_dim", int),
            taps=settings.get("ssm.conv_kernel", "linear_conv_kernel_dim", int),
        )
        check_bounds(heads, settings.where)
        return heads


def _add_one_to_norms(tensors: dict[str, Tensor]) -> None:
    """The delta-net's own norm is the only one that a folder has as it is."""
    rearrange(tensors, [name for name in tensors if "norm" in name and name != "ssm_norm.weight"], plus_one)


def _unfuse_projections(tensors: BlockTensors, delta: RecurrentHeads, hidden: int) -> None:
    """A fused matrix has all the projections of one key head, and then those of the next."""
    group = delta.group

    sizes = (delta.key_size, delta.key_size, group * delta.value_size, group * delta.value_size)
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


FAMILY = Qwen3Next("qwen3next", ("qwen3_next",), needs=(*HEAD_NORMS, *SHARED_EXPERT, *SHARED_EXPERT_GATE))
