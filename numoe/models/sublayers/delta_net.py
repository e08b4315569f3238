"""The gated delta-net, which is a linear attention with a recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numoe.checkpoint.settings import unsupported
from numoe.graph.builder import WHOLE, GraphBuilder
from numoe.graph.parameters import Delta, Recurrence
from numoe.graph.rows import Rows
from numoe.graph.weights import Vector
from numoe.models.sublayers.attention import head_granule
from numoe.models.sublayers.base import Division, LayerTensors, Module, Shapes, columns_of
from numoe.plan import Shard


@dataclass(frozen=True)
class GatedDeltaNet(Module):
    """A shard has some key heads, with their value heads."""

    kind = "attention"
    cache = "states"

    delta: Delta
    epsilon: float

    @property
    def group(self) -> int:
        """The number of value heads for each key head."""
        return self.delta.value_heads // self.delta.key_heads

    def shapes(self) -> Shapes:
        delta = self.delta
        values = delta.value_heads * delta.head_size
        convolved = 2 * delta.key_heads * delta.head_size + values
        return {
            "attn_qkv.weight": (convolved, self.hidden),
            "attn_gate.weight": (values, self.hidden),
            "ssm_alpha.weight": (delta.value_heads, self.hidden),
            "ssm_beta.weight": (delta.value_heads, self.hidden),
            "ssm_conv1d.weight": (convolved, delta.taps),
            "ssm_a.weight": (delta.value_heads,),
            "ssm_dt.weight": (delta.value_heads,),
            "ssm_norm.weight": (delta.head_size,),
            "ssm_out.weight": (self.hidden, values),
        }

    def division(self, tensors: LayerTensors) -> Division:
        delta = self.delta
        input_granule = tensors.input_granule("ssm_out")
        if not delta.is_tiled:
            return Division(delta.key_heads, head_granule(self.group * delta.head_size, input_granule))
        tile_inputs = delta.key_heads * delta.head_size
        if tile_inputs % input_granule:
            return Division(delta.key_heads, granule=delta.key_heads)
        return Division(delta.key_heads, head_granule(delta.head_size, input_granule))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (key_heads,) = shard.slices
        size = self.delta.head_size
        value_heads = self._value_heads(key_heads)
        convolved = self._convolved_columns(key_heads, value_heads)

        matrices = [tensors.matrix("attn_qkv", columns) for columns in convolved]
        matrices += [tensors.matrix("ssm_alpha", heads) for heads in value_heads]
        matrices += [tensors.matrix("ssm_beta", heads) for heads in value_heads]
        gate_matrices = [tensors.matrix("attn_gate", columns_of(heads, size)) for heads in value_heads]
        projected = graph.project(inputs[0], *matrices, *gate_matrices)
        x = graph.splice([(rows, WHOLE) for rows in projected[: len(matrices)]])
        gates = projected[len(matrices) :]

        recurrence = self._recurrence(tensors, key_heads, value_heads, convolved)
        mixed = graph.delta_net(x, recurrence, cache=tensors.prefix + self.kind)
        mixed = graph.norm(mixed, tensors.name("ssm_norm"), self.epsilon)

        results = []
        for index, (heads, gate) in enumerate(zip(value_heads, gates, strict=True)):
            own = mixed
            if len(value_heads) > 1:
                own = graph.splice([(mixed, slice(index * gate.width, (index + 1) * gate.width))])
            graph.gate(own, gate, is_silu=True)
            results.append(graph.project(own, tensors.matrix("ssm_out", inputs=columns_of(heads, size)))[0])
        return graph.sum(results)

    def check(self, where: Path) -> None:
        if self.delta.head_size not in (32, 64, 96, 128):
            raise unsupported(where, "delta-net heads that are not 32, 64, 96 or 128 long")
        if self.delta.value_heads % self.delta.key_heads:
            raise unsupported(where, "delta-net value heads that do not share key heads evenly")

    def _value_heads(self, key_heads: range) -> tuple[range, ...]:
        """Returns the slices of the value heads that go with these key heads. Tiled heads lie apart."""
        delta = self.delta
        if not delta.is_tiled or len(key_heads) == delta.key_heads:
            return (columns_of(key_heads, self.group),)
        tile_starts = range(0, delta.value_heads, delta.key_heads)
        return tuple(columns_of(key_heads, 1, start) for start in tile_starts)

    def _convolved_columns(self, key_heads: range, value_heads: Sequence[range]) -> list[range]:
        """Returns the shard's columns of attn_qkv, which has all the queries, then the keys, and then the values."""
        size = self.delta.head_size
        keys_at = self.delta.key_heads * size
        values = [columns_of(heads, size, 2 * keys_at) for heads in value_heads]
        return [columns_of(key_heads, size), columns_of(key_heads, size, keys_at), *values]

    def _recurrence(
        self, tensors: LayerTensors, key_heads: range, value_heads: tuple[range, ...], convolved: Sequence[range]
    ) -> Recurrence:
        # A file has the filter as [value][tap], and the operation takes it as [tap][value].
        taps = self.delta.taps
        filter_slices = []
        for tap in range(taps):
            filter_slices += [range(columns.start * taps + tap, columns.stop * taps, taps) for columns in convolved]
        return Recurrence(
            replace(self.delta, key_heads=len(key_heads), value_heads=self.group * len(key_heads)),
            filter=Vector(tensors.name("ssm_conv1d"), tuple(filter_slices)),
            rates=Vector(tensors.name("ssm_a"), value_heads),
            offsets=Vector(tensors.name("ssm_dt"), value_heads),
            first_key_head=key_heads.start,
        )
