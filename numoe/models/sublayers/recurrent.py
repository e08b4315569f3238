"""Linear attentions, which keep a state instead of a KV cache. A shard has key heads, with their value heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Recurrence, RecurrentHeads
from numoe.graph.rows import Rows
from numoe.graph.weights import Vector
from numoe.limits import PANEL_COLUMNS
from numoe.models.sublayers.attention import head_granule
from numoe.models.sublayers.base import CacheKind, Division, LayerTensors, Module, Shapes, columns_of
from numoe.plan import Shard


@dataclass(frozen=True)
class Recurrent(Module):
    kind = "attention"

    heads: RecurrentHeads
    epsilon: float

    def cache(self) -> CacheKind:
        return "states"

    def check(self, where: Path) -> None:
        if self.heads.key_size % PANEL_COLUMNS or self.heads.value_size % PANEL_COLUMNS:
            raise unsupported(where, f"recurrent heads that are not a multiple of {PANEL_COLUMNS} long")
        if self.heads.value_heads % self.heads.key_heads:
            raise unsupported(where, "recurrent value heads that do not share key heads evenly")

    def _division(self, input_granule: int) -> Division:
        heads = self.heads
        return Division(heads.key_heads, head_granule(heads.group * heads.value_size, input_granule))

    def _recurrence(
        self, tensors: LayerTensors, key_heads: range, value_heads: Sequence[range], convolved: Sequence[range]
    ) -> Recurrence:
        """`convolved` has the shard's channels of the filter: those of its queries, its keys, and then its values."""
        heads = self.heads
        alphas = tuple(columns_of(some, heads.alphas_per_head) for some in value_heads)
        return Recurrence(
            replace(heads, key_heads=len(key_heads), value_heads=heads.group * len(key_heads)),
            filter=tensors.filter("ssm_conv1d", convolved),
            rates=Vector(tensors.name("ssm_a"), tuple(value_heads)),
            offsets=Vector(tensors.name("ssm_dt"), alphas),
            first_key_head=key_heads.start,
        )


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    gates_by_silu: bool = True  # Otherwise a sigmoid gates the output.

    def shapes(self) -> Shapes:
        heads = self.heads
        values = heads.value_heads * heads.value_size
        return {
            "attn_qkv.weight": (heads.convolved_width, self.hidden),
            "attn_gate.weight": (values, self.hidden),
            "ssm_alpha.weight": (heads.value_heads, self.hidden),
            "ssm_beta.weight": (heads.value_heads, self.hidden),
            "ssm_conv1d.weight": (heads.convolved_width, heads.taps),
            "ssm_a.weight": (heads.value_heads,),
            "ssm_dt.weight": (heads.value_heads,),
            "ssm_norm.weight": (heads.value_size,),
            "ssm_out.weight": (self.hidden, values),
        }

    def division(self, tensors: LayerTensors) -> Division:
        heads = self.heads
        input_granule = tensors.input_granule("ssm_out")
        if not heads.is_tiled:
            return self._division(input_granule)
        tile_inputs = heads.key_heads * heads.value_size
        if tile_inputs % input_granule:
            return Division(heads.key_heads, granule=heads.key_heads)
        return Division(heads.key_heads, head_granule(heads.value_size, input_granule))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (key_heads,) = shard.slices
        size = self.heads.value_size
        value_heads = self._value_heads(key_heads)
        convolved = self._convolved_columns(key_heads, value_heads)

        matrices = [tensors.matrix("attn_qkv", columns) for columns in convolved]
        matrices += [tensors.matrix("ssm_alpha", heads) for heads in value_heads]
        matrices += [tensors.matrix("ssm_beta", heads) for heads in value_heads]
        gate_matrices = [tensors.matrix("attn_gate", columns_of(heads, size)) for heads in value_heads]
        projected = graph.project(inputs[0], *matrices, *gate_matrices)
        x = graph.join(projected[: len(matrices)])
        gates = projected[len(matrices) :]

        recurrence = self._recurrence(tensors, key_heads, value_heads, convolved)
        mixed = graph.recur(x, recurrence, cache=tensors.prefix + self.kind)
        mixed = graph.norm(mixed, tensors.name("ssm_norm"), self.epsilon)

        results = []
        tiles = graph.split(mixed, [gate.width for gate in gates])
        for heads, tile, gate in zip(value_heads, tiles, gates, strict=True):
            graph.gate(tile, gate, self.gates_by_silu)
            results.append(graph.project(tile, tensors.matrix("ssm_out", inputs=columns_of(heads, size)))[0])
        return graph.sum(results)

    def _value_heads(self, key_heads: range) -> tuple[range, ...]:
        """Returns the slices of the value heads that go with these key heads. Tiled heads lie apart."""
        heads = self.heads
        if not heads.is_tiled or len(key_heads) == heads.key_heads:
            return (columns_of(key_heads, heads.group),)
        tile_starts = range(0, heads.value_heads, heads.key_heads)
        return tuple(columns_of(key_heads, 1, start) for start in tile_starts)

    def _convolved_columns(self, key_heads: range, value_heads: Sequence[range]) -> list[range]:
        """Returns the shard's columns of attn_qkv, which has all the queries, then the keys, and then the values."""
        size = self.heads.key_size
        keys_at = self.heads.key_heads * size
        values = [columns_of(heads, self.heads.value_size, 2 * keys_at) for heads in value_heads]
        return [columns_of(key_heads, size), columns_of(key_heads, size, keys_at), *values]


