"""GLM-4.5 and its Air model: rope on half of each head, and DeepSeek-V3's routing. Air has no norms on its heads."""

from dataclasses import replace

from numoe.graph.parameters import Routing
from numoe.models.families.family import HEAD_NORMS, PREFERENCES, QKV_BIASES, SHARED_EXPERT, Family
from numoe.models.hyperparameters import FolderHyperparameters, Hyperparameters


class Glm(Family):
    def routing(self, settings: Hyperparameters) -> Routing:
        routing = super().routing(settings)
        if isinstance(settings, FolderHyperparameters):
            return replace(routing, is_sigmoid=True)
        return routing


FAMILY = Glm("glm4moe", ("glm4_moe",), needs=(*SHARED_EXPERT, *PREFERENCES), allows=(*QKV_BIASES, *HEAD_NORMS))
