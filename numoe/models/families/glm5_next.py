"""GLM-5.3-Flash: several residual streams, KDA, and GLM-5's attention over groups of tokens. Nothing has a rope."""

from typing import Any, ClassVar

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import RecurrentHeads, Rule, Scoring
from numoe.models.families.deepseek32 import INDEXER_NAMES
from numoe.models.families.family import (
    PREFERENCES,
    SHARED_EXPERT,
    BlockTensors,
    rates_from_logarithms,
    rearrange,
    rms_norm,
)
from numoe.models.families.glm_dsa import GlmDsa
from numoe.models.families.hyper_connections import MIXER_NAMES, HyperConnected, streams_of
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters
from numoe.models.sublayers.base import Branch, Reader
from numoe.models.sublayers.recurrent import ChannelDeltaNet
from numoe.models.sublayers.streams import MeanOfStreams

_FILTERS = tuple(f"ssm_conv1d_{projection}.weight" for projection in "qkv")


class Glm5Next(HyperConnected, GlmDsa):
    layer_types: ClassVar[tuple[str, ...]] = (*GlmDsa.layer_types, "linear_attention")

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        self.arrange_mixers(settings, tensors)
        if not _is_recurrent(settings, layer):
            super().arrange_block(settings, layer, tensors)
            return
        rearrange(tensors, ["ssm_a.weight"], Tensor.as_vector)
        if isinstance(settings, FolderHyperparameters):
            rearrange(tensors, ["ssm_a.weight"], rates_from_logarithms)
        rearrange(tensors, _FILTERS, Tensor.as_matrix)
        shapes = [tensors[name].shape for name in _FILTERS if name in tensors]
        if len(shapes) == len(_FILTERS) and len(set(shapes)) == 1 and "ssm_conv1d.weight" not in tensors:
            tensors["ssm_conv1d.weight"] = recipes.joined([tensors.pop(name) for name in _FILTERS])

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        if not _is_recurrent(settings, layer):
            return super().attention(settings, layer, tensors)
        count = settings.of_block(settings.key("attention.head_count", "linear_num_heads"), layer, int)
        size = settings.get("kda.head_dim", "linear_head_dim", int)
        taps = settings.get("ssm.conv_kernel", "linear_conv_kernel_dim", int)
        lowest = settings.get("kda.gate_lower_bound", "linear_lower_bound", float, 0.0)
        if not lowest:
            raise unsupported(settings.where, "KDA whose decay has no lower bound")
        heads = RecurrentHeads(count, count, size, size, taps, Rule.CHANNEL_DELTA)
        return ChannelDeltaNet(settings.hidden, heads, settings.norm_epsilon, steepest_decay=-lowest)

    def output_reader(self, settings: Hyperparameters) -> Reader:
        return MeanOfStreams(streams_of(settings), rms_norm("output_norm", settings))

    def ratio(self, settings: Hyperparameters) -> int:
        if not settings.get("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", bool, True):
            raise unsupported(settings.where, "an indexer that hides the latest tokens")
        return settings.get("attention.indexer.kpool", "index_kpool", int)

    def has_indexer(self, settings: Hyperparameters, layer: int) -> bool:
        if isinstance(settings, FolderHyperparameters):
            return super().has_indexer(settings, layer)
        return bool(settings.of_block("attention.indexer.types", layer, int, 1))

    def usual_config(self, keys: Settings) -> dict[str, Any]:
        """Published folders have KDA's settings in a section of their own."""
        section = keys.section("linear_attn_config")
        names = {
            "linear_num_heads": "num_heads",
            "linear_head_dim": "head_dim",
            "linear_conv_kernel_dim": "short_conv_kernel_size",
            "linear_lower_bound": "gate_lower_bound",
        }
        return section.renamed(names)


def _is_recurrent(settings: Hyperparameters, layer: int) -> bool:
    if isinstance(settings, FolderHyperparameters):
        return settings.of_block("layer_types", layer, str) == "linear_attention"
    return not settings.of_block("attention.head_count_kv", layer, int)


FAMILY = Glm5Next(
    "glm5-next",
    ("glm5_next", "glm5_next_text", "glm5next"),
    needs=(*SHARED_EXPERT, *PREFERENCES),
    normalises_routes=False,
    scoring=Scoring.SIGMOID,
    folder_names={
        **INDEXER_NAMES,
        **MIXER_NAMES,
        **{f"self_attn.{projection}_conv1d": f"ssm_conv1d_{projection}.weight" for projection in "qkv"},
        **{f"self_attn.{latent}_proj": f"ssm_{latent}.weight" for latent in ("f_a", "f_b", "g_a", "g_b")},
        "self_attn.A_log": "ssm_a.weight",
        "self_attn.dt_bias": "ssm_dt.weight",
        "self_attn.b_proj": "ssm_beta.weight",
        "self_attn.o_norm": "ssm_norm.weight",
        "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
        "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    },
)
