"""Tiny random models, made by transformers, which is also the reference for what they should say.

No size is a multiple of a tile unless a format needs it to be, and every multiplier matters.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY, CONTEXT = 403, 8192
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TRAINING_TEXT = (
    "The quick brown fox jumps over the lazy dog, and the other experts are mixed with the rest of their "
    "weights. Each token chooses several of them. Übermäßig große Wörter, 你好世界 and 12345 numbers."
)

_COMMON = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "rms_norm_eps": 1e-5}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SETTINGS = {
    "granitemoe": {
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
    "qwen3moe": {
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 48,
        "moe_intermediate_size": 80,
        "num_experts": 9,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
        "rope_theta": 2000.0,
    },
}
_CONFIGS = {"granitemoe": transformers.GraniteMoeConfig, "qwen3moe": transformers.Qwen3MoeConfig}


def make_model(family, **changes):
    """The weights depend only on the family and the shapes."""
    model = transformers.AutoModelForCausalLM.from_config(
        _CONFIGS[family](**_COMMON | _TOKENS | SETTINGS[family] | changes)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        gain = 2 if name.endswith("lm_head.weight") else 4 if "embed" in name and family == "qwen3moe" else 1
        parameter.data = 1 + noise / 4 if parameter.ndim == 1 else noise * gain * parameter.shape[-1] ** -0.5
    return model.eval()


def logprobs_of(model, tokens):
    """[position, token]"""
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].float().log_softmax(-1).numpy()


def scores_of(model, tokens):
    return logprobs_of(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]]


def make_tokenizer():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 30, special_tokens=CONTROL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator([_TRAINING_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token=CONTROL_TOKENS[0], chat_template=TEMPLATE
    )


def _gguf_tensors(model, family):
    """Named and laid out as llama.cpp's converter does it."""
    config, state = model.config, {name: value.numpy() for name, value in model.state_dict().items()}
    yield "token_embd", state["model.embed_tokens.weight"]
    yield "output_norm", state["model.norm.weight"]
    if not config.tie_word_embeddings:
        yield "output", state["lm_head.weight"]
    for i in range(config.num_hidden_layers):

        def find(*parts, layer=f"model.layers.{i}."):
            (value,) = (v for name, v in state.items() if name.startswith(layer) and any(p in name for p in parts))
            return value

        for name, heads in (("q", config.num_attention_heads), ("k", config.num_key_value_heads)):
            weight = find(f"{name}_proj")
            if family == "granitemoe":
                weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            else:
                yield f"blk.{i}.attn_{name}_norm", find(f"{name}_norm")
            yield f"blk.{i}.attn_{name}", weight
        gate, up = np.split(find("gate_up_proj", "input_linear"), 2, axis=1)
        yield from {
            f"blk.{i}.attn_v": find("v_proj"),
            f"blk.{i}.attn_output": find("o_proj"),
            f"blk.{i}.attn_norm": find("input_layernorm"),
            f"blk.{i}.ffn_norm": find("post_attention_layernorm"),
            f"blk.{i}.ffn_gate_inp": find("router", "mlp.gate."),
            f"blk.{i}.ffn_gate_exps": gate,
            f"blk.{i}.ffn_up_exps": up,
            f"blk.{i}.ffn_down_exps": find("down_proj", "output_linear"),
        }.items()


def stored_type(name, shape, kind):
    """As real files do, this keeps norms and routers in F32, and falls back to F16 for odd widths."""
    if len(shape) == 1 or "gate_inp" in name or "router" in name or "mlp.gate." in name:
        return gguf.GGMLQuantizationType.F32
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def round_weights(model, kind):
    """Leaves the model with the weights that a GGUF file of that type holds."""
    for name, parameter in model.named_parameters():
        held = stored_type(name, parameter.shape, kind)
        parameter.data = torch.tensor(gguf.dequantize(gguf.quantize(parameter.data.numpy(), held), held))
    return model


def write_gguf(path, model, family, kind="F32", edit_keys=None, edit_tensors=None, **writer_options):
    c, settings = model.config, SETTINGS[family]
    out = gguf.GGUFWriter(path, family, **writer_options)
    out.add_block_count(c.num_hidden_layers)
    out.add_context_length(c.max_position_embeddings)
    out.add_embedding_length(c.hidden_size)
    out.add_head_count(c.num_attention_heads)
    out.add_head_count_kv(c.num_key_value_heads)
    out.add_rope_freq_base(settings["rope_theta"])
    out.add_layer_norm_rms_eps(c.rms_norm_eps)
    out.add_expert_used_count(c.num_experts_per_tok)
    out.add_feed_forward_length(c.intermediate_size)
    if family == "granitemoe":
        out.add_expert_count(c.num_local_experts)
        out.add_attention_scale(c.attention_multiplier)
        out.add_embedding_scale(c.embedding_multiplier)
        out.add_residual_scale(c.residual_multiplier)
        out.add_logit_scale(c.logits_scaling)
    else:
        out.add_expert_count(c.num_experts)
        out.add_expert_feed_forward_length(c.moe_intermediate_size)
        out.add_key_length(c.head_dim)
        out.add_value_length(c.head_dim)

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
    if edit_keys:
        edit_keys(out)

    tensors = {f"{name}.weight": np.ascontiguousarray(value) for name, value in _gguf_tensors(model, family)}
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


@dataclass
class TinyModel:
    family: str
    reference: torch.nn.Module
    safetensors: Path
    gguf: Path


def save(family, folder):
    model = make_model(family)
    model.save_pretrained(folder / family)
    make_tokenizer().save_pretrained(folder / family)
    return TinyModel(family, model, folder / family, write_gguf(folder / f"{family}.gguf", model, family))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(len(CONTROL_TOKENS), VOCABULARY, count).tolist()
