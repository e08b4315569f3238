"""GGUF's names for Hugging Face's tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import INTEGERS, NATIVE
from numoe.errors import InputError
from numoe.graph.weights import NGRAM_TABLE
from numoe.models.reading.assembly import HASHES_PREFIX, may_hold_integers

# These tables leave out the endings "weight" and "bias".
_MODEL_NAMES = {
    **dict.fromkeys(("embed_tokens", "embeddings", "word_embeddings", "embed"), "token_embd"),
    **dict.fromkeys(("norm", "norm_f"), "output_norm"),
    **dict.fromkeys(("lm_head", "head"), "output"),
    **{f"hc_head{joint}{part}": f"output_hc_{part}" for part in ("fn", "base", "scale") for joint in ("_", ".hc_")},
    "self_conditioning.pre_norm": "self_cond_pre_norm",
    **{f"self_conditioning.{part}_proj": f"self_cond_{part}" for part in ("gate", "up", "down")},
    "hyper_connection_mixer.hc_norm": "output_hc_norm",
    "hyper_connection_mixer.input_mix_weight_down": "output_hc_down",
    "hyper_connection_mixer.input_mix_weight_up": "output_hc_up",
}
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **dict.fromkeys(("enorm", "pre_fc_norm_embedding"), "nextn.enorm"),
    **dict.fromkeys(("hnorm", "pre_fc_norm_hidden"), "nextn.hnorm"),
    **dict.fromkeys(("eh_proj", "fc"), "nextn.eh_proj"),
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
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
_NGRAM_HASHES = {
    "ple.ple_embedding.layer_multipliers": "multipliers",
    "ple.ple_embedding.ngram_heads_offsets": "offsets",
    "ple.ple_embedding.ngram_heads_vocab_sizes": "sizes",
}
_NGRAM_TABLE_PART = re.compile(r"ple\.ple_embedding\.ngram_embedding(?:\.shard_(0|[1-9][0-9]{0,8}))?\.weight")
_PREFIXES = re.compile(r"^((model|language_model|text_model|backbone|decoder)\.)+")
_IN_BLOCK = re.compile(r"layers\.(\d{1,9})\.(?:(?:mlp|mixer|ffn)\.experts\.(\d{1,9})\.)?(.+)")
_ENCODER_SCALE = re.compile(r"^model\.encoder\.language_model\.(layers\.\d+)\.layer_scalar$")
_UNUSED = re.compile(
    r"(model\.)?(encoder\.)?(visual|vision_\w+|embed_vision|connector|multi_modal_projector|mm_projector|mtp)\.|.*rotary_emb\.inv_freq$"
)


def with_gguf_names(
    stored: dict[str, Tensor], folder: Path, family_names: Mapping[str, str], layers: int
) -> Checkpoint:
    """`family_names` has whole GGUF names. A name with no counterpart stays as it is, for a later check to report."""
    tensors = {}
    skipped = {}
    has_qwens_predictor = "mtp.fc.weight" in stored and "mtp.pre_fc_norm_hidden.weight" in stored
    for name, tensor in stored.items():
        if has_qwens_predictor:
            name = _as_extra_block(name, layers)
        if _UNUSED.match(name):
            skipped[name] = tensor
            continue
        gguf_name = _gguf_name(name, family_names)
        is_table = tensor.type in INTEGERS and may_hold_integers(gguf_name)
        if tensor.type.number not in NATIVE and not is_table:
            raise InputError(
                f"{folder}: {name!r:.200} is {tensor.type.name!r}. "
                "numoe reads F32, F16 and BF16 safetensors, and FP8, MXFP4 and NVFP4 ones with their scales."
            )
        if gguf_name in tensors:
            raise InputError(f"{folder} has {name!r:.200} and another tensor for the same purpose.")
        tensors[gguf_name] = tensor
    return Checkpoint(folder, tensors, skipped)


def _as_extra_block(name: str, layers: int) -> str:
    """Qwen keeps its block for multi-token prediction apart. Others number it after the model's blocks."""
    name = re.sub(r"^mtp\.norm\.", "mtp.shared_head.norm.", name)
    return re.sub(r"^mtp\.(layers\.0\.|(?!layers\.))", f"layers.{layers}.", name)


def _gguf_name(name: str, family_names: Mapping[str, str]) -> str:
    name = _ENCODER_SCALE.sub(r"\1.encoder_layer_scalar", name)
    path = _PREFIXES.sub("", name).replace("block_sparse_moe", "mlp")
    ending = "bias" if path.endswith("bias") else "weight"
    match = _IN_BLOCK.fullmatch(path)
    if match is None:
        stem = _MODEL_NAMES.get(_stem_of(path))
        return f"{stem}.{ending}" if stem else name

    layer, expert, rest = match.groups()
    if expert:
        projection = _EXPERT_NAMES.get(_stem_of(rest))
        return f"blk.{layer}.ffn_{projection}.{expert}.{ending}" if projection else f"blk.{layer}.{name}"
    table_part = _NGRAM_TABLE_PART.fullmatch(rest)
    if table_part:
        return f"{NGRAM_TABLE}.{table_part[1] or 0}.weight"
    if rest in _NGRAM_HASHES:
        return HASHES_PREFIX + _NGRAM_HASHES[rest]
    own_name = family_names.get(rest.removesuffix(".weight"))
    if own_name:
        return f"blk.{layer}.{own_name}"
    stem = _BLOCK_NAMES.get(_stem_of(rest))
    return f"blk.{layer}.{stem}.{ending}" if stem else f"blk.{layer}.{name}"


def _stem_of(name: str) -> str:
    return re.sub(r"[._](weight|bias)$", "", name)
