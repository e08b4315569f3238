"""The keys that a GGUF file has for a configuration of transformers."""

import numpy as np
from gguf import GGUFValueType as ValueType


def _setting(c, *names):
    return next((vars(c)[name] for name in names if vars(c).get(name) is not None), None)


def rope_of(c):
    ropes = _setting(c, "rope_parameters") or {"rope_type": "default", "rope_theta": 10000.0}
    return ropes.get("full_attention") or ropes.get("main") or ropes


def _head_size(c):
    return _setting(c, "head_dim") or c.hidden_size // c.num_attention_heads


def _usual_keys(c):
    rope = rope_of(c)
    size = _head_size(c)
    keys = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": _setting(c, "intermediate_size"),
        "attention.head_count": vars(c)["num_attention_heads"],
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": _setting(c, "rms_norm_eps", "layer_norm_epsilon"),
        "attention.scale": _setting(c, "attention_multiplier"),
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        "expert_count": _setting(c, "num_experts", "num_local_experts", "n_routed_experts"),
        "expert_used_count": _setting(c, "num_experts_per_tok"),
        "expert_feed_forward_length": _setting(c, "moe_intermediate_size"),
        "expert_shared_feed_forward_length": _setting(
            c, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "share_expert_dim"
        ),
        "expert_shared_count": _setting(c, "n_shared_experts"),
        "expert_group_count": _setting(c, "n_group"),
        "expert_group_used_count": _setting(c, "topk_group"),
        "expert_weights_scale": _setting(c, "routed_scaling_factor", "moe_router_scaling_factor"),
        "leading_dense_block_count": _setting(c, "first_k_dense_replace"),
        "embedding_scale": _setting(c, "embedding_multiplier"),
        "residual_scale": _setting(c, "residual_multiplier"),
        "logit_scale": _setting(c, "logits_scaling"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if hasattr(c, "mlp_layer_types"):
        keys["leading_dense_block_count"] = c.mlp_layer_types.count("dense")
    return keys


def _sigmoid_routing(model):
    return {"expert_gating_func": 2, "expert_weights_norm": getattr(model.config, "norm_topk_prob", True)}


def _minimax(model):
    return {"expert_gating_func": 2, "expert_feed_forward_length": model.config.intermediate_size}


def _gpt_oss(model):
    c = model.config
    return {"attention.sliding_window": c.sliding_window, "expert_feed_forward_length": c.intermediate_size}


def _latent(model):
    c = model.config
    keys = {
        "vocab_size": c.vocab_size,
        "attention.kv_lora_rank": c.kv_lora_rank,
        "attention.q_lora_rank": c.q_lora_rank or 0,
        "rope.dimension_count": c.qk_rope_head_dim,
    }
    if "mscale_all_dim" in rope_of(c):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope_of(c)["mscale_all_dim"]
    query_size = c.qk_nope_head_dim + c.qk_rope_head_dim
    if c.model_type == "deepseek_v2":  # Its file is of the older kind.
        return keys | {"attention.key_length": query_size, "attention.value_length": c.v_head_dim}
    keys |= {"attention.key_length_mla": query_size, "attention.value_length_mla": c.v_head_dim}
    keys |= {"attention.key_length": c.kv_lora_rank + c.qk_rope_head_dim, "attention.value_length": c.kv_lora_rank}
    return keys | {"attention.head_count_kv": 1} | _sigmoid_routing(model)


def _delta_net(model):
    c = model.config
    return {
        "ssm.conv_kernel": c.linear_conv_kernel_dim,
        "ssm.state_size": c.linear_key_head_dim,
        "ssm.group_count": c.linear_num_key_heads,
        "ssm.time_step_rank": c.linear_num_value_heads,
        "ssm.inner_size": c.linear_num_value_heads * c.linear_value_head_dim,
        "full_attention_interval": 2,
        "rope.dimension_sections": None if c.model_type == "qwen3_next" else [2, 1, 1, 0],
    }


def _clover(model):
    return {"expert_shared_count": 1}


def _qwen4(model):
    c = model.config
    hashes = {name.rpartition(".")[2]: value.numpy() for name, value in model.named_buffers() if ".ple." in name}
    return {
        "hyper_connection.count": c.hc_count,
        "hyper_connection.low_rank": c.hc_lowrank,
        "attention.indexer.head_count": c.indexer_n_heads,
        "attention.indexer.key_length": c.indexer_head_dim,
        "attention.indexer.top_k": c.indexer_budget,
        "attention.compress_ratios": [
            c.indexer_compress_ratio * (kind != "linear_attention") for kind in c.layer_types
        ],
        "embedding_length_per_layer_input": c.ple_embed_dim // len(hashes["ngram_heads_offsets"]),
        "ple.layers": [layer - 1 for layer in c.ple_layer_ids],
        "ple.ngram_size": c.ngram_size,
        "ple.heads_per_ngram": c.heads_per_ngram,
        "ple.conv_kernel": c.ple_conv_kernel_size,
        "ple.eos_token_id": c.eos_token_id,
        "ple.layer_multipliers": hashes["layer_multipliers"],
        "ple.head_offsets": hashes["ngram_heads_offsets"],
        "ple.head_vocab_sizes": hashes["ngram_heads_vocab_sizes"],
    }


def _nemotron(model):
    c = model.config
    widths = {"moe": c.moe_intermediate_size, "mlp": c.intermediate_size}
    return {
        "feed_forward_length": [widths.get(kind, 0) for kind in c.layers_block_type],
        "attention.head_count_kv": [c.num_key_value_heads * (kind == "full_attention") for kind in c.layers_block_type],
        "ssm.conv_kernel": c.conv_kernel,
        "ssm.state_size": c.ssm_state_size,
        "ssm.group_count": c.n_groups,
        "ssm.time_step_rank": c.mamba_num_heads,
        "ssm.inner_size": c.mamba_num_heads * c.mamba_head_dim,
        "expert_weights_norm": c.norm_topk_prob,
        "attention.layer_norm_epsilon": c.layer_norm_epsilon,
        "moe_latent_size": c.moe_latent_size,
    }


def _indexer(model):
    c = model.config
    return {
        "attention.indexer.head_count": c.index_n_heads,
        "attention.indexer.key_length": c.index_head_dim,
        "attention.indexer.top_k": c.index_topk,
        "attention.indexer.types": [kind == "full" for kind in getattr(c, "indexer_types", ())] or None,
    }


def _mixed_streams(model):
    c = model.config
    return {
        "hyper_connection.count": c.hc_mult,
        "hyper_connection.sinkhorn_iterations": c.hc_sinkhorn_iters,
        "hyper_connection.epsilon": c.hc_eps,
        "swiglu_clamp_exp": [c.swiglu_limit] * c.num_hidden_layers,
        "swiglu_clamp_shexp": [c.swiglu_limit] * c.num_hidden_layers,
    }


def _deepseek4(model):
    c = model.config
    return {
        "attention.q_lora_rank": c.q_lora_rank,
        "attention.output_group_count": c.o_groups,
        "attention.output_lora_rank": c.o_lora_rank,
        "attention.sliding_window": c.sliding_window,
        "attention.compress_ratios": [c.compress_rates.get(kind, 0) for kind in c.layer_types],
        "attention.compress_rope_freq_base": c.compress_rope_theta,
        "hash_layer_count": c.mlp_layer_types.count("hash_moe"),
        "expert_gating_func": 4,
        "expert_weights_norm": c.norm_topk_prob,
    }


def _glm5(model):
    c = model.config
    return {
        "attention.head_count_kv": [int(kind != "linear_attention") for kind in c.layer_types],
        "attention.indexer.kpool": c.index_kpool,
        "attention.layer_norm_epsilon": 1e-6,
        "kda.head_dim": c.linear_head_dim,
        "kda.gate_lower_bound": c.linear_lower_bound,
        "ssm.conv_kernel": c.linear_conv_kernel_dim,
    }


def _pattern(model):
    c = model.config
    attentions = [layer.self_attn for layer in model.model.layers]
    return {
        "attention.sliding_window": c.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in c.layer_types],
        "attention.head_count": [each.q_proj.out_features // c.head_dim for each in attentions],
        "attention.head_count_kv": [each.k_proj.out_features // c.head_dim for each in attentions],
        "rope.freq_base_swa": c.rope_parameters["sliding_attention"]["rope_theta"],
    }


def _mimo(model):
    return {
        "attention.value_length": model.config.v_head_dim,
        "attention.value_scale": model.config.attention_value_scale,
    }


def _step(model):
    c = model.config
    return {
        "rope.dimension_count": None,
        "swiglu_clamp_exp": c.swiglu_limits,
        "swiglu_clamp_shexp": c.swiglu_limits_shared,
    }


def _qwen3_vl(model):
    return {"rope.dimension_sections": [*rope_of(model.config)["mrope_section"], 0]}


_OWN_KEYS = {
    "deepseek2": (_latent,),
    "glm4moe": (_sigmoid_routing,),
    "bailingmoe2": (_sigmoid_routing,),
    "minimax-m2": (_minimax,),
    "gpt-oss": (_gpt_oss,),
    **dict.fromkeys(("qwen3next", "qwen35moe", "qwen35"), (_delta_net,)),
    "clover_moe": (_delta_net, _clover),
    "qwen4exp": (_delta_net, _qwen4),
    "nemotron_h_moe": (_nemotron,),
    "deepseek4": (_indexer, _mixed_streams, _deepseek4),
    **dict.fromkeys(("deepseek32", "glm-dsa"), (_latent, _indexer)),
    "glm5-next": (_latent, _indexer, _mixed_streams, _glm5),
    "mimo2": (_sigmoid_routing, _pattern, _mimo),
    "step35": (_sigmoid_routing, _pattern, _step),
    "qwen3vlmoe": (_qwen3_vl,),
}


def add_settings(out, model, architecture):
    keys = _usual_keys(model.config)
    for own_keys in _OWN_KEYS.get(architecture, ()):
        keys |= own_keys(model)
    adders = {int: out.add_uint32, float: out.add_float32, str: out.add_string, bool: out.add_bool, list: out.add_array}
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            out.add_key_value(f"{architecture}.{key}", value.tolist(), ValueType.ARRAY, ValueType.UINT64)
        elif value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
