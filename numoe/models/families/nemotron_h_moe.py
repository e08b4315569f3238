"""Nemotron 3: each block is Mamba-2, or attention without a rope, or a network of squared ReLUs."""

from dataclasses import replace
from typing import Any

from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import SQUARED_RELU, Activation, RecurrentHeads, Rope, Rule, Scoring
from numoe.models.bounds import bounded
from numoe.models.families.family import (
    PREFERENCES,
    BlockTensors,
    Family,
    columns_in,
    rates_from_logarithms,
    rearrange,
)
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.model import Block
from numoe.models.sublayers.base import Branch
from numoe.models.sublayers.feed_forward import LatentMixture, MixtureOfExperts
from numoe.models.sublayers.recurrent import Mamba


class Nemotron(Family):
    def usual_config(self, keys: Settings) -> dict[str, Any]:
        for key, usual in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")):
            if keys.get(key, str, usual) != usual:
                raise unsupported(keys.where, f"a {key} other than {usual}")
        config = keys.renamed({"rms_norm_eps": "layer_norm_epsilon"})
        block_types = keys.optional("layers_block_type", list)
        if block_types:
            config["num_hidden_layers"] = len(block_types)
        return config

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        rearrange(tensors, ["ssm_a.weight", "ssm_d.weight", "ssm_norm.weight"], Tensor.as_vector)
        if isinstance(settings, FolderHyperparameters):
            rearrange(tensors, ["ssm_a.weight"], rates_from_logarithms)

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        branch: Branch
        if "attn_output.weight" in tensors:
            branch = self.attention(settings, layer, tensors)
        elif "ffn_up.weight" in tensors or "ffn_gate_inp.weight" in tensors:
            branch = self.feed_forward(settings, layer, tensors)
        else:
            branch = _mamba(settings)
        return (self.sublayer(settings, "attn", branch),)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        return replace(settings.attention(layer), rope=Rope())

    def mixture(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> MixtureOfExperts:
        mixture = super().mixture(settings, layer, tensors)
        settings.keys.optional("moe_latent_size", int)  # The tensors say the same.
        latent_size = columns_in(tensors, "ffn_latent_down")
        if not latent_size:
            return mixture
        return LatentMixture(mixture.router, mixture.shared, replace(mixture.routed, hidden=latent_size))

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        return SQUARED_RELU


def _mamba(settings: Hyperparameters) -> Mamba:
    value_heads = bounded("value_heads", settings.get("ssm.time_step_rank", "mamba_num_heads", int), settings.where)
    if isinstance(settings, FolderHyperparameters):
        value_size = settings.keys.get("mamba_head_dim", int)
    else:
        value_size = settings.keys.get("ssm.inner_size", int) // value_heads
    heads = RecurrentHeads(
        key_heads=settings.get("ssm.group_count", "n_groups", int),
        value_heads=value_heads,
        key_size=settings.get("ssm.state_size", "ssm_state_size", int),
        value_size=value_size,
        taps=settings.get("ssm.conv_kernel", "conv_kernel", int),
        rule=Rule.MAMBA,
    )
    return Mamba(settings.hidden, heads, settings.norm_epsilon)


FAMILY = Nemotron(
    "nemotron_h_moe",
    ("nemotron_h",),
    needs=("ffn_up_shexp.weight", *PREFERENCES),
    scoring=Scoring.SIGMOID,
    folder_names={
        "norm": "attn_norm.weight",
        "mixer.q_proj": "attn_q.weight",
        "mixer.k_proj": "attn_k.weight",
        "mixer.v_proj": "attn_v.weight",
        "mixer.o_proj": "attn_output.weight",
        "mixer.in_proj": "ssm_in.weight",
        "mixer.conv1d": "ssm_conv1d.weight",
        "mixer.conv1d.bias": "ssm_conv1d.bias",
        "mixer.A_log": "ssm_a.weight",
        "mixer.D": "ssm_d.weight",
        "mixer.dt_bias": "ssm_dt.weight",
        "mixer.norm": "ssm_norm.weight",
        "mixer.out_proj": "ssm_out.weight",
        "mixer.up_proj": "ffn_up.weight",
        "mixer.down_proj": "ffn_down.weight",
        "mixer.gate": "ffn_gate_inp.weight",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.shared_experts.up_proj": "ffn_up_shexp.weight",
        "mixer.shared_experts.down_proj": "ffn_down_shexp.weight",
        "mixer.fc1_latent_proj": "ffn_latent_down.weight",
        "mixer.fc2_latent_proj": "ffn_latent_up.weight",
    },
)
