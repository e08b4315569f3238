"""Writes a transformers model as a GGUF file, laid out as published files are. llama.cpp is tested to agree."""

import json

import gguf
import numpy as np
import torch

from tests.support.tiny_families import FAMILIES
from tests.support.tiny_tokenizer import CONTROL_TOKENS, TEMPLATE, VOCABULARY, make_tokenizer

_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def stored_type(name, shape, kind):
    """As real files do, this keeps norms, biases and routers in F32, and falls back to F16 for odd widths."""
    if len(shape) == 1 or any(
        word in name for word in ("gate_inp", "router", "mlp.gate.", "t_gate.", "bias", "conv1d")
    ):
        return gguf.GGMLQuantizationType.F32
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def round_weights(model, kind):
    """Leaves the model with the weights that a GGUF file of that type holds."""
    for name, parameter in model.named_parameters():
        held = stored_type(name, parameter.shape, kind)
        parameter.data = torch.tensor(gguf.dequantize(gguf.quantize(parameter.data.numpy(), held), held))
    return model


def _setting(c, *names):
    return next((vars(c)[name] for name in names if vars(c).get(name) is not None), None)


def _add_settings(out, c, architecture):
    rope = c.rope_parameters
    size = _setting(c, "head_dim") or c.hidden_size // c.num_attention_heads
    keys = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": _setting(c, "intermediate_size"),
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        "attention.scale": _setting(c, "attention_multiplier"),
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        "expert_count": _setting(c, "num_experts", "num_local_experts", "n_routed_experts"),
        "expert_used_count": _setting(c, "num_experts_per_tok"),
        "expert_feed_forward_length": _setting(c, "moe_intermediate_size"),
        "expert_shared_feed_forward_length": _setting(c, "shared_expert_intermediate_size"),
        "expert_shared_count": _setting(c, "n_shared_experts"),
        "expert_group_count": _setting(c, "n_group"),
        "expert_group_used_count": _setting(c, "topk_group"),
        "expert_weights_scale": _setting(c, "routed_scaling_factor"),
        "leading_dense_block_count": _setting(c, "first_k_dense_replace"),
        "embedding_scale": _setting(c, "embedding_multiplier"),
        "residual_scale": _setting(c, "residual_multiplier"),
        "logit_scale": _setting(c, "logits_scaling"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if architecture in ("deepseek2", "glm4moe") and c.model_type != "deepseek_v2":
        keys |= {"expert_gating_func": 2, "expert_weights_norm": c.norm_topk_prob}
    if architecture == "minimax-m2":
        keys |= {"expert_gating_func": 2, "expert_feed_forward_length": c.intermediate_size}
    if architecture == "gpt-oss":
        keys |= {"attention.sliding_window": c.sliding_window, "expert_feed_forward_length": c.intermediate_size}
    if architecture == "deepseek2":
        keys |= {"attention.kv_lora_rank": c.kv_lora_rank, "attention.q_lora_rank": c.q_lora_rank or 0}
        keys |= {"rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"], "vocab_size": c.vocab_size}
        keys |= {"attention.key_length": c.qk_nope_head_dim + size, "attention.value_length": c.v_head_dim}
    if c.model_type == "deepseek_v3":  # V2's file is of the older kind.
        keys |= {f"attention.{part}_length_mla": keys[f"attention.{part}_length"] for part in ("key", "value")}
        keys |= {"attention.key_length": c.kv_lora_rank + size, "attention.value_length": c.kv_lora_rank}
        keys["attention.head_count_kv"] = 1
    if architecture in ("qwen3next", "qwen35moe", "qwen35"):
        keys |= {"ssm.conv_kernel": c.linear_conv_kernel_dim, "ssm.state_size": c.linear_key_head_dim}
        keys |= {"ssm.group_count": c.linear_num_key_heads, "ssm.time_step_rank": c.linear_num_value_heads}
        keys |= {"ssm.inner_size": c.linear_num_value_heads * c.linear_value_head_dim, "full_attention_interval": 2}
        keys["rope.dimension_sections"] = [2, 1, 1, 0] if architecture != "qwen3next" else None
    adders = {int: out.add_uint32, float: out.add_float32, str: out.add_string, bool: out.add_bool, list: out.add_array}
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)


