"""What a graph needs: its weights, its caches and its buffers. The planner turns these into bytes and seconds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from numoe.graph import operations as ops
from numoe.graph.buffers import count_buffers
from numoe.graph.builder import Graph
from numoe.graph.rows import RowsShape, stride_of
from numoe.graph.weights import Tensors
from numoe.limits import RING_ROWS


class KvCache(NamedTuple):
    query_heads: int
    kv_heads: int
    key_size: int
    has_values: bool
    window: int
    rope_size: int


class ExpertRows(NamedTuple):
    """What an `Experts` operation makes for each row, between its products."""

    top_k: int
    width: int  # This is the widest slice of an expert.
    mean_width: float  # This is over all the experts, held or not.
    shape: RowsShape  # This is the shape of its input.


@dataclass
class GraphCosts:
    weight_count: int = 0
    weight_bytes: int = 0
    mappable_bytes: int = 0  # These weights can be used as the file has them.
    kv_caches: list[KvCache] = field(default_factory=list)
    state_floats: int = 0  # This is the size of one slot of its recurrent states.
    recurrent_widths: list[int] = field(default_factory=list)  # These are the widths of its delta-nets' inputs.
    expert_rows: list[ExpertRows] = field(default_factory=list)
    buffers: Counter[RowsShape] = field(default_factory=Counter)  # Values that are handed in need none of these.
    all_buffers: Counter[RowsShape] = field(default_factory=Counter)  # A GPU needs buffers for those values too.


def costs_of(graph: Graph, tensors: Tensors) -> GraphCosts:
    costs = GraphCosts(buffers=count_buffers(graph, placed=graph.handed_in), all_buffers=count_buffers(graph))
    for operation in graph.operations:
        _add_weights(costs, operation, tensors)
        match operation:
            case ops.Attend():
                costs.kv_caches.append(_kv_cache_of(operation))
            case ops.DeltaNet():
                delta = operation.recurrence.delta
                costs.state_floats += delta.value_heads * delta.head_size**2 + RING_ROWS * stride_of(operation.x.width)
                costs.recurrent_widths.append(operation.x.width)
            case ops.Experts():
                widths = [len(columns) for columns in operation.experts.slices]
                mean_width = sum(widths) / len(widths)
                costs.expert_rows.append(ExpertRows(operation.top_k, max(widths), mean_width, operation.x.shape))
    return costs


def _add_weights(costs: GraphCosts, operation: ops.Operation, tensors: Tensors) -> None:
    for weight in operation.weights:
        for name, count in weight.counts(tensors).items():
            size = tensors[name].held_as.bytes_for(count)
            costs.weight_count += count
            costs.weight_bytes += size
            if tensors[name].is_mappable:
                costs.mappable_bytes += size


def _kv_cache_of(operation: ops.Attend) -> KvCache:
    attention = operation.attention
    return KvCache(
        query_heads=operation.queries.width // attention.head_size,
        kv_heads=operation.kv_heads,
        key_size=attention.head_size,
        has_values=operation.values is not None,
        window=attention.window,
        rope_size=attention.rope.size,
    )
