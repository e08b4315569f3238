"""Granite MoE: the decoder with a multiplier on the embeddings, each residual branch and the logits."""

from numoe_worker.backend import Backend, R
from numoe_worker.models.decoder import Decoder


class Model(Decoder):
    def embed(self, b: Backend[R]) -> R:
        return b.embed(self.embeddings, self.config.embedding_scale)

    def add_residual(self, b: Backend[R], x: R, partials: list[R], scale: float = 1.0) -> R:
        return super().add_residual(b, x, partials, scale * self.config.residual_scale)

    def pick(self, b: Backend[R], x: R) -> None:
        b.pick(self.logits(b, x), 1 / self.config.logit_divisor)
