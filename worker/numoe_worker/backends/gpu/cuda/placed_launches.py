"""The launches of residual streams, histories and entries. These operations come as the graph has them."""

from collections.abc import Hashable, Iterator
from functools import partial, singledispatchmethod

import torch

from numoe.graph import operations
from numoe.graph.parameters import History, Rope
from numoe.graph.rows import Rows, stride_of
from numoe.limits import SCORED_ROWS, divide_up
from numoe_worker.backends.gpu.cuda.kernels import entries, history, sparse_attention, streams
from numoe_worker.backends.gpu.cuda.launch import CHUNK, Launch, LaunchMaker, floats, head_lanes, ints, tile_keys
from numoe_worker.backends.gpu.ops import UNLIMITED, Constants, Placed
from numoe_worker.backends.gpu.step_table import Grid, Shape, next_power_of_two

_STREAM_CHUNK = 256  # How many values of each stream a program takes.
_POOLED_TOKENS = 4  # How many tokens a program pools at a time.


class PlacedLauncher(LaunchMaker):
    @singledispatchmethod
    def launches_for(self, op: operations.Operation, placed: Placed) -> Iterator[Launch]:
        raise TypeError(op)

    @launches_for.register
    def _merge_streams(self, op: operations.MergeStreams, placed: Placed) -> Iterator[Launch]:
        gates_width = op.gates.width if op.gates else 0
        constants = {"GATES_WIDTH": gates_width, "GATES_STRIDE": stride_of(gates_width), "EPSILON": float(op.epsilon)}
        yield Launch(
            streams.merge_streams,
            self._rows(placed, op.x, op.gates, op.out),
            {**constants, **_stream_constants(op.x, op.out)},
            placed.rows[op.x].grid(divide_up(op.out.width, _STREAM_CHUNK)),
        )

    @launches_for.register
    def _update_streams(self, op: operations.UpdateStreams, placed: Placed) -> Iterator[Launch]:
        constants = {
            "GATES_AT": op.gates_at,
            "GATES_STRIDE": stride_of(op.gates.width),
            "ITERATIONS": op.iterations,
            "EPSILON": float(op.epsilon),
        }
        yield Launch(
            streams.update_streams,
            self._rows(placed, op.x, op.addend, op.gates),
            {**constants, **_stream_constants(op.x, op.addend)},
            placed.rows[op.x].grid(divide_up(op.addend.width, _STREAM_CHUNK)),
        )

    @launches_for.register
    def _match_streams(self, op: operations.MatchStreams, placed: Placed) -> Iterator[Launch]:
        yield Launch(
            streams.match_streams,
            self._rows(placed, op.x, op.keys, op.values, op.out),
            {**_stream_constants(op.x, op.values), "LANES": next_power_of_two(op.values.width)},
            placed.rows[op.x].grid(op.x.width // op.values.width),
        )

    @launches_for.register
    def _add_to_history(self, op: operations.Remember, placed: Placed) -> Iterator[Launch]:
        x = placed.rows[op.x]
        yield self._remember(x, placed.memories[op.history], op.history.rows, op.history.rows * x.stride)

    @launches_for.register
    def _convolve(self, op: operations.Convolve, placed: Placed) -> Iterator[Launch]:
        slots, taps = self._memories(placed, op.history, op.filter)
        x, out = self._rows(placed, op.x, op.out)
        yield Launch(
            history.convolve_dilated,
            (self._step, slots, x, taps, out),
            {**_ring_constants(op.history, op.x), "TAPS": op.taps, "DILATION": op.dilation, "CHUNK": _STREAM_CHUNK},
            placed.rows[op.x].grid(divide_up(op.x.width, _STREAM_CHUNK)),
        )

    @launches_for.register
    def _rotate(self, op: operations.Rotate, placed: Placed) -> Iterator[Launch]:
        x = placed.rows[op.x]
        heads = x.width // op.head_size
        dim = next_power_of_two(op.rope.size)
        tile_heads = min(next_power_of_two(heads), CHUNK // dim)
        constants = {
            "HEADS": heads,
            "HEAD_SIZE": op.head_size,
            "STRIDE": x.stride,
            "TILE_HEADS": tile_heads,
            "DIM": dim,
        }
        yield Launch(
            entries.rotate,
            (self._step, ints(placed.memories[op.rope]), floats(x.memory)),
            {**constants, **_rope_constants(op.rope, op.rope_at)},
            x.grid(divide_up(heads, tile_heads)),
        )

    @launches_for.register
    def _pool(self, op: operations.Pool, placed: Placed) -> Iterator[Launch]:
        pooling = op.pooling
        size = op.entries.size
        slots, place_logits, norm = self._memories(placed, op.history, pooling.place_logits, pooling.norm)
        scratch = floats(self._scratch.get("entries", 4 * self._sizes.step_rows * size))
        turns = ints(placed.memories[pooling.rope])
        constants = {
            **_ring_constants(op.history, op.x),
            **_rope_constants(pooling.rope, pooling.rope_at),
            "RATIO": op.entries.ratio,
            "SIZE": size,
            "OVERLAPS": int(pooling.overlaps),
            "HAS_LOGITS": pooling.place_logits is not None,
            "HAS_NORM": pooling.norm is not None,
            "EPSILON": float(pooling.epsilon),
            "TOKENS": _POOLED_TOKENS,
            "DIM": next_power_of_two(size),
        }
        inputs = (slots, *self._rows(placed, op.x), place_logits, norm, turns)
        tensors = (self._step, *inputs, scratch, placed.memories[op.entries])
        yield Launch(entries.pool, tensors, constants, lambda shape: (shape.rows,))

    @launches_for.register
    def _choose(self, op: operations.Choose, placed: Placed) -> Iterator[Launch]:
        """The scores of a whole step would not fit in memory, so the rows are taken in rounds."""
        size = op.entries.size
        heads = op.x.width // size
        dim = next_power_of_two(size)
        most_entries = max(1, self._sizes.cache_tokens // op.entries.ratio)
        keys = ints(self._scratch.get("scores", 4 * SCORED_ROWS * most_entries))
        constants = {
            "RATIO": op.entries.ratio,
            "SIZE": size,
            "TOP": op.out.width,
            "HEADS": heads,
            "HAS_WEIGHTS": op.head_weights is not None,
            "STRIDE": op.x.width,
            "WEIGHTS_STRIDE": stride_of(heads),
            "KEYS_STRIDE": most_entries,
            "OUT_STRIDE": stride_of(op.out.width),
            "TILE_HEADS": head_lanes(heads, dim),
            "TILE_ENTRIES": tile_keys(dim),
            "DIM": dim,
            "CHUNK": CHUNK,
        }

        def rows_in_round(first_row: int, shape: Shape) -> Grid:
            has_choice = shape.context // op.entries.ratio > op.out.width
            return (min(SCORED_ROWS, max(0, shape.rows - first_row)) if has_choice else 0,)

        def tiles_in_round(first_row: int, shape: Shape) -> Grid:
            return divide_up(shape.context // op.entries.ratio, tile_keys(dim)), *rows_in_round(first_row, shape)

        inputs = (*self._rows(placed, op.x, op.head_weights), placed.memories[op.entries])
        out = ints(placed.rows[op.out].memory)
        for first_row in range(0, self._sizes.step_rows, SCORED_ROWS):
            first = ints(self._scratch.integer(first_row))
            yield Launch(
                entries.score, (self._step, first, *inputs, keys), constants, partial(tiles_in_round, first_row)
            )
            yield Launch(
                entries.keep_best, (self._step, first, keys, out), constants, partial(rows_in_round, first_row)
            )

    @launches_for.register
    def _attend_to_entries(self, op: operations.AttendToEntries, placed: Placed) -> Iterator[Launch]:
        attention = op.attention
        size = attention.head_size
        heads = op.queries.width // size
        dim = next_power_of_two(size)
        lanes = head_lanes(heads, dim)
        constants = {
            **_ring_constants(op.history, op.keys),
            **_rope_constants(attention.rope, attention.rope_at),
            "HEAD_SIZE": size,
            "VALUE_SIZE": size,
            "DIM": dim,
            "KV_HEADS": 1,
            "FIRST_HEAD": 0,
            "GROUP": heads,
            "OUT_STRIDE": op.out.width,
            "HAS_SINKS": attention.sinks is not None,
            "SCALE": float(attention.scale),
            "EPSILON": float(op.epsilon),
            "WINDOW": attention.window,
            "RATIO": op.entries.ratio if op.entries else 0,
            "TOP": op.choices.width if op.choices else UNLIMITED,
            "CHOICES_STRIDE": stride_of(op.choices.width) if op.choices else 0,
            "LANES": lanes,
            "TILE_KEYS": tile_keys(dim),
        }
        queries, keys, choices = self._rows(placed, op.queries, op.keys, op.choices)
        partials = self._partials(heads, size)
        caches = self._memories(placed, op.history, op.entries)
        yield Launch(
            sparse_attention.attend_to_entries,
            (self._step, ints(placed.memories[attention.rope]), queries, keys, *caches, ints(choices), partials),
            constants,
            lambda shape: (divide_up(heads, lanes), shape.rows, shape.partitions),
        )
        yield self._merge(partials, placed.rows[op.out], placed.memories.get(attention.sinks), constants, heads, dim)

    def _rows(self, placed: Placed, *values: Rows | None) -> tuple[torch.Tensor, ...]:
        return tuple(self._optional_floats(placed.rows[rows].memory if rows else None) for rows in values)

    def _memories(self, placed: Placed, *keys: Hashable) -> tuple[torch.Tensor, ...]:
        return tuple(self._optional_floats(placed.memories.get(key)) for key in keys)


def _stream_constants(all_streams: Rows, one_stream: Rows) -> Constants:
    count = all_streams.width // one_stream.width
    return {"STREAMS": count, "SIZE": one_stream.width, "LANES": next_power_of_two(count), "CHUNK": _STREAM_CHUNK}


def _ring_constants(ring: History | None, rows: Rows) -> Constants:
    stride = stride_of(rows.width)
    ring_rows = ring.rows if ring else 1
    return {"STRIDE": stride, "RING_ROWS": ring_rows, "SLOT_FLOATS": ring_rows * stride}


def _rope_constants(rope: Rope, rope_at: int) -> Constants:
    return {
        "ROPE_AT": rope_at,
        "ROPE_SIZE": rope.size,
        "IS_ADJACENT": rope.adjacent,
        "MAGNITUDE": float(rope.magnitude),
    }
