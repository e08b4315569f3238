"""DeepSeek-V3.2: DeepSeek-V3, with an indexer that chooses the tokens to attend to."""

from dataclasses import replace
from typing import ClassVar

from numoe.graph.parameters import Scoring
from numoe.models.bounds import bounded
from numoe.models.families.deepseek2 import DeepSeek
from numoe.models.families.family import PREFERENCES, SHARED_EXPERT, BlockTensors
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.sublayers.base import Branch
from numoe.models.sublayers.indexers import Chooser, EarlierChoices, LatentIndexer, QueryLatent, SparseAttention

INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b.weight",
    "self_attn.indexer.wk": "indexer.attn_k.weight",
    "self_attn.indexer.k_norm": "indexer.k_norm.weight",
    "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj": "indexer.proj.weight",
}


class IndexedDeepSeek(DeepSeek):
    layer_types: ClassVar[tuple[str, ...]] = ("indexed_attention", "deepseek_sparse_attention")
    has_adjacent_indexer_rope: ClassVar[bool] = False

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """Some files repeat an indexer in the blocks that only take its choices."""
        super().arrange_block(settings, layer, tensors)
        if not self.has_indexer(settings, layer):
            for name in [name for name in tensors if name.startswith("indexer")]:
                del tensors[name]

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        ratio = self.ratio(settings)
        attention = replace(self.latent_attention(settings, layer, tensors), ratio=ratio)
        heads, head_size, seen_tokens = indexer_sizes(settings)
        choices = seen_tokens // max(1, ratio)
        chooser: Chooser = EarlierChoices(choices)
        if self.has_indexer(settings, layer):
            rope = replace(attention.rope, adjacent=self.has_adjacent_indexer_rope)
            chooser = LatentIndexer(settings.hidden, heads, head_size, choices, rope, ratio, attention.query_rank)
        query_latent = QueryLatent(settings.hidden, attention.query_rank, settings.norm_epsilon)
        return SparseAttention(query_latent, chooser, attention)

    def ratio(self, settings: Hyperparameters) -> int:
        return 1

    def has_indexer(self, settings: Hyperparameters, layer: int) -> bool:
        return True


def indexer_sizes(settings: Hyperparameters) -> tuple[int, int, int]:
    """Returns the number of heads, their size, and the top_k."""
    return (
        settings.get("attention.indexer.head_count", "index_n_heads", int),
        bounded("head_size", settings.get("attention.indexer.key_length", "index_head_dim", int), settings.where),
        settings.get("attention.indexer.top_k", "index_topk", int),
    )


FAMILY = IndexedDeepSeek(
    "deepseek32",
    ("deepseek_v32",),
    needs=(*SHARED_EXPERT, *PREFERENCES),
    adjacent_rope_in_gguf=True,
    normalises_routes=False,
    scoring=Scoring.SIGMOID,
    folder_names=INDEXER_NAMES,
)