def add_tokenizer(out):
    spec = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(spec["vocab"], key=spec["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if token in CONTROL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens + [f"[PAD{i}]" for i in range(len(tokens), VOCABULARY)])
    out.add_token_types(kinds + [gguf.TokenType.UNUSED] * (VOCABULARY - len(tokens)))
    out.add_token_merges([" ".join(pair) for pair in spec["merges"]])
    out.add_eos_token_id(0)
    out.add_chat_template(TEMPLATE)


def _experts(name, value, c):
    """Transformers holds them fused."""
    ending, parts = "bias" if name.endswith("bias") else "weight", ["down"]
    if c.model_type == "gpt_oss" and ending == "weight":
        value = value.swapaxes(1, 2)
    values = [value]
    if "gate_up" in name or "input_linear" in name:
        parts, values = (
            ["gate", "up"],
            [value[:, ::2], value[:, 1::2]] if c.model_type == "gpt_oss" else np.split(value, 2, 1),
        )
    return {f"ffn_{part}_exps.{ending}": each for part, each in zip(parts, values, strict=True)}


def _delta_net(name, value, c):
    heads, size, group = (
        c.linear_num_key_heads,
        c.linear_key_head_dim,
        c.linear_num_value_heads // c.linear_num_key_heads,
    )
    if name == "ssm_in.weight":
        *parts, gates = np.split(value.reshape(heads, -1, c.hidden_size), np.array([1, 2, 2 + group]) * size, axis=1)
        mixed = np.concatenate([part.reshape(-1, c.hidden_size) for part in parts])
        return {"attn_qkv.weight": mixed, "attn_gate.weight": gates.reshape(-1, c.hidden_size)}
    value = {"ssm_a": lambda: -np.exp(value), "ssm_conv1d.weight": lambda: value[:, 0]}.get(name, lambda: value)()
    if c.model_type != "qwen3_next" and name != "ssm_norm.weight":  # Its value heads are tiled.
        axis, start = (
            int(name == "ssm_out.weight"),
            2 * heads * size * (name in ("attn_qkv.weight", "ssm_conv1d.weight")),
        )
        tiled = np.arange(start, value.shape[axis]).reshape(heads, group, -1).swapaxes(0, 1).ravel()
        value = value.take([*range(start), *tiled], axis)
    return {name: value}


def _block_tensors(source, name, value, c, architecture):
    if "linear_attn" in source:
        return _delta_net(name, value, c)
    if name in ("attn_q.weight", "attn_k.weight") and architecture in ("llama", "granitemoe"):
        heads = c.num_attention_heads if name == "attn_q.weight" else c.num_key_value_heads
        return {name: value.reshape(heads, 2, -1, value.shape[1]).swapaxes(1, 2).reshape(value.shape)}
    if name == "attn_kv_b.weight" and c.model_type == "deepseek_v3":
        keys, values = np.split(value.reshape(c.num_attention_heads, -1, c.kv_lora_rank), [c.qk_nope_head_dim], axis=1)
        return {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": values}
    return {name: value[0] if name == "ffn_gate_inp_shexp.weight" else value}


def _tensors(model, architecture):
    c, tensors = model.config, {}
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], c.num_hidden_layers)
    for source, value in model.state_dict().items():
        value, layer = value.numpy(), source.split(".")[2] if ".layers." in source else None
        if hasattr(c, "linear_num_key_heads") and source.endswith("norm.weight") and "linear_attn" not in source:
            value = value + 1
        if any(word in source for word in (".experts.", "put_linear")):
            made = _experts(source, value, c)
        else:
            known = source.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")
            known = known.replace("sinks", "sinks.weight").replace("moe.router.weight", "moe.router.layer.weight")
            known = known.replace("mlp.e_score", "block_sparse_moe.e_score")
            name = names.get_name(known, (".weight", ".bias")).removeprefix(f"blk.{layer}.")
            made = _block_tensors(source, name, value, c, architecture)
        tensors |= {f"blk.{layer}.{name}" if layer else name: each for name, each in made.items()}
    if c.tie_word_embeddings:
        tensors.pop("output.weight", None)
    if c.rope_parameters["rope_type"] == "llama3":
        plain = c.rope_parameters["rope_theta"] ** -np.linspace(0, 1, c.head_dim // 2, endpoint=False)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    return {name: np.ascontiguousarray(value) for name, value in tensors.items()}


def write_gguf(path, model, family, kind="F32", edit_keys=None, edit_tensors=None, **writer_options):
    architecture = FAMILIES[family][1]
    out, tensors = gguf.GGUFWriter(path, architecture, **writer_options), _tensors(model, architecture)
    _add_settings(out, model.config, architecture)
    add_tokenizer(out)
    if edit_keys:
        edit_keys(out)
    if edit_tensors:
        edit_tensors(tensors)
    for name, value in tensors.items():
        held = stored_type(name, value.shape, kind)
        out.add_tensor(name, gguf.quantize(value, held), raw_dtype=held)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