@dataclass(frozen=True)
class ChannelDeltaNet(Recurrent):
    """KDA: a delta-net in which each channel of a key has a decay of its own. Decays and gates come through latents."""

    steepest_decay: float  # A state keeps at least exp(-steepest_decay) of itself at each token.

    def shapes(self) -> Shapes:
        heads = self.heads
        width = heads.key_heads * heads.key_size
        shapes: Shapes = {f"attn_{projection}.weight": (width, self.hidden) for projection in "qkv"}
        for latent in "fg":
            shapes[f"ssm_{latent}_a.weight"] = (heads.key_size, self.hidden)
            shapes[f"ssm_{latent}_b.weight"] = (width, heads.key_size)
        return shapes | {
            "ssm_beta.weight": (heads.key_heads, self.hidden),
            "ssm_conv1d.weight": (heads.convolved_width, heads.taps),
            "ssm_a.weight": (heads.key_heads,),
            "ssm_dt.weight": (width,),
            "ssm_norm.weight": (heads.value_size,),
            "attn_output.weight": (self.hidden, width),
        }

    def division(self, tensors: LayerTensors) -> Division:
        return self._division(tensors.input_granule("attn_output"))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (heads,) = shard.slices
        size = self.heads.key_size
        columns = columns_of(heads, size)
        decay_latent, gate_latent = graph.project(inputs[0], tensors.matrix("ssm_f_a"), tensors.matrix("ssm_g_a"))
        (alphas,) = graph.project(decay_latent, tensors.matrix("ssm_f_b", columns))
        (gates,) = graph.project(gate_latent, tensors.matrix("ssm_g_b", columns))
        matrices = [tensors.matrix(f"attn_{projection}", columns) for projection in "qkv"]
        queries, keys, values, betas = graph.project(inputs[0], *matrices, tensors.matrix("ssm_beta", heads))

        width = self.heads.key_heads * size
        convolved = [columns_of(heads, size, start) for start in (0, width, 2 * width)]
        recurrence = self._recurrence(tensors, heads, [heads], convolved)
        recurrence = replace(recurrence, lowest_log_decay=-self.steepest_decay)
        x = graph.join([queries, keys, values, alphas, betas])
        mixed = graph.recur(x, recurrence, cache=tensors.prefix + self.kind)
        mixed = graph.norm(mixed, tensors.name("ssm_norm"), self.epsilon)
        graph.gate(mixed, gates, is_silu=False)
        return graph.project(mixed, tensors.matrix("attn_output", inputs=columns))[0]


@dataclass(frozen=True)
class Mamba(Recurrent):
    """Mamba-2. Its groups are the key heads: B is their key, C their query, x the values, and dt the alphas."""

    def shapes(self) -> Shapes:
        heads = self.heads
        values = heads.value_heads * heads.value_size
        shapes: Shapes = {f"ssm_{name}.weight": (heads.value_heads,) for name in ("a", "d", "dt")}
        return shapes | {
            "ssm_in.weight": (values + heads.convolved_width + heads.value_heads, self.hidden),
            "ssm_conv1d.weight": (heads.convolved_width, heads.taps),
            "ssm_conv1d.bias": (heads.convolved_width,),
            "ssm_norm.weight": (values,),
            "ssm_out.weight": (self.hidden, values),
        }

    def division(self, tensors: LayerTensors) -> Division:
        return self._division(tensors.input_granule("ssm_out"))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        """The filter has the channels of x, B and then C. The input matrix has the gates before those, and dt after."""
        (groups,) = shard.slices
        heads = self.heads
        value_heads = columns_of(groups, heads.group)
        values = columns_of(value_heads, heads.value_size)
        keys_at = heads.value_heads * heads.value_size
        queries_at = keys_at + heads.key_heads * heads.key_size
        convolved = (
            columns_of(groups, heads.key_size, queries_at),
            columns_of(groups, heads.key_size, keys_at),
            values,
        )

        columns = [columns_of(channels, 1, keys_at) for channels in convolved]
        columns.append(columns_of(value_heads, 1, keys_at + heads.convolved_width))
        matrices = [tensors.matrix("ssm_in", some) for some in columns]
        *projected, gates = graph.project(inputs[0], *matrices, tensors.matrix("ssm_in", values))
        recurrence = replace(
            self._recurrence(tensors, groups, [value_heads], convolved),
            bias=Vector(tensors.name("ssm_conv1d", "bias"), convolved),
            skips=Vector(tensors.name("ssm_d"), (value_heads,)),
        )
        mixed = graph.recur(graph.join(projected), recurrence, cache=tensors.prefix + self.kind)
        graph.gate(mixed, gates, is_silu=True)
        weight = Vector(tensors.name("ssm_norm"), (values,))
        mixed = graph.norm_groups(mixed, heads.group * heads.value_size, self.epsilon, weight)
        return graph.project(mixed, tensors.matrix("ssm_out", inputs=values))[0]
