"""The tensors of a block in each family's GGUF files. The names leave out "blk.N." and ".weight".

The order of the tensors decides which random numbers each gets, so changing it changes the files.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf

GgmlType = gguf.GGMLQuantizationType
Metadata = dict[str, Any]  # GGUF keys, without the architecture's prefix.


class ByBlock(list[Any]):
    """A key's values for each of the whole model's blocks."""


class TensorShape(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: GgmlType

    @property
    def size(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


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
    heads = metadata["attention.head_count"]
    kv_heads = metadata["attention.head_count_kv"]
    key_size = metadata["attention.key_length"]
    value_size = metadata["attention.value_length"]
    query_width = heads * key_size
    yield TensorShape("attn_q", (2 * query_width if has_gates else query_width, hidden), kind)
    yield TensorShape("attn_k", (kv_heads * key_size, hidden), kind)
    yield TensorShape("attn_v", (kv_heads * value_size, hidden), kind)
    yield TensorShape("attn_output", (hidden, heads * value_size), kind)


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


def qwen3(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    yield from _attention(metadata, GgmlType.Q4_0)
    yield from _routed_experts(metadata, GgmlType.Q4_0)
    yield from _vectors(metadata["embedding_length"], "attn_norm", "ffn_norm")
    yield from _vectors(metadata["attention.key_length"], "attn_q_norm", "attn_k_norm")


def gpt_oss(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    """The types are those of its published file."""
    matrices = [*_attention(metadata, GgmlType.Q8_0), *_routed_experts(metadata, GgmlType.MXFP4)]
    yield from matrices
    for matrix in matrices:
        yield TensorShape(f"{matrix.name}.bias", matrix.shape[:-1], GgmlType.F32)
    yield from _vectors(metadata["embedding_length"], "attn_norm", "post_attention_norm")
    yield from _vectors(metadata["attention.head_count"], "attn_sinks")


def deepseek(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    heads = metadata["attention.head_count"]
    kv_rank = metadata["attention.kv_lora_rank"]
    query_rank = metadata["attention.q_lora_rank"]
    query_size = metadata["attention.key_length_mla"]
    value_size = metadata["attention.value_length_mla"]
    rotated = metadata["rope.dimension_count"]
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield from _vectors(kv_rank, "attn_kv_a_norm")
    if query_rank:
        yield TensorShape("attn_q_a", (query_rank, hidden), kind)
        yield from _vectors(query_rank, "attn_q_a_norm")
        yield TensorShape("attn_q_b", (heads * query_size, query_rank), kind)
    else:
        yield TensorShape("attn_q", (heads * query_size, hidden), kind)
    yield TensorShape("attn_kv_a_mqa", (kv_rank + rotated, hidden), kind)
    yield TensorShape("attn_output", (hidden, heads * value_size), kind)
    yield TensorShape("attn_k_b", (heads, kv_rank, query_size - rotated), kind)
    yield TensorShape("attn_v_b", (heads, value_size, kv_rank), kind)
    yield from _shared_and_routed(metadata, layer)


def qwen35(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    yield from _vectors(hidden, "attn_norm", "post_attention_norm", "ffn_gate_inp_shexp")
    yield from _routed_experts(metadata, kind)
    yield from _feed_forward("_shexp", hidden, metadata["expert_shared_feed_forward_length"], kind)
    yield from _qwen35_attention(metadata, layer)


def _qwen35_attention(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    if (layer + 1) % metadata["full_attention_interval"] == 0:
        yield from _attention(metadata, kind, has_gates=True)
        yield from _vectors(metadata["attention.key_length"], "attn_q_norm", "attn_k_norm")
    else:
        yield from _delta_net(metadata, kind)


def _of_block(metadata: Metadata, layer: int) -> Metadata:
    """Replaces each list that has a value for every block by this block's value."""
    return {key: value[layer] if isinstance(value, ByBlock) else value for key, value in metadata.items()}


