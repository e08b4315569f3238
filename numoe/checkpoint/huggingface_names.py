"""GGUF's names for Hugging Face's tensors."""

import re
from pathlib import Path

from numoe.checkpoint.model import Tensor
from numoe.checkpoint.weight_types import NATIVE
from numoe.errors import InputError

_MODEL_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in ("q", "k")},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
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
    **dict.fromkeys(("mlp.gate", "mlp.router", "mlp.router.layer"), "ffn_gate_inp"),
    "mlp.gate.e_score_correction": "exp_probs_b",
    **dict.fromkeys(("mlp.input_linear", "mlp.experts.gate_up_proj"), "ffn_gate_up_exps"),
    **dict.fromkeys(("mlp.output_linear", "mlp.experts.down_proj"), "ffn_down_exps"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{suffix}"
        for part in ("gate", "up", "down")
        for owner, suffix in (("", ""), ("shared_expert.", "_shexp"), ("shared_experts.", "_shexp"))
    },
}
_EXPERT_NAMES = {"w1": "gate", "w3": "up", "w2": "down"} | {f"{part}_proj": part for part in ("gate", "up", "down")}
_BLOCK = re.compile(r"model\.layers\.(\d{1,9})\.(?:mlp\.experts\.(\d{1,9})\.)?(.+)")
_UNUSED = re.compile(r"(model\.)?(visual|vision_\w+|multi_modal_projector|mm_projector|mtp)\.|.*rotary_emb\.inv_freq$")


def renamed(stored: dict[str, Tensor], folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """And those that are skipped. A name that has no counterpart stays as it is, for a later check to report."""
    tensors, skipped = {}, {}
    for name, tensor in stored.items():
        if _UNUSED.match(name):
            skipped[name] = tensor
        elif tensor.type.number not in NATIVE:
            raise InputError(
                f"{folder}: {name!r:.200} is {tensor.type.name!r}. "
                "numoe reads F32, F16 and BF16 safetensors, and FP8 and MXFP4 ones with their scales."
            )
        elif _gguf_name(name) in tensors:
            raise InputError(f"{folder} has {name!r:.200} and another tensor for the same purpose.")
        else:
            tensors[_gguf_name(name)] = tensor
    return tensors, skipped


def _gguf_name(name: str) -> str:
    ending = "bias" if name.endswith("bias") else "weight"
    stem = name[: -len(ending) - 1] if name.endswith(ending) else name
    stem = stem.replace("language_model.", "").replace("block_sparse_moe", "mlp")
    if not (block := _BLOCK.fullmatch(stem)):
        return f"{_MODEL_NAMES[stem]}.{ending}" if stem in _MODEL_NAMES else name
    layer, expert, rest = block.groups()
    if expert and rest in _EXPERT_NAMES:
        return f"blk.{layer}.ffn_{_EXPERT_NAMES[rest]}.{expert}.{ending}"
    return (
        f"blk.{layer}.{_BLOCK_NAMES[rest]}.{ending}" if rest in _BLOCK_NAMES and not expert else f"blk.{layer}.{name}"
    )
