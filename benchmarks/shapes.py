"""The sizes of real models, as their GGUF files give them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks import shape_blocks
from benchmarks.shape_blocks import ByBlock, GgmlType, Metadata, TensorShape

_NGRAM_HEADS = 16
_NGRAM_ROWS = 20_000_000  # Each head has this many in the whole model.


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    layers: int  # The whole model has this many.
    vocabulary: int
    metadata: Metadata
    block: Callable[[Metadata, int], Iterator[TensorShape]]
    embedding_type: GgmlType = GgmlType.Q4_0  # The output layer has this type too.

    def metadata_for(self, layers: int) -> Metadata:
        """A few layers have their share of a table of n-grams."""
        if "ple.layers" not in self.metadata:
            return self.metadata
        rows = _NGRAM_ROWS * layers // self.layers
        return {
            **self.metadata,
            "ple.head_vocab_sizes": np.full(_NGRAM_HEADS, rows),
            "ple.head_offsets": rows * np.arange(_NGRAM_HEADS),
        }

    def tensors(self, layers: int) -> Iterator[TensorShape]:
        metadata = self.metadata_for(layers)
        for tensor in self._ends(metadata):
            yield tensor._replace(name=f"{tensor.name}.weight")
        for layer in range(layers):
            for tensor in self.block(metadata, layer):
                is_whole_name = tensor.name.endswith((".bias", ".scale")) or tensor.name in ("ssm_a", "ssm_d")
                yield tensor._replace(name=f"blk.{layer}.{tensor.name}{'' if is_whole_name else '.weight'}")

    def _ends(self, metadata: Metadata) -> Iterator[TensorShape]:
        hidden = metadata["embedding_length"]
        yield TensorShape("token_embd", (self.vocabulary, hidden), self.embedding_type)
        if self.architecture == "gemma4":
            yield TensorShape("rope_freqs", (metadata["attention.key_length"] // 2,), GgmlType.F32)
        else:
            yield TensorShape("output", (self.vocabulary, hidden), self.embedding_type)
        if self.architecture == "qwen4exp":
            table = (int(metadata["ple.head_vocab_sizes"].sum()), metadata["embedding_length_per_layer_input"])
            yield TensorShape("per_layer_token_embd", table, self.embedding_type)
            yield from shape_blocks.stream_gater(metadata, "output_hc")
        else:
            yield TensorShape("output_norm", (hidden,), GgmlType.F32)
        if self.architecture == "deepseek4":
            yield from shape_blocks.stream_weigher(metadata, "output_hc", metadata["hyper_connection.count"], scales=1)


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


def _indexer(*, heads: int, top_k: int) -> Metadata:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": top_k,
    }


def _mixed_streams(layers: int) -> Metadata:
    return {
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "swiglu_clamp_exp": ByBlock([10.0] * layers),
        "swiglu_clamp_shexp": ByBlock([10.0] * layers),
    }


def _pattern(*, window: int, slides: list[bool]) -> Metadata:
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": ByBlock(slides),
        "rope.freq_base_swa": 1e4,
    }


_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True}

# Qwen3-30B-A3B
_QWEN3 = {
    **_sizes(hidden=2048, heads=32, kv_heads=4, experts=128, top_k=8, dense_width=6144, expert_width=768),
    **_heads(size=128, context=40960, rope_base=1e6),
}
# LLaDA-MoE-7B-A1B
_LLADA = {
    **_sizes(hidden=2048, heads=16, kv_heads=16, experts=64, top_k=8, dense_width=8192, expert_width=1024),
    **_heads(size=128, context=8192, rope_base=5e4),
    "attention.causal": False,
}
# Qwen3.5-35B-A3B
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
# gpt-oss-20b
_GPT_OSS = {
    **_sizes(hidden=2880, heads=64, kv_heads=8, experts=32, top_k=4, dense_width=2880, expert_width=2880),
    **_heads(size=64, context=131072, rope_base=15e4),
    **_yarn(32.0),
    "attention.sliding_window": 128,
}
# DeepSeek-V2-Lite
_DEEPSEEK_V2_LITE = {
    **_sizes(hidden=2048, heads=16, kv_heads=1, experts=64, top_k=6, dense_width=10944, expert_width=1408),
    **_deepseek(query_rank=0, dense_blocks=1, shared_experts=2),
}
# DeepSeek-V3
_DEEPSEEK_V3 = {
    **_sizes(hidden=7168, heads=128, kv_heads=1, experts=256, top_k=8, dense_width=18432, expert_width=2048),
    **_deepseek(query_rank=1536, dense_blocks=3, shared_experts=1),
    "expert_gating_func": 2,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
}
# Qwen3.5-27B
_QWEN35_DENSE = {
    **{key: value for key, value in _QWEN35.items() if "expert" not in key},
    "embedding_length": 5120,
    "feed_forward_length": 17408,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
}
# Qwen3.8-Flash-Next
_QWEN4 = {
    **_QWEN35,
    **_sizes(hidden=2560, heads=24, kv_heads=2, experts=512, top_k=10, dense_width=640, expert_width=640),
    **_indexer(heads=4, top_k=2048),
    "expert_shared_feed_forward_length": 640,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "attention.compress_ratios": ByBlock([0, 0, 0, 4] * 12),
    "embedding_length_per_layer_input": 160,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": _NGRAM_HEADS // 2,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 0,
    "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071]),
}
# Gemma 4 26B-A4B
_GEMMA4 = {
    **_sizes(hidden=2816, heads=16, kv_heads=8, experts=128, top_k=8, dense_width=2112, expert_width=704),
    **_heads(size=512, context=262144, rope_base=1e6),
    **_pattern(window=1024, slides=[layer % 6 != 5 for layer in range(30)]),
    **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), 256),
    "attention.head_count_kv": ByBlock([8, 8, 8, 8, 8, 2] * 5),
    "rope.dimension_count": 512,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
# MiniMax-M2
_MINIMAX = {
    **_sizes(hidden=3072, heads=48, kv_heads=8, experts=256, top_k=8, dense_width=1536, expert_width=1536),
    **_heads(size=128, context=196608, rope_base=5e6),
    "rope.dimension_count": 64,
    "expert_gating_func": 2,
}
# Nemotron 3 Nano 30B-A3B, whose blocks are Mamba-2, experts or attention.
_NEMOTRON_BLOCKS = "MEMEMAEMEMEMAEMEMEMAEMEMEMAEMEMEMAEMEMEMEMAEMEMEMEME"
_NEMOTRON = {
    **_sizes(hidden=2688, heads=32, kv_heads=2, experts=128, top_k=6, dense_width=1856, expert_width=1856),
    **_heads(size=128, context=1048576, rope_base=1e4),
    **_SIGMOID,
    "feed_forward_length": ByBlock(1856 * (kind == "E") for kind in _NEMOTRON_BLOCKS),
    "attention.head_count_kv": ByBlock(2 * (kind == "A") for kind in _NEMOTRON_BLOCKS),
    "attention.layer_norm_epsilon": 1e-6,
    "expert_shared_count": 2,
    "expert_shared_feed_forward_length": 3712,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 8,
    "ssm.time_step_rank": 64,
    "ssm.inner_size": 4096,
}
# DeepSeek-V4-Flash. Its blocks are in another order here, so that the first three have one of each kind.
_DEEPSEEK_V4 = {
    **_sizes(hidden=4096, heads=64, kv_heads=1, experts=256, top_k=6, dense_width=2048, expert_width=2048),
    **_heads(size=512, context=1048576, rope_base=1e4),
    **_indexer(heads=64, top_k=512),
    **_mixed_streams(43),
    "vocab_size": 129280,
    "rope.dimension_count": 64,
    "attention.q_lora_rank": 1024,
    "attention.output_group_count": 8,
    "attention.output_lora_rank": 1024,
    "attention.sliding_window": 128,
    "attention.compress_ratios": ByBlock([0, *[4, 128] * 20, 4, 0]),
    "attention.compress_rope_freq_base": 16e4,
    "hash_layer_count": 1,
    "expert_shared_count": 1,
    "expert_gating_func": 4,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
}
# GLM-5
_GLM5 = {
    **_sizes(hidden=6144, heads=64, kv_heads=1, experts=256, top_k=8, dense_width=12288, expert_width=2048),
    **_deepseek(query_rank=2048, dense_blocks=3, shared_experts=1),
    **_indexer(heads=32, top_k=2048),
    **_SIGMOID,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
}
# GLM-5.3-Flash
_GLM5_NEXT = {
    **_GLM5,
    **_mixed_streams(45),
    "embedding_length": 4096,
    "expert_count": 288,
    "context_length": 1048576,
    "attention.head_count_kv": ByBlock(int(layer % 4 == 3) for layer in range(45)),
    "attention.q_lora_rank": 1536,
    "attention.key_length": 512,
    "rope.dimension_count": 0,
    "attention.indexer.kpool": 16,
    "kda.head_dim": 128,
    "kda.gate_lower_bound": -5.0,
    "ssm.conv_kernel": 4,
}
# MiMo-V2-Flash
_MIMO_SLIDES = [layer > 0 and layer % 6 != 5 for layer in range(48)]
_MIMO = {
    **_sizes(hidden=4096, heads=64, kv_heads=4, experts=256, top_k=8, dense_width=16384, expert_width=2048),
    **_heads(size=192, context=131072, rope_base=5e6),
    **_pattern(window=128, slides=_MIMO_SLIDES),
    **_SIGMOID,
    "attention.head_count_kv": ByBlock(8 if slides else 4 for slides in _MIMO_SLIDES),
    "attention.value_length": 128,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
}
# Step 3.5 Flash
_STEP = {
    **_sizes(hidden=4096, heads=64, kv_heads=8, experts=288, top_k=8, dense_width=11264, expert_width=1280),
    **_heads(size=128, context=262144, rope_base=5e6),
    **_pattern(window=512, slides=[layer % 4 > 0 for layer in range(45)]),
    **_SIGMOID,
    "attention.head_count": ByBlock(96 if layer % 4 else 64 for layer in range(45)),
    "leading_dense_block_count": 3,
    "expert_shared_count": 1,
}
# Ling-flash-2.0
_LING = {
    **_sizes(hidden=4096, heads=32, kv_heads=4, experts=256, top_k=8, dense_width=9216, expert_width=1024),
    **_heads(size=128, context=32768, rope_base=6e5),
    **_SIGMOID,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
}

SHAPES = {
    "qwen3": ModelShape("qwen3moe", 48, 151936, _QWEN3, shape_blocks.qwen3),
    "qwen3vl": ModelShape(
        "qwen3vlmoe", 48, 151936, _QWEN3 | {"rope.dimension_sections": [24, 20, 20, 0]}, shape_blocks.qwen3
    ),
    "qwen35": ModelShape("qwen35moe", 40, 248320, _QWEN35, shape_blocks.qwen35),
    "clover": ModelShape("clover_moe", 40, 248320, _QWEN35, shape_blocks.qwen35),
    "qwen35dense": ModelShape("qwen35", 64, 248320, _QWEN35_DENSE, shape_blocks.qwen35_dense),
    "qwen4": ModelShape("qwen4exp", 48, 248320, _QWEN4, shape_blocks.qwen4),
    "gptoss": ModelShape("gpt-oss", 24, 201088, _GPT_OSS, shape_blocks.gpt_oss, GgmlType.Q8_0),
    "gemma4": ModelShape("gemma4", 30, 262144, _GEMMA4, shape_blocks.gemma4),
    "minimax": ModelShape("minimax-m2", 62, 200064, _MINIMAX, shape_blocks.minimax),
    "nemotron": ModelShape("nemotron_h_moe", 52, 131072, _NEMOTRON, shape_blocks.nemotron),
    "deepseek2": ModelShape("deepseek2", 27, 102400, _DEEPSEEK_V2_LITE, shape_blocks.deepseek),
    "deepseek3": ModelShape("deepseek2", 61, 129280, _DEEPSEEK_V3, shape_blocks.deepseek),
    "deepseek32": ModelShape(
        "deepseek32", 61, 129280, _DEEPSEEK_V3 | _indexer(heads=64, top_k=2048), shape_blocks.indexed_deepseek
    ),
    "deepseek4": ModelShape("deepseek4", 43, 129280, _DEEPSEEK_V4, shape_blocks.deepseek4, GgmlType.Q8_0),
    "glm5": ModelShape("glm-dsa", 78, 154880, _GLM5, shape_blocks.indexed_deepseek),
    "glm5next": ModelShape("glm5-next", 45, 154880, _GLM5_NEXT, shape_blocks.glm5_next),
    "mimo2": ModelShape("mimo2", 48, 152576, _MIMO, shape_blocks.mimo),
    "step35": ModelShape("step35", 45, 128896, _STEP, shape_blocks.step),
    "llada": ModelShape("llada-moe", 16, 157184, _LLADA, shape_blocks.qwen3),
    "ling2": ModelShape("bailingmoe2", 32, 157184, _LING, shape_blocks.bailing),
}
