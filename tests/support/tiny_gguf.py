"""Writes a transformers model as a GGUF file, laid out as published files are. llama.cpp is tested to agree."""

import itertools
import json

import gguf
import numpy as np
import torch

from tests.support.tiny_families import FAMILIES
from tests.support.tiny_gguf_keys import add_settings, rope_of
from tests.support.tiny_gguf_names import gguf_name
from tests.support.tiny_tokenizer import CONTROL_TOKENS, TEMPLATE, VOCABULARY, make_tokenizer

_PLAIN_NUMBERS = (
    "gate_inp",
    "router",
    "mlp.gate.",
    "mixer.gate.",
    "t_gate.",
    "bias",
    "conv1d",
    "_ape",
    "fn.weight",
    ".fn",
    "_fn",
)


def stored_type(name, shape, kind):
    """As real files do, this keeps norms, biases and routers in F32, and falls back to F16 for odd widths."""
    if len(shape) == 1 or any(word in name for word in _PLAIN_NUMBERS):
        return gguf.GGMLQuantizationType.F32
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def round_weights(model, kind):
    """Leaves the model with the weights that a GGUF file of that type holds."""
    for name, parameter in model.named_parameters():
        held = stored_type(name, parameter.shape, kind)
        parameter.data = torch.tensor(gguf.dequantize(gguf.quantize(parameter.data.numpy(), held), held))
    return model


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
    ending, parts = "bias" if name.endswith("bias") else "weight", ["up" if name.endswith(".up_proj") else "down"]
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


def _mamba(name, value, c):
    shapes = {
        "ssm_a": (-1, 1),
        "ssm_d": (-1, 1),
        "ssm_norm.weight": (c.n_groups, -1),
        "ssm_conv1d.weight": (-1, c.conv_kernel),
    }
    value = value.reshape(shapes.get(name, value.shape))
    return -np.exp(value) if name == "ssm_a" else value


def _block_tensors(source, name, value, c, architecture):
    if "linear_attn" in source:
        return _delta_net(name, value, c)
    if name in ("attn_q.weight", "attn_k.weight") and architecture in ("llama", "granitemoe"):
        heads = c.num_attention_heads if name == "attn_q.weight" else c.num_key_value_heads
        return {name: value.reshape(heads, 2, -1, value.shape[1]).swapaxes(1, 2).reshape(value.shape)}
    if name == "indexer.qk_proj.weight":
        queries, keys = np.split(value, [-c.indexer_head_dim])
        return {"indexer.q_proj.weight": queries, "indexer.k_proj.weight": keys}
    if name == "ple_conv1d.weight":
        return {name: value[:, 0]}
    if architecture == "nemotron_h_moe" and name.startswith("ssm_"):
        return {name: _mamba(name, value, c)}
    if architecture == "glm5-next" and name == "ssm_a":
        return {name: -np.exp(value)}
    if architecture == "glm5-next" and name == "ssm_conv1d.weight":
        return {f"ssm_conv1d_{part}.weight": each for part, each in zip("qkv", np.split(value, 3), strict=True)}
    if name == "attn_kv_b.weight" and c.model_type != "deepseek_v2":
        keys, values = np.split(value.reshape(c.num_attention_heads, -1, c.kv_lora_rank), [c.qk_nope_head_dim], axis=1)
        return {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": values}
    return {name: value[0] if name == "ffn_gate_inp_shexp.weight" else value}


def is_offset_norm(name, c):
    """transformers holds these norms' weights as their distance from 1."""
    is_qwen = hasattr(c, "linear_num_key_heads") and "linear_attn" not in name
    return "norm" in name and (is_qwen or c.model_type == "step3p5")


def _tensors(model, architecture):
    c, tensors = model.config, {}
    for source, value in model.state_dict().items():
        value, layer = value.numpy(), source.split(".")[2] if ".layers." in source else None
        if is_offset_norm(source, c):
            value = value + 1
        if ".ple_embedding." in source:  # The hashes are among the keys.
            if source.endswith("weight"):
                tensors["per_layer_token_embd.weight"] = value
            continue
        if any(word in source for word in (".experts.", "put_linear")):
            made = _experts(source, value, c)
        else:
            made = _block_tensors(source, gguf_name(source, architecture), value, c, architecture)
        tensors |= {f"blk.{layer}.{name}" if layer else name: each for name, each in made.items()}
    if architecture == "bailingmoe2":
        stack(tensors, "attn_qkv", ("attn_q", "attn_k", "attn_v"))
    if c.tie_word_embeddings:
        tensors.pop("output.weight", None)
    if rope_of(c)["rope_type"] == "llama3":
        plain = c.rope_parameters["rope_theta"] ** -np.linspace(0, 1, c.head_dim // 2, endpoint=False)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    return {name: np.ascontiguousarray(value) for name, value in tensors.items()}


def stack(tensors, stem, part_stems):
    """Joins some matrices, and their biases, in each block that has them all."""
    for layer, ending in itertools.product(range(len(tensors)), ("weight", "bias")):
        names = [f"blk.{layer}.{part}.{ending}" for part in part_stems]
        if all(name in tensors for name in names):
            tensors[f"blk.{layer}.{stem}.{ending}"] = np.concatenate([tensors.pop(name) for name in names])


def write_gguf(path, model, family, kind="F32", edit_keys=None, edit_tensors=None, **writer_options):
    architecture = FAMILIES[family][1]
    out, tensors = gguf.GGUFWriter(path, architecture, **writer_options), _tensors(model, architecture)
    add_settings(out, model, architecture)
    add_tokenizer(out)
    if edit_keys:
        edit_keys(out)
    if edit_tensors:
        edit_tensors(tensors)
    for name, value in tensors.items():
        if name.endswith("tid2eid.weight"):
            out.add_tensor(name, value.astype(np.int32))
            continue
        held = stored_type(name, value.shape, kind)
        out.add_tensor(name, gguf.quantize(value, held), raw_dtype=held)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
