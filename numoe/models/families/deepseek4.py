"""DeepSeek-V4: several residual streams, compressed attention, and first blocks that look their experts up by token."""

from dataclasses import replace
from typing import ClassVar

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import Rope, Scoring
from numoe.graph.weights import Tensors
from numoe.models.families.deepseek32 import indexer_sizes
from numoe.models.families.family import PREFERENCES, SHARED_EXPERT, BlockTensors, rearrange
from numoe.models.families.hyper_connections import MIXER_NAMES, HyperConnected, fold_scales, streams_of, weigher
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.rope import Scaling, folder_scaling, gguf_scaling, make_rope
from numoe.models.sublayers.base import Branch, Reader
from numoe.models.sublayers.compressed_attention import INDEXED_RATIO, CompressedAttention
from numoe.models.sublayers.feed_forward import ExpertLookup, MixtureOfExperts
from numoe.models.sublayers.indexers import CompressingIndexer, QueryLatent, SparseAttention
from numoe.models.sublayers.vocabulary import TokenEmbedding

_EXPERT_TABLE = "ffn_gate_tid2eid.weight"


class DeepSeek4(HyperConnected):
    layer_types: ClassVar[tuple[str, ...]] = (
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    )

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        self.arrange_mixers(settings, tensors)
        rearrange(tensors, ["attn_output_a.weight"], recipes.flattened)

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        fold_scales(tensors, "output_hc", (streams_of(settings).streams,), settings.where)

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        names = [f"blk.{layer}.{_EXPERT_TABLE}" for layer in range(settings.layers)]
        top_k = self.routing(settings).top_k
        lookups = tuple(ExpertLookup(name, settings.vocabulary, top_k) for name in names if name in tensors)
        return replace(super().embedding(settings, tensors), lookups=lookups)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        hidden = settings.hidden
        epsilon = settings.norm_epsilon
        ratio = _ratio(settings, layer)
        plain_rope, compressed_rope = _ropes(settings)
        rope = compressed_rope if ratio else plain_rope
        if settings.of_block(settings.key("attention.head_count_kv", "num_key_value_heads"), layer, int, 1) != 1:
            raise unsupported(settings.where, "compressed attention with several KV heads")
        attention = CompressedAttention(
            hidden,
            heads=settings.get("attention.head_count", "num_attention_heads", int),
            head_size=settings.get("attention.key_length", "head_dim", int),
            query_rank=settings.get("attention.q_lora_rank", "q_lora_rank", int),
            groups=settings.get("attention.output_group_count", "o_groups", int),
            group_rank=settings.get("attention.output_lora_rank", "o_lora_rank", int),
            rope=rope,
            window=settings.get("attention.sliding_window", "sliding_window", int),
            ratio=ratio,
            epsilon=epsilon,
        )
        indexer = CompressingIndexer(hidden, *indexer_sizes(settings), rope, ratio, attention.query_rank, epsilon)
        query_latent = QueryLatent(hidden, attention.query_rank, epsilon)
        return SparseAttention(query_latent, indexer if ratio == INDEXED_RATIO else None, attention)

    def mixture(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> MixtureOfExperts:
        mixture = super().mixture(settings, layer, tensors)
        settings.keys.optional("hash_layer_count", int)  # The tables say the same.
        if _EXPERT_TABLE not in tensors:
            return mixture
        router = replace(mixture.router, has_preferences=False, given=f"blk.{layer}.{_EXPERT_TABLE}")
        return replace(mixture, router=router)

    def output_reader(self, settings: Hyperparameters) -> Reader:
        return weigher(settings, "output_hc", streams_of(settings).streams, "output_norm")


def _ratio(settings: Hyperparameters, layer: int) -> int:
    if not isinstance(settings, FolderHyperparameters) or not settings.layer_types:
        return settings.of_block(settings.key("attention.compress_ratios", "compress_ratios"), layer, int)
    layer_type = settings.of_block("layer_types", layer, str)
    if layer_type == "sliding_attention":
        return 0
    ratio = settings.keys.section("compress_rates").get(layer_type, int)
    if (ratio == INDEXED_RATIO) != (layer_type == "compressed_sparse_attention"):
        raise unsupported(settings.where, f"{layer_type} at the rate {ratio}")
    return ratio


def _ropes(settings: Hyperparameters) -> tuple[Rope, Rope]:
    """Returns the rope of blocks without entries, and that of the others. Only the latter's angles are scaled."""
    size = settings.get("rope.dimension_count", "qk_rope_head_dim", int)
    base = settings.get("rope.freq_base", "rope_theta", float)
    compressed_base = settings.get("attention.compress_rope_freq_base", "compress_rope_theta", float)
    if isinstance(settings, FolderHyperparameters):
        rope_keys: Settings = settings.rope_keys
        if rope_keys.optional("compress", dict):
            rope_keys = rope_keys.section("compress")
        scaling = folder_scaling(rope_keys, settings.context_length)
    else:
        scaling = gguf_scaling(settings.keys)
    return (
        make_rope(size, base, True, Scaling("default"), settings.where),
        make_rope(size, compressed_base, True, replace(scaling, magnitude=1), settings.where),
    )


def _compressor_names(in_folder: str, stem: str) -> dict[str, str]:
    parts = {"wkv": "kv", "wgate": "gate", "ape": "ape", "norm": "norm"}
    return {f"{in_folder}.{name}": f"{stem}_{part}.weight" for name, part in parts.items()}


FAMILY = DeepSeek4(
    "deepseek4",
    ("deepseek_v4",),
    needs=(*SHARED_EXPERT, *PREFERENCES),
    scoring=Scoring.ROOT_SOFTPLUS,
    folder_names={
        **MIXER_NAMES,
        **_compressor_names("attn.compressor", "attn_compressor"),
        **_compressor_names("attn.indexer.compressor", "indexer_compressor"),
        "attn_norm": "attn_norm.weight",
        "attn.attn_sink": "attn_sinks.weight",
        "attn.wq_a": "attn_q_a.weight",
        "attn.q_norm": "attn_q_a_norm.weight",
        "attn.wq_b": "attn_q_b.weight",
        "attn.wkv": "attn_kv.weight",
        "attn.norm": "attn_kv_a_norm.weight",
        "attn.kv_norm": "attn_kv_a_norm.weight",
        "attn.wo_a": "attn_output_a.weight",
        "attn.wo_b": "attn_output_b.weight",
        "attn.indexer.wq_b": "indexer.attn_q_b.weight",
        "attn.indexer.weights_proj": "indexer.proj.weight",
        "ffn_norm": "ffn_norm.weight",
        "ffn.gate": "ffn_gate_inp.weight",
        "ffn.gate.bias": "exp_probs_b.bias",
        "ffn.gate.tid2eid": _EXPERT_TABLE,
        "ffn.shared_experts.w1": "ffn_gate_shexp.weight",
        "ffn.shared_experts.w3": "ffn_up_shexp.weight",
        "ffn.shared_experts.w2": "ffn_down_shexp.weight",
    },
)
