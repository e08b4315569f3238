"""GGUF's names for Hugging Face's tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import NATIVE
from numoe.errors import InputError

# These tables leave out the endings "weight" and "bias".
_MODEL_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.router.layer": "ffn_gate_inp",
    "mlp.gate.e_score_correction": "exp_probs_b",
    "mlp.e_score_correction": "exp_probs_b",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.input_linear": "ffn_gate_up_exps",
    "mlp.output_linear": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}
_EXPERT_NAMES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_IN_BLOCK = re.compile(r"model\.layers\.(\d{1,9})\.(?:mlp\.experts\.(\d{1,9})\.)?(.+)")
_UNUSED = re.compile(
    r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector|mm_projector|mtp)\.|.*rotary_emb\.inv_freq$"
)


def with_gguf_names(stored: dict[str, Tensor], folder: Path, family_names: Mapping[str, str]) -> Checkpoint:
    """`family_names` has whole GGUF names. A name with no counterpart stays as it is, for a later check to report."""
    tensors = {}
    skipped = {}
    for name, tensor in stored.items():
        if _UNUSED.match(name):
            skipped[name] = tensor
            continue
        if tensor.type.number not in NATIVE:
            raise InputError(
                f"{folder}: {name!r:.200} is {tensor.type.name!r}. "
                "numoe reads F32, F16 and BF16 safetensors, and FP8 and MXFP4 ones with their scales."
            )
        gguf_name = _gguf_name(name, family_names)
        if gguf_name in tensors:
            raise InputError(f"{folder} has {name!r:.200} and another tensor for the same purpose.")
        tensors[gguf_name] = tensor
    return Checkpoint(folder, tensors, skipped)


def _gguf_name(name: str, family_names: Mapping[str, str]) -> str:
    ending = "bias" if name.endswith("bias") else "weight"
    stem = name[: -len(ending) - 1] if name.endswith(ending) else name
    stem = stem.replace("language_model.", "").replace("block_sparse_moe", "mlp")
    match = _IN_BLOCK.fullmatch(stem)
    if match is None:
        return f"{_MODEL_NAMES[stem]}.{ending}" if stem in _MODEL_NAMES else name

    layer, expert, rest = match.groups()
    if expert and rest in _EXPERT_NAMES:
        return f"blk.{layer}.ffn_{_EXPERT_NAMES[rest]}.{expert}.{ending}"
    if not expert and rest in family_names and ending == "weight":
        return f"blk.{layer}.{family_names[rest]}"
    if not expert and rest in _BLOCK_NAMES:
        return f"blk.{layer}.{_BLOCK_NAMES[rest]}.{ending}"
    return f"blk.{layer}.{name}"
