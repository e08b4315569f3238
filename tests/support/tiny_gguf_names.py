"""GGUF's names for the tensors of a model of transformers. They come from the gguf package wherever it has them."""

import re
from functools import cache

import gguf

_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}

# The package lacks these architectures. Each has the names of another, and those below.
_RELATIVES = {
    "qwen4exp": "qwen35moe",
    "clover_moe": "qwen35moe",
    "deepseek4": "deepseek2",
    "bailingmoe2": "glm4moe",
    "deepseek32": "glm-dsa",
    "glm5-next": "glm-dsa",
}
_RESPELLINGS = {
    "correction_bias": "correction.bias",
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "moe.router.weight": "moe.router.layer.weight",
    "mlp.e_score": "block_sparse_moe.e_score",
}


def _gater(source, stem):
    parts = {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }
    return {f"{source}.{name}": f"{stem}_{part}.weight" for name, part in parts.items()}


def _compressor(source, stem):
    parts = {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape", "kv_norm": "norm"}
    return {f"{source}.{name}": f"{stem}_{part}.weight" for name, part in parts.items()}


_MIXERS = {
    f"{source}{part}": f"{stem}_{part}.weight"
    for source, stem in (("attn_hc.", "hc_attn"), ("ffn_hc.", "hc_ffn"), ("hc_head.hc_", "output_hc"))
    for part in ("fn", "base", "scale")
}
_OWN_NAMES = {
    "qwen4exp": {
        **_gater("attn_hyper_connection", "hc_attn"),
        **_gater("mlp_hyper_connection", "hc_ffn"),
        **_gater("hyper_connection_mixer", "output_hc"),
        **{f"ple.{name}": f"ple_{name}.weight" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ple.key_proj": "ple_key.weight",
        "ple.value_proj": "ple_value.weight",
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj.weight",
        "self_attn.indexer.q_layernorm": "indexer.q_norm.weight",
        "self_attn.indexer.k_layernorm": "indexer.k_norm.weight",
    },
    "deepseek4": {
        **_MIXERS,
        **_compressor("self_attn.compressor", "attn_compressor"),
        **_compressor("self_attn.compressor.indexer", "indexer_compressor"),
        "self_attn.sinks": "attn_sinks.weight",
        "self_attn.q_a_norm": "attn_q_a_norm.weight",
        "self_attn.kv_proj": "attn_kv.weight",
        "self_attn.kv_norm": "attn_kv_a_norm.weight",
        "self_attn.o_a_proj": "attn_output_a.weight",
        "self_attn.o_b_proj": "attn_output_b.weight",
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b.weight",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj.weight",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    },
    "bailingmoe2": {"post_attention_layernorm": "ffn_norm.weight"},
    "glm5-next": {
        **_MIXERS,
        **{f"self_attn.{part}_proj": f"attn_{part}.weight" for part in "qkv"},
        "self_attn.conv1d": "ssm_conv1d.weight",
        "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
        "self_attn.forget_gate.A_log": "ssm_a",
        **{f"self_attn.forget_gate.f_{half}_proj": f"ssm_f_{half}.weight" for half in "ab"},
        **{f"self_attn.g_{half}_proj": f"ssm_g_{half}.weight" for half in "ab"},
        "self_attn.b_proj": "ssm_beta.weight",
        "self_attn.o_norm": "ssm_norm.weight",
        "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
        "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    },
}


@cache
def _package_names(architecture):
    return gguf.get_tensor_name_map(_ARCHITECTURES[_RELATIVES.get(architecture, architecture)], 1)


def gguf_name(source, architecture):
    """The name of a block's tensor comes without "blk.N."."""
    short = re.sub(r"^model\.(layers\.\d+\.)?|\.weight$", "", source)
    if short in _OWN_NAMES.get(architecture, {}):
        return _OWN_NAMES[architecture][short]
    source = re.sub(r"layers\.\d+", "layers.0", source)
    if architecture == "nemotron_h_moe":
        source = source.replace("model.", "backbone.").replace("dt_bias", "dt.bias")
    for spelling, known in _RESPELLINGS.items():
        source = source.replace(spelling, known)
    name = _package_names(architecture).get_name(source, (".weight", ".bias"))
    assert name, source
    return name.removeprefix("blk.0.")
