"""The pre-norm decoder: what its stages run, and what its shares do."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from typing import Generic, Protocol

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.config import Rope, Routing
from numoe.checkpoint.contents import all_floats
from numoe.errors import InputError
from numoe.plan import Shard, ShardKind
from numoe_worker.backends.protocol import Backend, Experts, Matrix, R
from numoe_worker.models.attention import grouped_attention
from numoe_worker.models.block import WHOLE, Block
from numoe_worker.models.delta import delta_net
from numoe_worker.models.latent import latent_attention

_PARTS = ("gate", "up", "down")
_ONE_GATE = Routing(top_k=1, normalise=False, is_sigmoid=True)


class Shares(Protocol[R]):
    def send(self, kind: ShardKind, layer: int, *inputs: R) -> Callable[[], list[R]]:
        """Starts a sublayer on its shares, wherever they are. The result waits for their partial results."""


class Decoder(Generic[R]):
    def __init__(self, checkpoint: Checkpoint, backend: Backend[R]) -> None:
        self.config, self._checkpoint, self._backend = checkpoint.config, checkpoint, backend

    # What a stage runs.

    def embed(self, shards: Shares[R]) -> R:
        return reduce(lambda x, y: self._backend.add(x, y, 1.0), shards.send("embeddings", 0)())

    def attention(self, shards: Shares[R], x: R, layer: int) -> R:
        return self._add_residual(x, shards.send("attention", layer, self._block(layer).norm(x, "attn_norm"))())

    def feed_forward(self, shards: Shares[R], x: R, layer: int) -> R:
        block = self._block(layer)
        inputs = [block.norm(x, "ffn_norm")]
        if layer not in self.config.dense:
            router, preferences = block.matrix("ffn_gate_inp"), block.vector("exp_probs_b", ending="bias")
            inputs.append(self._backend.route(inputs[0], router, self.config.routing, layer, preferences))
        return self._add_residual(x, shards.send("experts", layer, *inputs)())

    def pick(self, shards: Shares[R], x: R) -> None:
        b, c = self._backend, self.config
        parts = shards.send("output", c.layers, b.norm(x, "output_norm.weight", c.norm_epsilon))()
        b.pick(b.splice([(part, WHOLE) for part in parts]) if len(parts) > 1 else parts[0], 1 / c.logit_divisor)

    # What a share runs.

    def embeddings_share(self, shard: Shard) -> R:
        return self._backend.embed(Matrix("token_embd.weight", shard.parts[0]), self.config.embedding_scale)

    def attention_share(self, shard: Shard, x: R) -> R:
        c, block = self.config, self._block(shard.layer)
        if c.delta and shard.layer in c.recurrent:
            return delta_net(block, x, shard.parts[0], c.delta)
        if c.latent:
            return latent_attention(block, x, shard.parts[0], self._rope, c.latent)
        return grouped_attention(block, x, shard.parts[0], self._rope)

    def dense_share(self, shard: Shard, x: R, routes: R | None = None) -> R:
        """A dense block's only expert, or a shared one. The routes are not for it."""
        b, block = self._backend, self._block(shard.layer)
        gate = (
            b.route(x, block.matrix("ffn_gate_inp_shexp"), _ONE_GATE, None) if block.has("ffn_gate_inp_shexp") else None
        )
        return b.experts(x, gate, Experts(tuple(self._checkpoint.unrouted(shard.layer, p) for p in _PARTS)), shard)

    def experts_share(self, shard: Shard, x: R, routes: R) -> R:
        block, stems = self._block(shard.layer), [f"ffn_{part}_exps" for part in _PARTS]
        biases = tuple(block.name(stem, "bias") for stem in stems if block.has(stem, "bias"))
        return self._backend.experts(
            x, routes, Experts(tuple(map(block.name, stems)), biases, self.config.clamp), shard
        )

    def output_share(self, shard: Shard, x: R) -> R:
        name = "output.weight" if "output.weight" in self._checkpoint.tensors else "token_embd.weight"
        return self._backend.project(x, Matrix(name, shard.parts[0]))[0]

    def _block(self, layer: int) -> Block[R]:
        return Block(self._backend, self._checkpoint, layer)

    def _add_residual(self, x: R, partials: list[R]) -> R:
        return reduce(lambda x, partial: self._backend.add(x, partial, self.config.residual_scale), partials, x)

    @cached_property
    def _rope(self) -> Rope:
        """GGUF has Llama 3's scaling as a divisor for each frequency."""
        rope, tensor = self.config.rope, self._checkpoint.tensors.get("rope_freqs.weight")
        if not tensor:
            return rope
        if not all(divisor > 1e-9 for divisor in all_floats(tensor)):
            raise InputError(f"{self._checkpoint.path}: rope_freqs.weight holds a number that is not positive.")
        return replace(rope, frequencies=tuple(map(operator.truediv, rope.frequencies, all_floats(tensor))))
