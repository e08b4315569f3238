"""GLM-4.5 and its Air model: rope on half of each head, and DeepSeek-V3's routing. Air has no norms on its heads."""

from numoe.graph.parameters import Scoring
from numoe.models.families.family import HEAD_NORMS, PREFERENCES, QKV_BIASES, SHARED_EXPERT, Family

FAMILY = Family(
    "glm4moe",
    ("glm4_moe",),
    needs=(*SHARED_EXPERT, *PREFERENCES),
    allows=(*QKV_BIASES, *HEAD_NORMS),
    scoring=Scoring.SIGMOID,
)
