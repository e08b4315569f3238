"""Qwen3-MoE: the decoder with an RMS norm on each head of the queries and keys, before rope."""

from numoe_worker.backend import Backend, R
from numoe_worker.models.decoder import Decoder, weight


class Model(Decoder):
    def attend(self, b: Backend[R], queries: R, keys: R, values: R, layer: int) -> R:
        queries = self.norm(b, queries, weight(layer, "attn_q_norm"))
        keys = self.norm(b, keys, weight(layer, "attn_k_norm"))
        return super().attend(b, queries, keys, values, layer)
