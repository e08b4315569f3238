"""A model in a Hugging Face folder, given GGUF's tensor names."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import architectures
from numoe.checkpoint.files import read_json
from numoe.checkpoint.model import Checkpoint, Config, Tensor
from numoe.checkpoint.safetensors_file import read_tensors, weight_files
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.weight_types import F32, Q4_0, Q8_0, WeightType
from numoe.errors import InputError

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
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.router.layer": "ffn_gate_inp",
    "mlp.input_linear": "ffn_gate_up_exps",
    "mlp.output_linear": "ffn_down_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_BLOCK = re.compile(r"model\.layers\.(\d{1,9})\.(.+)")
_EXPERT = re.compile(r"mlp\.experts\.(\d{1,9})\.(gate|up|down)_proj")


def read(folder: Path, quantize: str) -> Checkpoint:
    if not (folder / "config.json").exists():
        hint = next((f" Give a file in it, such as {file.name}." for file in sorted(folder.glob("*.gguf"))), "")
        raise InputError(f"{folder} has no config.json, so it is not a Hugging Face model folder.{hint}")
    config = read_config(folder / "config.json")
    stored = {name: tensor for file in weight_files(folder) for name, tensor in read_tensors(file).items()}
    tensors = {name: replace(t, held_as=_held_as(name, t, quantize)) for name, t in _rename(stored, folder).items()}
    return Checkpoint(folder, config, tensors)


def read_config(path: Path) -> Config:
    keys = Settings(read_json(path), path)
    architecture = architectures.find(keys.get("model_type", str), path)
    rope = Settings(keys.optional("rope_scaling", dict) or keys.optional("rope_parameters", dict) or {}, path)
    _refuse_unsupported(keys, rope, path)
    hidden, heads = keys.get("hidden_size", int), keys.get("num_attention_heads", int)
    head_size = keys.get("head_dim", int, hidden // max(1, heads))
    config = Config(
        architecture=architecture.name,
        layers=keys.get("num_hidden_layers", int),
        hidden=hidden,
        heads=heads,
        kv_heads=keys.get("num_key_value_heads", int, heads),
        head_size=head_size,
        experts=keys.optional("num_experts", int) or keys.get("num_local_experts", int),
        top_k=keys.get("num_experts_per_tok", int),
        expert_width=keys.optional("moe_intermediate_size", int) or keys.get("intermediate_size", int),
        vocabulary=keys.get("vocab_size", int),
        context_length=keys.get("max_position_embeddings", int),
        norm_epsilon=keys.get("rms_norm_eps", float, 1e-6),
        rope_base=rope.optional("rope_theta", float) or keys.get("rope_theta", float, 10000.0),
        adjacent_rope=False,
        normalise_routes=architecture.always_normalises_routes or keys.get("norm_topk_prob", bool, False),
        attention_scale=keys.get("attention_multiplier", float, min(max(1, head_size), 1 << 30) ** -0.5),
        embedding_scale=keys.get("embedding_multiplier", float, 1.0),
        residual_scale=keys.get("residual_multiplier", float, 1.0),
        logit_divisor=keys.get("logits_scaling", float, 1.0),
    )
    return architectures.check_config(config, path)


def _refuse_unsupported(keys: Settings, rope: Settings, path: Path) -> None:
    scaling = rope.optional("rope_type", str) or rope.get("type", str, "default")
    activation = keys.get("hidden_act", str, "silu")
    features = {
        f"the rope scaling {scaling!r}": scaling != "default",
        f"the activation {activation!r}": activation not in ("silu", "swish"),
        "a sliding window": keys.get("use_sliding_window", bool, False),
        "a quantization_config": keys.optional("quantization_config", dict),
    }
    for feature, is_used in features.items():
        if is_used:
            raise architectures.unsupported(path, feature)


def _rename(stored: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """A name that has no GGUF counterpart stays as it is, for the check that follows to report."""
    tensors: dict[str, Tensor] = {}
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        stem = name.removesuffix(".weight").replace("block_sparse_moe", "mlp")
        block = _BLOCK.fullmatch(stem)
        if block and (expert := _EXPERT.fullmatch(block[2])):
            experts[f"blk.{block[1]}.ffn_{expert[2]}_exps.weight"][int(expert[1])] = tensor
        elif block and _BLOCK_NAMES.get(block[2]) == "ffn_gate_up_exps" and len(tensor.shape) == 3:
            gate, up = (f"blk.{block[1]}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            tensors[gate], tensors[up] = tensor.halves()
        elif block and block[2] in _BLOCK_NAMES:
            tensors[f"blk.{block[1]}.{_BLOCK_NAMES[block[2]]}.weight"] = tensor
        elif not name.endswith("rotary_emb.inv_freq"):
            tensors[f"{_MODEL_NAMES[stem]}.weight" if stem in _MODEL_NAMES else name] = tensor
    return tensors | {name: _stack(name, parts, folder) for name, parts in experts.items()}


def _stack(name: str, parts: dict[int, Tensor], folder: Path) -> Tensor:
    if set(parts) != set(range(len(parts))) or len({(part.shape, part.type) for part in parts.values()}) > 1:
        raise InputError(f"{folder}: the experts of {name} are incomplete, or differ in shape or type.")
    extents = tuple(parts[index].extents[0] for index in range(len(parts)))
    return replace(parts[0], shape=(len(parts), *parts[0].shape), extents=extents)


def _held_as(name: str, tensor: Tensor, quantize: str) -> WeightType:
    if len(tensor.shape) < 2 or "ffn_gate_inp" in name:
        return F32
    if quantize == "none" or tensor.shape[-1] % Q8_0.block_weights:
        return tensor.type
    # The output layer loses the most to rounding, and the embeddings may be tied to it.
    return Q4_0 if quantize == "q4_0" and name.startswith("blk.") else Q8_0
