"""Qwen3.8-Flash-Next: Qwen3.5-MoE with several residual streams, sparse attention, and n-gram embeddings."""

from dataclasses import replace
from typing import ClassVar

from numoe.checkpoint import recipes
from numoe.checkpoint.contents import all_int64
from numoe.checkpoint.settings import unsupported
from numoe.checkpoint.tensor import Tensor
from numoe.errors import InputError
from numoe.graph.parameters import NGramHashes
from numoe.graph.weights import NGRAM_TABLE, Tensors
from numoe.models.bounds import bounded
from numoe.models.families import qwen35moe
from numoe.models.families.family import BlockTensors, rearrange
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.model import Block
from numoe.models.sublayers.base import Branch, Reader, Sublayer
from numoe.models.sublayers.indexers import MeanIndexer, SparseAttention
from numoe.models.sublayers.ngrams import NGRAMS, AddNGrams, NGramLookup
from numoe.models.sublayers.recurrent import GatedDeltaNet
from numoe.models.sublayers.streams import GatedStreams, StreamGater, Streams
from numoe.models.sublayers.vocabulary import TokenEmbedding

# These are GGUF's keys for the hashes, with the tensors that a folder has in their place.
_HASH_TENSORS = {
    "ple.layer_multipliers": "ngram_hashes.multipliers",
    "ple.head_offsets": "ngram_hashes.offsets",
    "ple.head_vocab_sizes": "ngram_hashes.sizes",
}
_MAX_HASH_VALUES = 256


class Qwen4(qwen35moe.Qwen35):
    layer_types: ClassVar[tuple[str, ...]] = ("linear_attention", "indexed_attention", "full_attention")

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        super().arrange_block(settings, layer, tensors)
        _divide_by_streams(settings, tensors, "hc_attn_norm.weight", "hc_ffn_norm.weight")

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        super().arrange_ends(settings, tensors)
        _divide_by_streams(settings, tensors, "output_hc_norm.weight")

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        embedding = TokenEmbedding(settings.hidden, settings.vocabulary, streams=_streams(settings).streams)
        if _ngram_layer(settings) is None:
            return embedding
        return replace(embedding, lookups=(_ngram_lookup(settings, tensors),))

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        block = super().block(settings, layer, tensors)
        if layer != _ngram_layer(settings):
            return block
        keys = tensors.get("ple_key.weight")
        taps = settings.get("ple.conv_kernel", "ple_conv_kernel_size", int)
        order = settings.get("ple.ngram_size", "ngram_size", int)
        return AddNGrams(_streams(settings), keys.shape[-1] if keys else 0, taps, dilation=order), *block

    def sublayer(self, settings: Hyperparameters, stem: str, branch: Branch) -> Sublayer:
        return GatedStreams(_gater(settings, f"hc_{stem}"), branch)

    def output_reader(self, settings: Hyperparameters) -> Reader:
        return _gater(settings, "output_hc")

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        plain = super().attention(settings, layer, tensors)
        ratio = settings.of_block(settings.key("attention.compress_ratios", "indexer_compress_ratio"), layer, int, 0)
        if isinstance(plain, GatedDeltaNet):
            return replace(plain, gates_by_silu=_gates_by_silu(settings))
        if not ratio:
            return plain
        attention = replace(self.gated_attention(settings, layer, tensors), ratio=ratio)
        indexer = MeanIndexer(
            settings.hidden,
            heads=settings.get("attention.indexer.head_count", "indexer_n_heads", int),
            head_size=settings.get("attention.indexer.key_length", "indexer_head_dim", int),
            choices=settings.get("attention.indexer.top_k", "indexer_budget", int) // ratio,
            rope=attention.rope,
            ratio=ratio,
            epsilon=settings.norm_epsilon,
        )
        return SparseAttention(None, indexer, attention)


def _streams(settings: Hyperparameters) -> Streams:
    count = bounded("streams", settings.get("hyper_connection.count", "hc_count", int), settings.where)
    return Streams(count, settings.hidden, settings.norm_epsilon)


def _gater(settings: Hyperparameters, stem: str) -> StreamGater:
    return StreamGater(stem, _streams(settings), settings.get("hyper_connection.low_rank", "hc_lowrank", int))


