"""What a graph needs: its weights, its caches and its buffers. The planner turns these into bytes and seconds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from numoe.checkpoint.weight_types import F32
from numoe.graph import operations as ops
from numoe.graph.buffers import count_buffers
from numoe.graph.builder import Graph
from numoe.graph.parameters import Entries
from numoe.graph.rows import RowsShape, stride_of
from numoe.graph.support import GPU_KINDS, runs_on
from numoe.graph.weights import Tensors
from numoe.limits import RING_ROWS, hidden_page_bytes


class KvCache(NamedTuple):
    query_heads: int
    kv_heads: int
    key_size: int
    value_size: int  # This is 0 in a latent cache.
    window: int
    rope_size: int
    most_seen: int  # A row sees at most this many tokens, or with 0 all of them.


class EntryReading(NamedTuple):
    """An operation that multiplies each row's queries by some of a sequence's entries."""

    entries: Entries
    macs: int  # Each row does this many multiply-adds with each entry.
    most_seen: int  # A row sees at most this many entries, or with 0 all of them.


class ExpertRows(NamedTuple):
    """What an `Experts` operation makes for each row, between its products."""

    top_k: int
    width: int  # This is the widest slice of an expert.
    mean_width: float  # This is over all the experts, held or not.
    shape: RowsShape  # This is the shape of its input.


@dataclass
class GraphCosts:
    weight_count: int = 0
    float_count: int = 0  # This many of the weights are float32.
    weight_bytes: int = 0
    mappable_bytes: int = 0  # These weights can be used as the file has them.
    kv_caches: list[KvCache] = field(default_factory=list)
    entry_page_bytes: int = 0  # A page of its caches of entries takes this much.
    entry_readings: list[EntryReading] = field(default_factory=list)
    indexer_ratio: int = 0  # This is set if it has an indexer.
    state_floats: int = 0  # This is the size of one slot of its recurrent states.
    history_floats: int = 0  # Its histories add this much to a slot.
    recurrent_widths: list[int] = field(default_factory=list)  # These are the widths of its recurrent inputs.
    lacked_by: set[str] = field(default_factory=set)  # These kinds of GPU cannot run one of its operations.
    expert_rows: list[ExpertRows] = field(default_factory=list)
    buffers: Counter[RowsShape] = field(default_factory=Counter)  # Values that are handed in need none of these.
    all_buffers: Counter[RowsShape] = field(default_factory=Counter)  # A GPU needs buffers for those values too.


def costs_of(graph: Graph, tensors: Tensors) -> GraphCosts:
    costs = GraphCosts(buffers=count_buffers(graph, placed=graph.handed_in), all_buffers=count_buffers(graph))
    for operation in graph.operations:
        _add_weights(costs, operation, tensors)
        costs.lacked_by.update(kind for kind in GPU_KINDS if not runs_on(kind, operation))
        match operation:
            case ops.Attend():
                costs.kv_caches.append(_kv_cache_of(operation))
            case ops.Remember():
                costs.history_floats += operation.history.rows * stride_of(operation.x.width)
            case ops.Pool():
                costs.entry_page_bytes += operation.entries.page_bytes
            case ops.RecallStates():
                costs.entry_page_bytes += hidden_page_bytes(operation.out.width)
            case ops.Choose():
                costs.indexer_ratio = operation.entries.ratio
                costs.entry_readings.append(EntryReading(operation.entries, operation.x.width, most_seen=0))
            case ops.AttendToEntries():
                costs.entry_readings += _readings_of(operation)
            case ops.Recur():
                costs.state_floats += operation.recurrence.heads.state_floats
                costs.history_floats += RING_ROWS * stride_of(operation.x.width)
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
            costs.float_count += count if tensors[name].held_as == F32 else 0
            costs.weight_bytes += size
            if tensors[name].is_mappable:
                costs.mappable_bytes += size


def _kv_cache_of(operation: ops.Attend) -> KvCache:
    attention = operation.attention
    return KvCache(
        query_heads=operation.queries.width // attention.head_size,
        kv_heads=operation.kv_heads,
        key_size=attention.head_size,
        value_size=operation.cached_value_size if operation.values else 0,
        window=attention.window,
        rope_size=attention.rope.size,
        most_seen=operation.choices.width * attention.ratio if operation.choices else attention.window,
    )


def _readings_of(operation: ops.AttendToEntries) -> list[EntryReading]:
    """The keys of the window count as entries of one token each."""
    macs = 2 * operation.queries.width
    window = Entries(operation.history.name, ratio=1, size=operation.keys.width)
    readings = [EntryReading(window, macs, operation.attention.window)]
    if operation.entries:
        readings.append(EntryReading(operation.entries, macs, operation.choices.width if operation.choices else 0))
    return readings
