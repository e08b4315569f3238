"""The settings of a tiny model of each family, as transformers takes them.

No size is a multiple of a tile unless a format needs it to be, and every multiplier matters. The tests' texts go past
each window and each original context length.
"""

_HEADS = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
_YARN = {"rope_type": "yarn", "rope_theta": 200.0, "factor": 8.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_LATENT = _HEADS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 256,
    "rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8},
}
_DELTA = (
    _HEADS
    | _EXPERTS
    | {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 32,
        "shared_expert_intermediate_size": 96,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    }
)

_INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 24}
_INDEXED = _LATENT | _INDEXER | {"q_lora_rank": 96, "n_routed_experts": 7, "n_group": 1, "topk_group": 1}
_INDEXED["rope_parameters"] = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}  # llama.cpp takes these for granted.
_PATTERN = {
    "head_dim": 64,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "sliding_window": 21,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 900.0, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5},
    },
}
_GLM4 = _HEADS | {
    "head_dim": 32,
    "use_qk_norm": True,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}

# By name: the model_type, GGUF's architecture, and the settings.
FAMILIES = {
    "granitemoe": (
        "granitemoe",
        "granitemoe",
        {
            "hidden_size": 128,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "intermediate_size": 96,
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "tie_word_embeddings": True,
            "rope_theta": 500.0,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.4,
            "logits_scaling": 0.5,
        },
    ),
    "qwen3moe": (
        "qwen3_moe",
        "qwen3moe",
        {
            "hidden_size": 96,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 48,
            "moe_intermediate_size": 80,
            "num_experts": 9,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "rope_theta": 2000.0,
        },
    ),
    "llama": (
        "llama",
        "llama",
        _HEADS
        | {
            "tie_word_embeddings": True,
            "rope_parameters": _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "qwen2": (
        "qwen2",
        "qwen2",
        _HEADS | {"rope_parameters": {"rope_type": "linear", "rope_theta": 90.0, "factor": 3.0}},
    ),
    "qwen3": ("qwen3", "qwen3", _HEADS | {"head_dim": 32, "max_position_embeddings": 256, "rope_parameters": _YARN}),
    "mixtral": ("mixtral", "llama", _HEADS | {"num_local_experts": 5, "num_experts_per_tok": 2, "rope_theta": 300.0}),
    "qwen2moe": ("qwen2_moe", "qwen2moe", _HEADS | _EXPERTS | {"shared_expert_intermediate_size": 96}),
    "olmoe": ("olmoe", "olmoe", _HEADS | {"num_key_value_heads": 4, "num_experts": 7, "num_experts_per_tok": 3}),
    "gpt-oss": (
        "gpt_oss",
        "gpt-oss",
        _HEADS
        | {
            "head_dim": 32,
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "sliding_window": 21,
            "max_position_embeddings": 8 * 201,
            # llama.cpp rounds the ends of YaRN's ramp. With these numbers they are whole as it is.
            "rope_parameters": _YARN
            | {"rope_theta": 257.0, "original_max_position_embeddings": 201, "truncate": False},
        },
    ),
    "deepseek-v2": ("deepseek_v2", "deepseek2", _LATENT | {"q_lora_rank": None, "n_routed_experts": 7}),
    "deepseek-v3": (
        "deepseek_v3",
        "deepseek2",
        _LATENT | {"q_lora_rank": 96, "n_routed_experts": 12, "n_group": 4, "topk_group": 2},
    ),
    "glm4moe": ("glm4_moe", "glm4moe", _GLM4 | {"attention_bias": True}),
    "qwen3next": ("qwen3_next", "qwen3next", _DELTA),
    "qwen35moe": ("qwen3_5_moe_text", "qwen35moe", _DELTA),
    "qwen35": (
        "qwen3_5_text",
        "qwen35",
        {key: value for key, value in _DELTA.items() if "expert" not in key and "moe" not in key},
    ),
    "minimax-m2": (
        "minimax_m2",
        "minimax-m2",
        _HEADS | {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 7, "num_experts_per_tok": 3},
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        "qwen4exp",
        _DELTA
        | {
            "layer_types": ["linear_attention", "indexed_attention"] * 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 200.0, "partial_rotary_factor": 0.25},
            "output_gate_type": "sigmoid",
            "hc_lowrank": 64,
            "indexer_n_heads": 16,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 24,
            "indexer_compress_ratio": 4,
            "ple_layer_ids": [3],
            "ple_embed_dim": 64,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 200,
            "split_ngram_parts": 4,
        },
    ),
    "nemotron": (
        "nemotron_h",
        "nemotron_h_moe",
        _HEADS
        | {
            "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "moe"],
            "head_dim": 32,
            "ssm_state_size": 64,
            "mamba_num_heads": 6,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "moe_shared_expert_intermediate_size": 96,
            "routed_scaling_factor": 1.5,
        },
    ),
    "deepseek-v4": (
        "deepseek_v4",
        "deepseek4",
        _INDEXER
        | {
            "hidden_size": 64,
            "num_hidden_layers": 4,
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
                "compressed_sparse_attention",
            ],
            "mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"],
            "num_attention_heads": 4,
            "head_dim": 128,
            "partial_rotary_factor": 0.125,
            "q_lora_rank": 96,
            "o_groups": 2,
            "o_lora_rank": 64,
            "sliding_window": 21,
            "index_topk": 6,
            "n_routed_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "swiglu_limit": 1.5,
            "rope_theta": 90.0,
            "compress_rope_theta": 900.0,
        },
    ),
    "deepseek-v32": ("deepseek_v32", "deepseek32", _INDEXED),
    "glm-dsa": (
        "glm_moe_dsa",
        "glm-dsa",
        _INDEXED
        | {
            "indexer_types": ["full", "shared", "full"],
            "rope_parameters": {"rope_type": "default", "rope_theta": 200.0},
        },
    ),
    "glm5-next": (
        "glm5_next_text",
        "glm5-next",
        {key: value for key, value in _INDEXED.items() if key != "rope_parameters"}
        | {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "indexed_attention"] * 2,
            "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
            "qk_rope_head_dim": 0,
            "index_kpool": 4,
            "index_head_dim": 32,
            "linear_head_dim": 32,
            "linear_num_heads": 4,
            "swiglu_limit": 1.5,
        },
    ),
    "mimo2": ("mimo_v2_flash", "mimo2", _HEADS | _PATTERN | {"v_head_dim": 32}),
    "step35": (
        "step3p5",
        "step35",
        _HEADS
        | _PATTERN
        | {
            "num_sliding_attention_heads": 6,
            "share_expert_dim": 96,
            "query_pre_attn_scalar": 64,
            "moe_router_scaling_factor": 1.5,
            "swiglu_limits": [0.0, 1.0, 0.0],
            "swiglu_limits_shared": [0.0, 0.0, 1.25],
            "rope_parameters": _PATTERN["rope_parameters"]
            | {"sliding_attention": {"rope_type": "default", "rope_theta": 90.0}},
        },
    ),
    "qwen3vlmoe": (
        "qwen3_vl_moe_text",
        "qwen3vlmoe",
        _HEADS
        | _EXPERTS
        | {
            "head_dim": 32,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 200.0, "mrope_section": [6, 5, 5]},
        },
    ),
    # transformers lacks these two. Each has the arithmetic of the model that stands in for it.
    "bailingmoe2": ("glm4_moe", "bailingmoe2", _GLM4 | {"hidden_size": 128}),
    "clover": ("qwen3_5_moe_text", "clover_moe", _DELTA),
}

# The heads and the routing of the published models, which meet limits that tiny ones do not.
PUBLISHED = {
    "deepseek-v3": {"num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512, "v_head_dim": 128}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    "glm4moe": {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "routed_scaling_factor": 1.0, "use_qk_norm": False},  # Air
    "gpt-oss": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128},
    "qwen3next": {"num_attention_heads": 16, "head_dim": 256, "num_experts": 512, "num_experts_per_tok": 10}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
SETTINGS = {name: settings for name, (*_, settings) in FAMILIES.items()}
