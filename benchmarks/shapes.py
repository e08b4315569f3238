"""GGUF files with real models' shapes and random weights. They say nothing sensible: they are for speed and memory.

The order of the tensors decides which random numbers each gets, so changing it changes the files.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

GgmlType = gguf.GGMLQuantizationType
Metadata = dict[str, Any]  # GGUF keys, without the architecture's prefix.


class TensorShape(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: GgmlType

    @property
    def size(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    vocabulary: int
    embedding_type: GgmlType  # The output layer has this type too.
    metadata: Metadata
    block: Callable[[Metadata, int], Iterator[TensorShape]]  # It leaves out "blk.N." and ".weight" from the names.

    def tensors(self, layers: int) -> Iterator[TensorShape]:
        hidden = self.metadata["embedding_length"]
        yield TensorShape("token_embd.weight", (self.vocabulary, hidden), self.embedding_type)
        yield TensorShape("output.weight", (self.vocabulary, hidden), self.embedding_type)
        yield TensorShape("output_norm.weight", (hidden,), GgmlType.F32)
        for layer in range(layers):
            for tensor in self.block(self.metadata, layer):
                suffix = "" if "." in tensor.name or tensor.name == "ssm_a" else ".weight"
                yield tensor._replace(name=f"blk.{layer}.{tensor.name}{suffix}")


def _vectors(size: int, *names: str) -> Iterator[TensorShape]:
    for name in names:
        yield TensorShape(name, (size,), GgmlType.F32)


def _feed_forward(suffix: str, hidden: int, width: int, kind: GgmlType, *experts: int) -> Iterator[TensorShape]:
    yield TensorShape(f"ffn_gate{suffix}", (*experts, width, hidden), kind)
    yield TensorShape(f"ffn_up{suffix}", (*experts, width, hidden), kind)
    yield TensorShape(f"ffn_down{suffix}", (*experts, hidden, width), kind)


def _routed_experts(metadata: Metadata, kind: GgmlType) -> Iterator[TensorShape]:
    hidden = metadata["embedding_length"]
    count = metadata["expert_count"]
    yield TensorShape("ffn_gate_inp", (count, hidden), GgmlType.F32)
    yield from _feed_forward("_exps", hidden, metadata["expert_feed_forward_length"], kind, count)


def _attention(metadata: Metadata, kind: GgmlType, has_gates: bool = False) -> Iterator[TensorShape]:
    hidden = metadata["embedding_length"]
    query_width = metadata["attention.key_length"] * metadata["attention.head_count"]
    kv_width = metadata["attention.key_length"] * metadata["attention.head_count_kv"]
    yield TensorShape("attn_q", (2 * query_width if has_gates else query_width, hidden), kind)
    yield TensorShape("attn_k", (kv_width, hidden), kind)
    yield TensorShape("attn_v", (kv_width, hidden), kind)
    yield TensorShape("attn_output", (hidden, query_width), kind)


def _delta_net(metadata: Metadata, kind: GgmlType) -> Iterator[TensorShape]:
    hidden = metadata["embedding_length"]
    head_size = metadata["ssm.state_size"]
    value_heads = metadata["ssm.time_step_rank"]
    value_width = metadata["ssm.inner_size"]
    convolved = value_width + 2 * metadata["ssm.group_count"] * head_size
    yield TensorShape("attn_qkv", (convolved, hidden), kind)
    yield TensorShape("attn_gate", (value_width, hidden), kind)
    yield TensorShape("ssm_alpha", (value_heads, hidden), kind)
    yield TensorShape("ssm_beta", (value_heads, hidden), kind)
    yield TensorShape("ssm_out", (hidden, value_width), kind)
    yield TensorShape("ssm_conv1d", (convolved, metadata["ssm.conv_kernel"]), GgmlType.F32)
    yield from _vectors(value_heads, "ssm_a", "ssm_dt.bias")
    yield from _vectors(head_size, "ssm_norm")


def _qwen3_block(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    yield from _attention(metadata, GgmlType.Q4_0)
    yield from _routed_experts(metadata, GgmlType.Q4_0)
    yield from _vectors(metadata["embedding_length"], "attn_norm", "ffn_norm")
    yield from _vectors(metadata["attention.key_length"], "attn_q_norm", "attn_k_norm")


def _gpt_oss_block(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    """The types are those of its published file."""
    matrices = [*_attention(metadata, GgmlType.Q8_0), *_routed_experts(metadata, GgmlType.MXFP4)]
    yield from matrices
    for matrix in matrices:
        yield TensorShape(f"{matrix.name}.bias", matrix.shape[:-1], GgmlType.F32)
    yield from _vectors(metadata["embedding_length"], "attn_norm", "post_attention_norm")
    yield from _vectors(metadata["attention.head_count"], "attn_sinks")


def _deepseek_block(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    heads = metadata["attention.head_count"]
    kv_rank = metadata["attention.kv_lora_rank"]
    query_rank = metadata["attention.q_lora_rank"]
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield from _vectors(kv_rank, "attn_kv_a_norm")
    if query_rank:
        yield TensorShape("attn_q_a", (query_rank, hidden), kind)
        yield from _vectors(query_rank, "attn_q_a_norm")
        yield TensorShape("attn_q_b", (heads * 192, query_rank), kind)
    else:
        yield TensorShape("attn_q", (heads * 192, hidden), kind)
    yield TensorShape("attn_kv_a_mqa", (kv_rank + 64, hidden), kind)
    yield TensorShape("attn_output", (hidden, heads * 128), kind)
    yield TensorShape("attn_k_b", (heads, kv_rank, 128), kind)
    yield TensorShape("attn_v_b", (heads, 128, kv_rank), kind)

    if layer < metadata["leading_dense_block_count"]:
        yield from _feed_forward("", hidden, metadata["feed_forward_length"], kind)
        return
    shared_width = metadata["expert_shared_count"] * metadata["expert_feed_forward_length"]
    yield from _feed_forward("_shexp", hidden, shared_width, kind)
    yield from _routed_experts(metadata, kind)
    if "expert_gating_func" in metadata:  # V3's sigmoid router has a bias.
        yield from _vectors(metadata["expert_count"], "exp_probs_b.bias")


def _qwen35_block(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    yield from _vectors(hidden, "attn_norm", "post_attention_norm", "ffn_gate_inp_shexp")
    yield from _routed_experts(metadata, kind)
    yield from _feed_forward("_shexp", hidden, metadata["expert_shared_feed_forward_length"], kind)
    if (layer + 1) % metadata["full_attention_interval"] == 0:
        yield from _attention(metadata, kind, has_gates=True)
        yield from _vectors(metadata["attention.key_length"], "attn_q_norm", "attn_k_norm")
    else:
        yield from _delta_net(metadata, kind)


def _sizes(
    *, hidden: int, heads: int, kv_heads: int, experts: int, top_k: int, dense_width: int, expert_width: int
) -> Metadata:
    return {
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "expert_count": experts,
        "expert_used_count": top_k,
        "feed_forward_length": dense_width,
        "expert_feed_forward_length": expert_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _heads(*, size: int, context: int, rope_base: float) -> Metadata:
    return {
        "attention.key_length": size,
        "attention.value_length": size,
        "context_length": context,
        "rope.freq_base": rope_base,
    }


def _yarn(factor: float) -> Metadata:
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, "rope.scaling.original_context_length": 4096}


def _deepseek(*, query_rank: int, dense_blocks: int, shared_experts: int) -> Metadata:
    return {
        **_heads(size=576, context=163840, rope_base=1e4),
        **_yarn(40.0),
        "attention.value_length": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "attention.kv_lora_rank": 512,
        "attention.q_lora_rank": query_rank,
        "rope.dimension_count": 64,
        "rope.scaling.yarn_log_multiplier": 0.1,
        "leading_dense_block_count": dense_blocks,
        "expert_shared_count": shared_experts,
    }


# Qwen3-30B-A3B, which has 48 layers.
_QWEN3 = {
    **_sizes(hidden=2048, heads=32, kv_heads=4, experts=128, top_k=8, dense_width=6144, expert_width=768),
    **_heads(size=128, context=40960, rope_base=1e6),
}
# Qwen3.5-35B-A3B, which has 40 layers.
_QWEN35 = {
    **_sizes(hidden=2048, heads=16, kv_heads=2, experts=256, top_k=8, dense_width=512, expert_width=512),
    **_heads(size=256, context=262144, rope_base=1e7),
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": 4,
    "expert_shared_feed_forward_length": 512,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
# gpt-oss-20b, which has 24 layers.
_GPT_OSS = {
    **_sizes(hidden=2880, heads=64, kv_heads=8, experts=32, top_k=4, dense_width=2880, expert_width=2880),
    **_heads(size=64, context=131072, rope_base=15e4),
    **_yarn(32.0),
    "attention.sliding_window": 128,
}
# DeepSeek-V2-Lite, which has 27 layers.
_DEEPSEEK_V2_LITE = {
    **_sizes(hidden=2048, heads=16, kv_heads=1, experts=64, top_k=6, dense_width=10944, expert_width=1408),
    **_deepseek(query_rank=0, dense_blocks=1, shared_experts=2),
}
# DeepSeek-V3, which has 61 layers.
_DEEPSEEK_V3 = {
    **_sizes(hidden=7168, heads=128, kv_heads=1, experts=256, top_k=8, dense_width=18432, expert_width=2048),
    **_deepseek(query_rank=1536, dense_blocks=3, shared_experts=1),
    "expert_gating_func": 2,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
}
SHAPES = {
    "qwen3": ModelShape("qwen3moe", 151936, GgmlType.Q4_0, _QWEN3, _qwen3_block),
    "qwen35": ModelShape("qwen35moe", 248320, GgmlType.Q4_0, _QWEN35, _qwen35_block),
    "gptoss": ModelShape("gpt-oss", 201088, GgmlType.Q8_0, _GPT_OSS, _gpt_oss_block),
    "deepseek2": ModelShape("deepseek2", 102400, GgmlType.Q4_0, _DEEPSEEK_V2_LITE, _deepseek_block),
    "deepseek3": ModelShape("deepseek2", 129280, GgmlType.Q4_0, _DEEPSEEK_V3, _deepseek_block),
}

_CODE_DEVIATIONS = {GgmlType.Q4_0: 4.6, GgmlType.Q8_0: 74, GgmlType.MXFP4: 3}  # Those of uniformly random codes.


def _deviation_of(tensor: TensorShape) -> float:
    """Makes a matrix's outputs about as large as its inputs, which keeps the routing spread out."""
    if "token_embd" in tensor.name:
        return 1
    gain = 0.3 if "attn_output" in tensor.name else 0.9
    return float(gain * tensor.shape[-1] ** -0.5)


