"""Estimates the memory that holds a step's rows: a graph's buffers, and what the kernels use within an operation."""

from collections import Counter
from collections.abc import Sequence

from numoe.graph.costs import GraphCosts
from numoe.graph.rows import FLOAT_BYTES, RowsShape, stride_of
from numoe.limits import SCORED_ROWS

_INT8_BYTES = 1.7  # An activation takes this much as int8, with its scales and the scratch's room to grow.
_ATTENTION_STATE_FLOATS = 33  # A head's running sums take up to this many floats beyond its size.
_GPU_HEAD_PADDING = 3  # WebGPU takes a KV head's query heads in fours.


def cpu_rows_bytes(graphs: Sequence[GraphCosts], step_rows: int) -> int:
    """These graphs run on one CPU worker, and so share their buffers and scratch."""
    buffers: Counter[RowsShape] = Counter()
    rope_sizes: set[int] = set()
    expert_values = 0.0
    for costs in graphs:
        buffers |= costs.buffers
        rope_sizes.update(cache.rope_size for cache in costs.kv_caches)
        for rows in costs.expert_rows:
            row_values = rows.shape.width + rows.top_k * rows.mean_width
            expert_values = max(expert_values, rows.shape.capacity(step_rows) * row_values)
    angle_bytes = FLOAT_BYTES * 2 * sum(rope_sizes)
    return _buffer_bytes(buffers, step_rows) + step_rows * angle_bytes + int(_INT8_BYTES * expert_values)


def gpu_rows_bytes(graphs: Sequence[GraphCosts], step_rows: int) -> int:
    buffers: Counter[RowsShape] = Counter()
    for costs in graphs:
        buffers |= costs.all_buffers
    return _buffer_bytes(buffers, step_rows) + FLOAT_BYTES * step_rows * sum(_gpu_scratch(graphs).values())


def gpu_scores_bytes(graphs: Sequence[GraphCosts], context: int) -> int:
    """An indexer scores every entry, for a few rows at a time."""
    ratios = [costs.indexer_ratio for costs in graphs if costs.indexer_ratio]
    return FLOAT_BYTES * SCORED_ROWS * (context // min(ratios)) if ratios else 0


def widest_gpu_row(graphs: Sequence[GraphCosts]) -> int:
    """Returns the most floats that any one array on a GPU has for each row of a step."""
    widths = list(_gpu_scratch(graphs).values())
    for costs in graphs:
        widths += [stride_of(shape.width) for shape in costs.all_buffers if not shape.only_outputs]
    return max(widths)


def _buffer_bytes(buffers: Counter[RowsShape], step_rows: int) -> int:
    return sum(count * shape.buffer_bytes(step_rows) for shape, count in buffers.items())


def _gpu_scratch(graphs: Sequence[GraphCosts]) -> dict[object, int]:
    """Returns the floats for each row, by array. Operations with the same purpose and size share an array."""
    arrays: dict[object, int] = {}
    for costs in graphs:
        for cache in costs.kv_caches:
            heads = cache.query_heads + _GPU_HEAD_PADDING * cache.kv_heads
            arrays["attention", heads, cache.key_size] = heads * (cache.key_size + _ATTENTION_STATE_FLOATS)
        for reading in costs.entry_readings:
            if reading.most_seen:
                # The multiply-adds are twice the floats of the queries, which is more than enough.
                arrays["attention", reading.macs] = reading.macs
        for width in costs.recurrent_widths:
            arrays["convolved", width] = 2 * width  # It also has each sequence's ring of earlier rows.
        for rows in costs.expert_rows:
            arrays["activated", rows.top_k, rows.width] = rows.top_k * stride_of(rows.width)
            arrays["results", rows.top_k, rows.shape.width] = rows.top_k * stride_of(rows.shape.width)
    return arrays
