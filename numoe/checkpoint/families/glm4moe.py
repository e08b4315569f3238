"""GLM-4.5 and its Air model: rope on half of each head, and DeepSeek-V3's routing. Air has no norms on its heads."""

from dataclasses import replace

from numoe.checkpoint.config import Config
from numoe.checkpoint.families.family import HEAD_NORMS, QKV_BIASES, SHARED_EXPERT, Family, FolderKeys


class Glm(Family):
    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        return replace(c, routing=replace(c.routing, is_sigmoid=True))


FAMILY = Glm("glm4moe", ("glm4_moe",), needs=(*SHARED_EXPERT, "exp_probs_b.bias"), allows=(*QKV_BIASES, *HEAD_NORMS))
