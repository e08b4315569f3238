"""Clover, run causally: Qwen3.5-MoE. Its first files also have tensors for drafting blocks, which are left out."""

from numoe.models.families import qwen35moe
from numoe.models.families.family import BlockTensors, rates_from_logarithms, rearrange
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters

_RIGHT_FILTER = "ssm_conv1d.weight_right"
_FOR_DRAFTING = {
    "linear_attn.conv_right_weight": _RIGHT_FILTER,
    "linear_attn.bd_softmax_logit_scale": "ssm_bd_logit_scale.weight",
    "linear_attn.bd_softmax_history_c": "ssm_bd_history.weight",
    "linear_attn.bd_softmax_history_bias": "ssm_bd_history.bias",
}
_DRAFTING_KEYS = ("block_size", "moe_block_coreset_enabled", "moe_block_coreset_top_p")


class Clover(qwen35moe.Qwen35):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """A GGUF file that has those tensors also has the rates as logarithms, as a folder does."""
        if _RIGHT_FILTER in tensors and not isinstance(settings, FolderHyperparameters):
            rearrange(tensors, ["ssm_a.weight"], rates_from_logarithms)
        for name in _FOR_DRAFTING.values():
            tensors.pop(name, None)
        for key in _DRAFTING_KEYS:
            settings.keys.unchecked(key)
        super().arrange_block(settings, layer, tensors)


FAMILY = Clover("clover_moe", (), needs=qwen35moe.FAMILY.needs, folder_names=_FOR_DRAFTING)
