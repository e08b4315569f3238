"""GGUF files with real models' shapes and random weights. They say nothing sensible: they are for speed and memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
Entry = tuple[str, tuple[int, ...], Type]


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocabulary: int
    ends: Type  # of the embeddings and the output layer
    keys: dict[str, Any]
    block: Callable[[dict[str, Any], int], Iterator[Entry]]

    def tensors(self, layers: int) -> Iterator[Entry]:
        hidden = self.keys["embedding_length"]
        yield from ((f"{name}.weight", (self.vocabulary, hidden), self.ends) for name in ("token_embd", "output"))
        yield "output_norm.weight", (hidden,), Type.F32
        for layer in range(layers):
            for name, shape, kind in self.block(self.keys, layer):
                yield f"blk.{layer}.{name}{'' if '.' in name or name == 'ssm_a' else '.weight'}", shape, kind


def _vectors(size: int, *names: str) -> Iterator[Entry]:
    return ((name, (size,), Type.F32) for name in names)


def _expert(suffix: str, hidden: int, width: int, kind: Type, *count: int) -> Iterator[Entry]:
    yield from ((f"ffn_{part}{suffix}", (*count, width, hidden), kind) for part in ("gate", "up"))
    yield f"ffn_down{suffix}", (*count, hidden, width), kind


def _routed(keys: dict[str, Any], kind: Type) -> Iterator[Entry]:
    hidden, count = keys["embedding_length"], keys["expert_count"]
    yield "ffn_gate_inp", (count, hidden), Type.F32
    yield from _expert("_exps", hidden, keys["expert_feed_forward_length"], kind, count)


def _attention(keys: dict[str, Any], kind: Type) -> Iterator[Entry]:
    hidden, size = keys["embedding_length"], keys["attention.key_length"]
    queries, others = size * keys["attention.head_count"], size * keys["attention.head_count_kv"]
    yield from ((f"attn_{part}", (queries if part == "q" else others, hidden), kind) for part in "qkv")
    yield "attn_output", (hidden, queries), kind


def _qwen3(keys: dict[str, Any], layer: int) -> Iterator[Entry]:
    yield from (*_attention(keys, Type.Q4_0), *_routed(keys, Type.Q4_0))
    yield from (*_vectors(2048, "attn_norm", "ffn_norm"), *_vectors(128, "attn_q_norm", "attn_k_norm"))


def _gpt_oss(keys: dict[str, Any], layer: int) -> Iterator[Entry]:
    """With the types of its published file."""
    matrices = [*_attention(keys, Type.Q8_0), *_routed(keys, Type.MXFP4)]
    yield from (*matrices, *((f"{name}.bias", shape[:-1], Type.F32) for name, shape, _ in matrices))
    yield from (*_vectors(2880, "attn_norm", "post_attention_norm"), *_vectors(64, "attn_sinks"))


def _deepseek(keys: dict[str, Any], layer: int) -> Iterator[Entry]:
    hidden, heads, rank, kind = keys["embedding_length"], keys["attention.head_count"], 512, Type.Q4_0
    yield from (*_vectors(hidden, "attn_norm", "ffn_norm"), *_vectors(rank, "attn_kv_a_norm"))
    if short := keys["attention.q_lora_rank"]:
        yield from (("attn_q_a", (short, hidden), kind), *_vectors(short, "attn_q_a_norm"))
    yield "attn_q_b" if short else "attn_q", (heads * 192, short or hidden), kind
    yield from (("attn_kv_a_mqa", (rank + 64, hidden), kind), ("attn_output", (hidden, heads * 128), kind))
    yield from (("attn_k_b", (heads, rank, 128), kind), ("attn_v_b", (heads, 128, rank), kind))
    if layer < keys["leading_dense_block_count"]:
        yield from _expert("", hidden, keys["feed_forward_length"], kind)
        return
    yield from _expert("_shexp", hidden, keys["expert_shared_count"] * keys["expert_feed_forward_length"], kind)
    yield from (*_routed(keys, kind), *_vectors(keys["expert_count"], *["exp_probs_b.bias"] * bool(short)))


def _qwen35(keys: dict[str, Any], layer: int) -> Iterator[Entry]:
    hidden, kind = keys["embedding_length"], Type.Q4_0
    yield from (*_vectors(hidden, "attn_norm", "post_attention_norm", "ffn_gate_inp_shexp"), *_routed(keys, kind))
    yield from _expert("_shexp", hidden, keys["expert_shared_feed_forward_length"], kind)
    if (layer + 1) % keys["full_attention_interval"] == 0:
        for name, (columns, depth), _ in _attention(keys, kind):
            yield name, (2 * columns if name == "attn_q" else columns, depth), kind  # with the heads' gates
        yield from _vectors(keys["attention.key_length"], "attn_q_norm", "attn_k_norm")
        return
    size, heads, inner = keys["ssm.state_size"], keys["ssm.time_step_rank"], keys["ssm.inner_size"]
    mixed = inner + 2 * keys["ssm.group_count"] * size
    widths = {"attn_qkv": mixed, "attn_gate": inner, "ssm_alpha": heads, "ssm_beta": heads}
    yield from ((name, (count, hidden), kind) for name, count in widths.items())
    yield from (("ssm_out", (hidden, inner), kind), ("ssm_conv1d", (mixed, keys["ssm.conv_kernel"]), Type.F32))
    yield from (*_vectors(heads, "ssm_a", "ssm_dt.bias"), *_vectors(size, "ssm_norm"))


def _sizes(hidden: int, heads: tuple[int, int], experts: tuple[int, int], widths: tuple[int, int]) -> dict[str, Any]:
    return {
        "embedding_length": hidden,
        **dict(zip(("attention.head_count", "attention.head_count_kv"), heads, strict=True)),
        **dict(zip(("expert_count", "expert_used_count"), experts, strict=True)),
        **dict(zip(("feed_forward_length", "expert_feed_forward_length"), widths, strict=True)),
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _heads(size: int, length: int, base: float, yarn: float = 0) -> dict[str, Any]:
    scaling = {"type": "yarn", "factor": yarn, "original_context_length": 4096} if yarn else {}
    keys = {"attention.key_length": size, "attention.value_length": size, "context_length": length}
    return keys | {"rope.freq_base": base} | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _latent(query_rank: int, dense: int, shared: int) -> dict[str, Any]:
    lengths = {"value_length": 512, "key_length_mla": 192, "value_length_mla": 128, "kv_lora_rank": 512}
    return {
        **_heads(576, 163840, 1e4, 40.0),
        **{f"attention.{key}": value for key, value in (lengths | {"q_lora_rank": query_rank}).items()},
        "rope.dimension_count": 64,
        "rope.scaling.yarn_log_multiplier": 0.1,
        "leading_dense_block_count": dense,
        "expert_shared_count": shared,
    }


_QWEN3 = _sizes(2048, (32, 4), (128, 8), (6144, 768)) | _heads(128, 40960, 1e6)
_GPT_OSS = _sizes(2880, (64, 8), (32, 4), (2880, 2880)) | _heads(64, 131072, 15e4, 32.0)
_LITE = _sizes(2048, (16, 1), (64, 6), (10944, 1408)) | _latent(0, 1, 2)
_V3 = _sizes(7168, (128, 1), (256, 8), (18432, 2048)) | _latent(1536, 3, 1)
_V3 |= {"expert_gating_func": 2, "expert_group_count": 8, "expert_group_used_count": 4}
_DELTA = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
_QWEN35 = _sizes(2048, (16, 2), (256, 8), (512, 512)) | _heads(256, 262144, 1e7)
_QWEN35 |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4}
_QWEN35 |= {"expert_shared_feed_forward_length": 512} | {f"ssm.{key}": value for key, value in _DELTA.items()}
SHAPES = {
    "qwen3": Shape("qwen3moe", 151936, Type.Q4_0, _QWEN3, _qwen3),  # Qwen3-30B-A3B has 48 layers,
    "qwen35": Shape("qwen35moe", 248320, Type.Q4_0, _QWEN35, _qwen35),  # Qwen3.5-35B-A3B 40,
    "gptoss": Shape("gpt-oss", 201088, Type.Q8_0, _GPT_OSS | {"attention.sliding_window": 128}, _gpt_oss),  # 20b 24,
    "deepseek2": Shape("deepseek2", 102400, Type.Q4_0, _LITE, _deepseek),  # V2-Lite 27,
    "deepseek3": Shape("deepseek2", 129280, Type.Q4_0, _V3, _deepseek),  # and V3 61.
}


def _random(rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    """Weights are centred, and outputs about as large as inputs, which keeps the routing spread out."""
    if name.endswith("ssm_a"):  # The logarithm of a decay.
        return -rng.uniform(0.01, 1, shape).astype(np.float32)
    if kind == Type.F32:
        return (np.ones(shape) if "norm" in name else rng.normal(0, 0.02, shape)).astype(np.float32)
    size = 1 if "token_embd" in name else (0.3 if "attn_output" in name else 0.9) * shape[-1] ** -0.5
    count = math.prod(shape) // 32
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(size / 3))
    else:
        scales = rng.uniform(0.5, 1.5, count) * rng.choice([-size, size], count) / (4.6 if kind == Type.Q4_0 else 74)
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(count, 2)
    return blocks


def write_shape(
    path: Path, name: str, layers: int, add_tokenizer: Callable[[gguf.GGUFWriter, int], None], has_weights: bool = True
) -> None:
    """Without weights, the file has a hole where they would be."""
    shape, rng = SHAPES[name], np.random.default_rng(0)
    out = gguf.GGUFWriter(path, shape.architecture)
    out.add_name(f"{name}-shape-{layers}-layers-random")
    for key, value in (shape.keys | {"block_count": layers}).items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{shape.architecture}.{key}", value, kind)
    add_tokenizer(out, shape.vocabulary)
    tensors, total = list(shape.tensors(layers)), 0
    for tensor, sizes, held in tensors:
        weights, block_bytes = gguf.GGML_QUANT_SIZES[held]
        total += (size := math.prod(sizes) // weights * block_bytes) + out.data_alignment
        out.add_tensor_info(tensor, sizes, np.dtype(np.float32), size, held)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for entry in tensors if has_weights else ():
        out.write_tensor_data(_random(rng, *entry))
    out.close()
    if not has_weights:
        with open(path, "ab") as file:
            file.truncate(file.tell() + total)
