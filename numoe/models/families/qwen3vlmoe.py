"""Qwen3-VL's mixture of experts. For text alone, it is Qwen3-MoE."""

from numoe.checkpoint import recipes
from numoe.checkpoint.weight_types import FLOATS
from numoe.models.families.family import HEAD_NORMS, BlockTensors, Family, rearrange
from numoe.models.hyperparameters import Hyperparameters

_EXPERTS = ("ffn_gate_up_exps.weight", "ffn_down_exps.weight")


class Qwen3Vl(Family):
    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """Published folders have the experts transposed. Of the two matrices, at least one is not square."""
        settings.keys.optional("n_deepstack_layers", int)  # Only images pass through those.
        width = settings.expert_width()
        if width is None or not all(name in tensors and tensors[name].type in FLOATS for name in _EXPERTS):
            return
        transposed = [(settings.experts, settings.hidden, 2 * width), (settings.experts, width, settings.hidden)]
        if [tensors[name].shape for name in _EXPERTS] == transposed:
            rearrange(tensors, _EXPERTS, recipes.transposed)


FAMILY = Qwen3Vl("qwen3vlmoe", ("qwen3_vl_moe", "qwen3_vl_moe_text"), needs=HEAD_NORMS)
