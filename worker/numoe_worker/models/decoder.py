"""The pre-norm mixture-of-experts decoder. A family overrides the parts in which it differs."""

from collections.abc import Callable
from functools import reduce
from typing import Protocol

from numoe.checkpoint import Checkpoint
from numoe.plan import Share, ShareKind
from numoe_worker.backend import Backend, Matrix, R, Rope


class Shares(Protocol[R]):
    def send(self, kind: ShareKind, layer: int, *inputs: R) -> Callable[[], list[R]]:
        """Starts a sublayer on its shares, wherever they are. The result waits for their partial results."""


def weight(layer: int, name: str) -> str:
    return f"blk.{layer}.{name}.weight"


class Decoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.config
        self._output = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"

    # What a stage runs.

    def embed(self, b: Backend[R], shares: Shares[R]) -> R:
        return reduce(lambda x, y: b.add(x, y, 1.0), shares.send("embeddings", 0)())

    def attention(self, b: Backend[R], shares: Shares[R], x: R, layer: int) -> R:
        wait = shares.send("attention", layer, self.norm(b, x, weight(layer, "attn_norm")))
        return self.add_residual(b, x, wait())

    def feed_forward(self, b: Backend[R], shares: Shares[R], x: R, layer: int) -> R:
        normed = self.norm(b, x, weight(layer, "ffn_norm"))
        router = Matrix(weight(layer, "ffn_gate_inp"))
        routes = b.route(normed, router, self.config.top_k, self.config.normalise_routes, layer)
        wait = shares.send("experts", layer, normed, routes)
        return self.add_residual(b, x, wait())

    def pick(self, b: Backend[R], shares: Shares[R], x: R, scale: float = 1.0) -> None:
        parts = shares.send("output", self.config.layers, self.norm(b, x, "output_norm.weight"))()
        b.pick(b.join(parts) if len(parts) > 1 else parts[0], scale)

    # What a share runs.

    def embeddings_share(self, b: Backend[R], share: Share, scale: float = 1.0) -> R:
        return b.embed(Matrix("token_embd.weight", share.parts[0]), scale)

    def attention_share(self, b: Backend[R], share: Share, x: R) -> R:
        c, layer = self.config, share.layer
        group = c.heads // c.kv_heads
        kv = range(share.parts[0].start * c.head_size, share.parts[0].stop * c.head_size)
        heads = range(kv.start * group, kv.stop * group)
        queries, keys, values = b.project(
            x,
            Matrix(weight(layer, "attn_q"), heads),
            Matrix(weight(layer, "attn_k"), kv),
            Matrix(weight(layer, "attn_v"), kv),
        )
        mixed = self.attend(b, queries, keys, values, layer)
        return b.project(mixed, Matrix(weight(layer, "attn_output"), inputs=heads))[0]

    def experts_share(self, b: Backend[R], share: Share, x: R, routes: R) -> R:
        gate, up, down = (weight(share.layer, f"ffn_{part}_exps") for part in ("gate", "up", "down"))
        return b.experts(x, routes, gate, up, down, share)

    def output_share(self, b: Backend[R], share: Share, x: R) -> R:
        return b.project(x, Matrix(self._output, share.parts[0]))[0]

    # The parts of those.

    def norm(self, b: Backend[R], x: R, name: str) -> R:
        return b.norm(x, name, self.config.norm_epsilon)

    def attend(self, b: Backend[R], queries: R, keys: R, values: R, layer: int) -> R:
        c = self.config
        rope = Rope(c.head_size, c.rope_base, c.adjacent_rope)
        return b.attend(queries, keys, values, rope, c.attention_scale, layer)

    def add_residual(self, b: Backend[R], x: R, partials: list[R], scale: float = 1.0) -> R:
        for partial in partials:
            x = b.add(x, partial, scale)
        return x