def _random_data(rng: np.random.Generator, tensor: TensorShape) -> np.ndarray:
    if tensor.name.endswith("ssm_a"):  # It is the logarithm of a decay.
        return -rng.uniform(0.01, 1, tensor.shape).astype(np.float32)
    if "norm" in tensor.name:
        return np.ones(tensor.shape, np.float32)
    if tensor.type == GgmlType.F32:
        return rng.normal(0, 0.02, tensor.shape).astype(np.float32)

    deviation = _deviation_of(tensor)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
    count = math.prod(tensor.shape) // block_weights
    blocks = rng.integers(0, 256, (count, block_bytes), np.uint8)
    if tensor.type == GgmlType.MXFP4:  # Its scale is a bare exponent.
        blocks[:, 0] = 127 + round(math.log2(deviation / _CODE_DEVIATIONS[tensor.type]))
    else:  # The scales' random signs centre the weights.
        deviations = rng.uniform(0.5, 1.5, count) * rng.choice([-deviation, deviation], count)
        scales = deviations / _CODE_DEVIATIONS[tensor.type]
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(count, 2)
    return blocks


def write_shape(
    path: Path, name: str, layers: int, add_tokenizer: Callable[[gguf.GGUFWriter, int], None], has_weights: bool = True
) -> None:
    """Without weights, the file has a hole where they would be."""
    model = SHAPES[name]
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_name(f"{name}-shape-{layers}-layers-random")
    metadata = {**model.metadata, "block_count": layers}
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    add_tokenizer(writer, model.vocabulary)
    tensors = list(model.tensors(layers))
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    if has_weights:
        rng = np.random.default_rng(0)
        for tensor in tensors:
            writer.write_tensor_data(_random_data(rng, tensor))
        writer.close()
    else:
        writer.close()
        hole = sum(tensor.size + writer.data_alignment for tensor in tensors)
        with open(path, "ab") as file:
            file.truncate(file.tell() + hole)