def _shared_and_routed(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    """These are DeepSeek-V3's feed-forward networks, which many others have taken up."""
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    if layer < metadata.get("leading_dense_block_count", 0):
        yield from _feed_forward("", hidden, metadata["feed_forward_length"], kind)
        return
    shared_width = metadata.get("expert_shared_count", 0) * metadata["expert_feed_forward_length"]
    if shared_width:
        yield from _feed_forward("_shexp", hidden, shared_width, kind)
    yield from _routed_experts(metadata, kind)
    if "expert_gating_func" in metadata:  # A sigmoid router has a bias.
        yield from _vectors(metadata["expert_count"], "exp_probs_b.bias")


def qwen35_dense(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    hidden = metadata["embedding_length"]
    yield from _vectors(hidden, "attn_norm", "post_attention_norm")
    yield from _feed_forward("", hidden, metadata["feed_forward_length"], GgmlType.Q4_0)
    yield from _qwen35_attention(metadata, layer)


def stream_gater(metadata: Metadata, stem: str) -> Iterator[TensorShape]:
    width = metadata["hyper_connection.count"] * metadata["embedding_length"]
    rank = metadata["hyper_connection.low_rank"]
    yield from _vectors(width, f"{stem}_norm")
    yield TensorShape(f"{stem}_down", (rank, width), GgmlType.Q4_0)
    yield TensorShape(f"{stem}_up", (width, rank), GgmlType.Q4_0)


def qwen4(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    streams = metadata["hyper_connection.count"]
    for stem in ("hc_attn", "hc_ffn"):
        yield from stream_gater(metadata, stem)
        yield TensorShape(f"{stem}_inject", (streams, streams * hidden), kind)
    yield from (tensor for tensor in qwen35(metadata, layer) if tensor.name not in ("attn_norm", "post_attention_norm"))
    if metadata["attention.compress_ratios"][layer]:
        size = metadata["attention.indexer.key_length"]
        yield TensorShape("indexer.q_proj", (metadata["attention.indexer.head_count"] * size, hidden), kind)
        yield TensorShape("indexer.k_proj", (size, hidden), kind)
        yield from _vectors(size, "indexer.q_norm", "indexer.k_norm")
    if layer in metadata["ple.layers"]:
        looked_up = len(metadata["ple.head_offsets"]) * metadata["embedding_length_per_layer_input"]
        yield TensorShape("ple_key", (streams * hidden, looked_up), kind)
        yield TensorShape("ple_value", (hidden, looked_up), kind)
        yield TensorShape("ple_conv1d", (streams * hidden, metadata["ple.conv_kernel"]), GgmlType.F32)
        yield from _vectors(streams * hidden, "ple_norm_key", "ple_norm_query", "ple_norm_conv")


def gemma4(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    own = _of_block(metadata, layer)
    hidden = own["embedding_length"]
    slides = own["attention.sliding_window_pattern"]
    if slides:
        own["attention.key_length"] = own["attention.value_length"] = own["attention.key_length_swa"]
    yield from (tensor for tensor in _attention(own, kind) if slides or tensor.name != "attn_v")
    yield from _vectors(own["attention.key_length"], "attn_q_norm", "attn_k_norm")
    yield from _vectors(hidden, "attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2", "ffn_gate_inp.scale")
    yield from _vectors(hidden, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2")
    yield from _feed_forward("", hidden, own["feed_forward_length"], kind)
    yield from _routed_experts(own, kind)
    yield from _vectors(own["expert_count"], "ffn_down_exps.scale")
    yield from _vectors(1, "layer_output_scale")


def minimax(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    size = metadata["attention.key_length"]
    yield from _attention(metadata, GgmlType.Q4_0)
    yield from _vectors(size * metadata["attention.head_count"], "attn_q_norm")
    yield from _vectors(size * metadata["attention.head_count_kv"], "attn_k_norm")
    yield from _vectors(metadata["embedding_length"], "attn_norm", "ffn_norm")
    yield from _shared_and_routed(metadata, layer)


def nemotron(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    own = _of_block(metadata, layer)
    hidden = own["embedding_length"]
    yield from _vectors(hidden, "attn_norm")
    if own["feed_forward_length"]:
        gated = _shared_and_routed(own, layer)
        yield from (tensor for tensor in gated if tensor.name not in ("ffn_gate_shexp", "ffn_gate_exps"))
    elif own["attention.head_count_kv"]:
        yield from _attention(own, kind)
    else:
        heads = own["ssm.time_step_rank"]
        groups = own["ssm.group_count"]
        values = own["ssm.inner_size"]
        convolved = values + 2 * groups * own["ssm.state_size"]
        yield TensorShape("ssm_in", (values + convolved + heads, hidden), kind)
        yield TensorShape("ssm_out", (hidden, values), kind)
        yield TensorShape("ssm_conv1d", (convolved, own["ssm.conv_kernel"]), GgmlType.F32)
        yield from _vectors(convolved, "ssm_conv1d.bias")
        yield from _vectors(heads, "ssm_dt.bias")
        yield TensorShape("ssm_a", (heads, 1), GgmlType.F32)
        yield TensorShape("ssm_d", (heads, 1), GgmlType.F32)
        yield TensorShape("ssm_norm", (groups, values // groups), GgmlType.F32)


def stream_weigher(metadata: Metadata, stem: str, gates: int, scales: int) -> Iterator[TensorShape]:
    width = metadata["hyper_connection.count"] * metadata["embedding_length"]
    yield TensorShape(f"{stem}_fn", (gates, width), GgmlType.F32)
    yield from _vectors(gates, f"{stem}_base")
    yield from _vectors(scales, f"{stem}_scale")


def _mixed_streams(metadata: Metadata) -> Iterator[TensorShape]:
    streams = metadata["hyper_connection.count"]
    for stem in ("hc_attn", "hc_ffn"):
        yield from stream_weigher(metadata, stem, streams * (streams + 2), scales=3)


def _compressor(stem: str, hidden: int, size: int, ratio: int) -> Iterator[TensorShape]:
    width = 2 * size if ratio == 4 else size
    yield TensorShape(f"{stem}_kv", (width, hidden), GgmlType.Q8_0)
    yield TensorShape(f"{stem}_gate", (width, hidden), GgmlType.Q8_0)
    yield TensorShape(f"{stem}_ape", (ratio, width), GgmlType.F32)
    yield from _vectors(size, f"{stem}_norm")


def _indexer_queries(metadata: Metadata, kind: GgmlType) -> Iterator[TensorShape]:
    heads = metadata["attention.indexer.head_count"]
    queries = heads * metadata["attention.indexer.key_length"]
    yield TensorShape("indexer.attn_q_b", (queries, metadata["attention.q_lora_rank"]), kind)
    yield TensorShape("indexer.proj", (heads, metadata["embedding_length"]), kind)


def deepseek4(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    """The model was published with its experts in FP4, and the rest in 8 bits."""
    kind = GgmlType.Q8_0
    hidden = metadata["embedding_length"]
    size = metadata["attention.key_length"]
    heads = metadata["attention.head_count"]
    query_rank = metadata["attention.q_lora_rank"]
    groups = metadata["attention.output_group_count"]
    latents = groups * metadata["attention.output_lora_rank"]
    ratio = metadata["attention.compress_ratios"][layer]
    yield from _mixed_streams(metadata)
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield TensorShape("attn_q_a", (query_rank, hidden), kind)
    yield TensorShape("attn_q_b", (heads * size, query_rank), kind)
    yield TensorShape("attn_kv", (size, hidden), kind)
    yield TensorShape("attn_output_a", (latents, heads * size // groups), kind)
    yield TensorShape("attn_output_b", (hidden, latents), kind)
    yield from _vectors(query_rank, "attn_q_a_norm")
    yield from _vectors(size, "attn_kv_a_norm")
    yield from _vectors(heads, "attn_sinks")
    if ratio:
        yield from _compressor("attn_compressor", hidden, size, ratio)
    if ratio == 4:
        yield from _compressor("indexer_compressor", hidden, metadata["attention.indexer.key_length"], ratio)
        yield from _indexer_queries(metadata, kind)

    yield from _feed_forward("_shexp", hidden, metadata["expert_feed_forward_length"], kind)
    yield from _routed_experts(metadata, GgmlType.MXFP4)
    if layer < metadata["hash_layer_count"]:
        yield TensorShape("ffn_gate_tid2eid", (metadata["vocab_size"], metadata["expert_used_count"]), GgmlType.I32)
    else:
        yield from _vectors(metadata["expert_count"], "exp_probs_b.bias")


def indexed_deepseek(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    size = metadata["attention.indexer.key_length"]
    yield from deepseek(metadata, layer)
    yield from _indexer_queries(metadata, GgmlType.Q4_0)
    yield TensorShape("indexer.attn_k", (size, metadata["embedding_length"]), GgmlType.Q4_0)
    yield from _vectors(size, "indexer.k_norm", "indexer.k_norm.bias")


def glm5_next(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    kind = GgmlType.Q4_0
    hidden = metadata["embedding_length"]
    yield from _mixed_streams(metadata)
    if metadata["attention.head_count_kv"][layer]:
        key_size = metadata["attention.indexer.key_length"]
        yield from indexed_deepseek(metadata, layer)
        yield TensorShape("indexer_compressor_gate", (key_size, hidden), kind)
        yield TensorShape("indexer_compressor_ape", (metadata["attention.indexer.kpool"], key_size), GgmlType.F32)
        return
    heads = metadata["attention.head_count"]
    size = metadata["kda.head_dim"]
    for projection in "qkv":
        yield TensorShape(f"attn_{projection}", (heads * size, hidden), kind)
        yield TensorShape(f"ssm_conv1d_{projection}", (heads * size, 1, metadata["ssm.conv_kernel"]), GgmlType.F32)
    for latent in "fg":
        yield TensorShape(f"ssm_{latent}_a", (size, hidden), kind)
        yield TensorShape(f"ssm_{latent}_b", (heads * size, size), kind)
    yield TensorShape("ssm_beta", (heads, hidden), kind)
    yield TensorShape("attn_output", (hidden, heads * size), kind)
    yield from _vectors(heads, "ssm_a")
    yield from _vectors(heads * size, "ssm_dt.bias")
    yield from _vectors(size, "ssm_norm")
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield from _shared_and_routed(metadata, layer)


def mimo(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    own = _of_block(metadata, layer)
    yield from _attention(own, GgmlType.Q4_0)
    if own["attention.sliding_window_pattern"]:
        yield from _vectors(own["attention.head_count"], "attn_sinks")
    yield from _vectors(own["embedding_length"], "attn_norm", "ffn_norm")
    yield from _shared_and_routed(own, layer)


def bailing(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    hidden = metadata["embedding_length"]
    *inward, output = _attention(metadata, GgmlType.Q4_0)
    yield TensorShape("attn_qkv", (sum(tensor.shape[0] for tensor in inward), hidden), output.type)
    yield output
    yield from _vectors(metadata["attention.key_length"], "attn_q_norm", "attn_k_norm")
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield from _shared_and_routed(metadata, layer)


def step(metadata: Metadata, layer: int) -> Iterator[TensorShape]:
    own = _of_block(metadata, layer)
    hidden = own["embedding_length"]
    yield from _attention(own, GgmlType.Q4_0)
    yield TensorShape("attn_gate", (own["attention.head_count"], hidden), GgmlType.Q4_0)
    yield from _vectors(own["attention.key_length"], "attn_q_norm", "attn_k_norm")
    yield from _vectors(hidden, "attn_norm", "ffn_norm")
    yield from _shared_and_routed(own, layer)
