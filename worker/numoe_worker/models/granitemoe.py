"""Granite MoE: the decoder with a multiplier on the embeddings, each residual branch and the logits."""

from numoe.plan import Share
from numoe_worker.backend import Backend, R
from numoe_worker.models.decoder import Decoder, Shares


class Model(Decoder):
    def embeddings_share(self, b: Backend[R], share: Share, scale: float = 1.0) -> R:
        return super().embeddings_share(b, share, scale * self.config.embedding_scale)

    def add_residual(self, b: Backend[R], x: R, partials: list[R], scale: float = 1.0) -> R:
        return super().add_residual(b, x, partials, scale * self.config.residual_scale)

    def pick(self, b: Backend[R], shares: Shares[R], x: R, scale: float = 1.0) -> None:
        super().pick(b, shares, x, scale / self.config.logit_divisor)
