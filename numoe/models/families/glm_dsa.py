"""GLM-5: DeepSeek-V3.2, in which some blocks take the choices of the last block that has an indexer."""

from typing import ClassVar

from numoe.graph.parameters import Scoring
from numoe.models.families import deepseek32
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters

# GLM-5.2's first files do not say which blocks have an indexer, but only that model has so long a context.
_SHARING_CONTEXT = 1 << 20


class GlmDsa(deepseek32.IndexedDeepSeek):
    has_adjacent_indexer_rope: ClassVar[bool] = True

    def has_indexer(self, settings: Hyperparameters, layer: int) -> bool:
        if layer >= settings.layers:
            return True  # A block that predicts later tokens runs by itself.
        if isinstance(settings, FolderHyperparameters):
            return settings.of_block("indexer_types", layer, str, "full") != "shared"
        # Such a model has an indexer in its first two blocks, and in every fourth block from the third on.
        by_default = settings.context_length < _SHARING_CONTEXT or layer < 2 or layer % 4 == 2
        return bool(settings.of_block("attention.indexer.types", layer, int, int(by_default)))


FAMILY = GlmDsa(
    "glm-dsa",
    ("glm_moe_dsa",),
    needs=deepseek32.FAMILY.needs,
    adjacent_rope_in_gguf=True,
    normalises_routes=False,
    scoring=Scoring.SIGMOID,
    folder_names=deepseek32.INDEXER_NAMES,
)