def _divide_by_streams(settings: Hyperparameters, tensors: dict[str, Tensor], *names: str) -> None:
    count = _streams(settings).streams
    rearrange(tensors, names, lambda weight: recipes.mapped(weight.as_vector(), lambda values: values / count))


def _gates_by_silu(settings: Hyperparameters) -> bool:
    if not isinstance(settings, FolderHyperparameters):
        return False
    gate = settings.keys.get("output_gate_type", str, "silu")
    if gate not in ("silu", "sigmoid"):
        raise unsupported(settings.where, f"the output gate {gate!r:.40}")
    return gate == "silu"


def _ngram_layer(settings: Hyperparameters) -> int | None:
    layers = settings.items(settings.key("ple.layers", "ple_layer_ids"))
    if not layers:
        return None
    first = 1 if isinstance(settings, FolderHyperparameters) else 0
    if len(layers) > 1 or layers[0] not in range(first, first + settings.layers):
        raise unsupported(settings.where, "n-gram embeddings in several blocks, or in a block that is not there")
    return int(layers[0]) - first


def _ngram_lookup(settings: Hyperparameters, tensors: Tensors) -> NGramLookup:
    # The parts of a folder's table are numbered without leading zeros.
    names = sorted((name for name in tensors if name.startswith(NGRAM_TABLE)), key=lambda name: (len(name), name))
    if not names:
        raise InputError(
            f"{settings.where} lacks the tensor {NGRAM_TABLE}.weight. Download or convert the model again."
        )
    if not all(tensors[name].is_mappable for name in names):
        raise unsupported(settings.where, "a table of n-grams that would have to be converted")
    multipliers, offsets, sizes = (_hash_values(settings, tensors, key) for key in _HASH_TENSORS)
    order = settings.get("ple.ngram_size", "ngram_size", int)
    heads_per_order = settings.get("ple.heads_per_ngram", "heads_per_ngram", int)
    if (len(multipliers), len(sizes)) != (order, (order - 1) * heads_per_order):
        raise InputError(f"{settings.where}: the n-grams' hashes do not fit their length and their heads.")
    settings.keys.optional("embedding_length_per_layer_input", int)  # The table says the same.

    separator_key = settings.key("ple.eos_token_id", "eos_token_id")
    separators = settings.items(separator_key) or [settings.keys.get(separator_key, int)]
    hashes = NGramHashes(multipliers, offsets, sizes, settings.keys.checked(separator_key, separators[0], int) or 0)
    parts = tuple((name, tensors[name].columns) for name in names)
    return NGramLookup(NGRAMS, hashes, parts, head_size=tensors[names[0]].shape[-1])


def _hash_values(settings: Hyperparameters, tensors: Tensors, key: str) -> tuple[int, ...]:
    tensor = tensors.get(_HASH_TENSORS[key])
    if tensor is None:
        return tuple(value for value in settings.items(key) or () if type(value) is int)
    return all_int64(tensor) if tensor.shape[0] <= _MAX_HASH_VALUES and len(tensor.shape) == 1 else ()


def _gater_names(in_folder: str, stem: str) -> dict[str, str]:
    parts = {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }
    return {f"{in_folder}.{name}": f"{stem}_{part}.weight" for name, part in parts.items()}


FAMILY = Qwen4(
    "qwen4exp",
    ("qwen4_exp", "qwen4_exp_text"),
    needs=qwen35moe.FAMILY.needs,
    folder_names={
        **_gater_names("attn_hyper_connection", "hc_attn"),
        **_gater_names("mlp_hyper_connection", "hc_ffn"),
        **{f"ple.norm_{of}": f"ple_norm_{of}.weight" for of in ("key", "query", "conv")},
        "ple.key_proj": "ple_key.weight",
        "ple.value_proj": "ple_value.weight",
        "ple.conv1d": "ple_conv1d.weight",
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj.weight",
        "self_attn.indexer.q_layernorm": "indexer.q_norm.weight",
        "self_attn.indexer.k_layernorm": "indexer.k_norm.weight",
    },
)
