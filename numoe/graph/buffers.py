"""Assigns a graph's values to buffers. A buffer is used again once nothing reads its value any more."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from numoe.graph.builder import Graph
from numoe.graph.rows import Rows, RowsShape


class BufferName(NamedTuple):
    """A buffer keeps its shape, so that the padding of its rows stays zero."""

    shape: RowsShape
    number: int  # Each shape counts its buffers from 0.


def assign_buffers(graph: Graph, placed: Collection[Rows] = ()) -> dict[Rows, BufferName]:
    """Gives every value a buffer, except those that are `placed` elsewhere. No output shares an input's buffer."""
    last_uses = graph.last_uses()
    elsewhere = set(placed)
    assigned: dict[Rows, BufferName] = {}
    counts: Counter[RowsShape] = Counter()
    free: dict[RowsShape, list[BufferName]] = defaultdict(list)

    def assign(rows: Rows) -> None:
        if rows in assigned or rows in elsewhere:
            return
        if free[rows.shape]:
            assigned[rows] = free[rows.shape].pop()
        else:
            assigned[rows] = BufferName(rows.shape, counts[rows.shape])
            counts[rows.shape] += 1

    for rows in graph.inputs:
        assign(rows)
    for index, operation in enumerate(graph.operations):
        for rows in operation.writes:
            assign(rows)
        for rows in dict.fromkeys((*operation.reads, *operation.writes)):
            if last_uses[rows] == index and rows in assigned:
                free[rows.shape].append(assigned[rows])
    return assigned


def count_buffers(graph: Graph, placed: Collection[Rows] = ()) -> Counter[RowsShape]:
    return Counter(name.shape for name in set(assign_buffers(graph, placed).values()))
