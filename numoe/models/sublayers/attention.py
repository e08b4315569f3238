"""Attention whose query heads share KV heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from numoe.checkpoint.settings import unsupported
from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Attention, Rope
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Vector
from numoe.models.sublayers.base import CacheKind, Division, LayerTensors, Module, Shapes, columns_of
from numoe.plan import Shard


def check_rope_fits(rope: Rope, head_size: int, where: Path) -> None:
    if head_size % 2 or rope.size > head_size:
        raise InputError(f"{where}: {rope.size} of a head's {head_size} values cannot be rotated in pairs.")


def rope_shapes(rope: Rope) -> Shapes:
    return {rope.divisors: (len(rope.frequencies),)} if rope.divisors else {}


def head_granule(head_inputs: int, input_granule: int) -> int:
    """Heads are cut with the output projection's inputs. Returns the fewest heads whose inputs can be cut off."""
    return input_granule // math.gcd(input_granule, head_inputs)


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms on the queries and the keys."""

    epsilon: float
    spans_heads: bool = False  # One norm covers all of a row's heads.


@dataclass(frozen=True)
class GroupedQueryAttention(Module):
    """A shard has some KV heads, with their query heads."""

    kind = "attention"

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int = 0
    sees_ahead: bool = field(default=False, kw_only=True)
    norms: HeadNorms | None = None
    biased: frozenset[str] = frozenset()  # These are the stems of the projections that have a bias.
    has_sinks: bool = False
    is_gated: bool = False  # Each query head is followed by as many values, whose sigmoid scales the head's output.
    has_head_gates: bool = False  # A matrix gives each head one value, whose sigmoid scales the head's output.
    narrower_values: int = 0  # If this is set, it is the size of a value.
    ratio: int = 0  # If this is set, a second input has an indexer's choices, each of which is so many tokens.

    @property
    def value_size(self) -> int:
        return self.narrower_values or self.head_size

    def with_value_size(self, size: int) -> Self:
        return self if size == self.head_size else replace(self, narrower_values=size)

    @property
    def _query_columns(self) -> int:
        """The columns of the query projection for each head."""
        return 2 * self.head_size if self.is_gated else self.head_size

    @property
    def can_divide_context(self) -> bool:
        return not (self.window or self.ratio)

    def cache(self) -> CacheKind:
        return "pages"

    def shapes(self) -> Shapes:
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        shapes: Shapes = {
            "attn_q.weight": (self.heads * self._query_columns, self.hidden),
            "attn_k.weight": (keys, self.hidden),
            "attn_v.weight": (self.kv_heads * self.value_size, self.hidden),
            "attn_output.weight": (self.hidden, self.heads * self.value_size),
        }
        if self.has_head_gates:
            shapes["attn_gate.weight"] = (self.heads, self.hidden)
        for stem in sorted(self.biased):
            shapes[f"{stem}.bias"] = shapes[f"{stem}.weight"][:1]
        if self.norms:
            shapes["attn_q_norm.weight"] = (queries if self.norms.spans_heads else self.head_size,)
            shapes["attn_k_norm.weight"] = (keys if self.norms.spans_heads else self.head_size,)
        if self.has_sinks:
            shapes["attn_sinks.weight"] = (self.heads,)
        return shapes

    def global_shapes(self) -> Shapes:
        return rope_shapes(self.rope)

    def division(self, tensors: LayerTensors) -> Division:
        if self.norms and self.norms.spans_heads:
            return Division(self.kv_heads, granule=self.kv_heads)
        group_inputs = self.heads // self.kv_heads * self.value_size
        return Division(self.kv_heads, head_granule(group_inputs, tensors.input_granule("attn_output")))

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        (kv_heads,) = shard.slices
        heads = columns_of(kv_heads, self.heads // self.kv_heads)
        x, *choices = inputs
        queries, keys, values, *head_gates = self.project(graph, tensors, x, heads, kv_heads)
        gates = head_gates[0] if head_gates else None
        if self.is_gated:
            gates = graph.splice([(queries, slice(self.head_size, None))], len(heads))
            queries = graph.splice([(queries, slice(self.head_size))], len(heads))
        if self.norms:
            queries = graph.norm(queries, tensors.name("attn_q_norm"), self.norms.epsilon)
            keys = graph.norm(keys, tensors.name("attn_k_norm"), self.norms.epsilon)

        is_first_part = shard.context.number == 0
        sinks = Vector(tensors.name("attn_sinks"), (heads,)) if self.has_sinks and is_first_part else None
        attention = Attention(
            self.head_size,
            self.rope,
            self.scale,
            window=self.window,
            sees_ahead=self.sees_ahead,
            sinks=sinks,
            context=shard.context,
            first_kv_head=kv_heads.start,
            ratio=self.ratio or 1,
        )
        mixed = graph.attend(queries, keys, values, attention, tensors.prefix + self.kind, *choices)
        if gates:
            graph.gate(mixed, gates, is_silu=False)
        is_first_shard = is_first_part and heads.start == 0
        return graph.project(mixed, self._output_matrix(tensors, heads, is_first_shard))[0]

    def project(
        self, graph: GraphBuilder, tensors: LayerTensors, x: Rows, heads: range, kv_heads: range
    ) -> tuple[Rows, ...]:
        """Returns the queries, the keys, the values, and the heads' gates if there are any."""
        matrices = [
            self._input_matrix(tensors, "attn_q", columns_of(heads, self._query_columns)),
            self._input_matrix(tensors, "attn_k", columns_of(kv_heads, self.head_size)),
            self._input_matrix(tensors, "attn_v", columns_of(kv_heads, self.value_size)),
        ]
        if self.has_head_gates:
            matrices.append(tensors.matrix("attn_gate", heads))
        return graph.project(x, *matrices)

    def check(self, where: Path) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"{where}: {self.heads} heads cannot share {self.kv_heads} KV heads evenly.")
        if self.value_size > self.head_size:
            raise unsupported(where, "values that are longer than keys")
        check_rope_fits(self.rope, self.head_size, where)

    def _input_matrix(self, tensors: LayerTensors, stem: str, columns: range) -> Matrix:
        bias = Vector(tensors.name(stem, "bias"), (columns,)) if stem in self.biased else None
        return Matrix(tensors.name(stem), columns, bias=bias)

    def _output_matrix(self, tensors: LayerTensors, heads: range, is_first_shard: bool) -> Matrix:
        """The shards' results are summed, so only the first shard adds the bias."""
        adds_bias = "attn_output" in self.biased and is_first_shard
        bias = Vector(tensors.name("attn_output", "bias")) if adds_bias else None
        return Matrix(tensors.name("attn_output"), inputs=columns_of(heads, self.value_size), bias=bias)
