"""Ling 2: one matrix for queries, keys and values, norms on the heads, and DeepSeek-V3's routing."""

from typing import Any

from numoe.checkpoint.settings import Settings
from numoe.graph.parameters import Scoring
from numoe.models.families.family import HEAD_NORMS, PREFERENCES, SHARED_EXPERT, Family


class Bailing(Family):
    def usual_config(self, keys: Settings) -> dict[str, Any]:
        return keys.renamed({"scoring_func": "score_function"})


FAMILY = Bailing(
    "bailingmoe2",
    ("bailing_moe",),
    needs=(*HEAD_NORMS, *SHARED_EXPERT),
    allows=PREFERENCES,
    normalises_routes=False,
    scoring=Scoring.SIGMOID,
    folder_names={
        "attention.query_key_value": "attn_qkv.weight",
        "attention.query_layernorm": "attn_q_norm.weight",
        "attention.key_layernorm": "attn_k_norm.weight",
        "attention.dense": "attn_output.weight",
        "mlp.gate.expert_bias": "exp_probs_b.bias",
    },
)
