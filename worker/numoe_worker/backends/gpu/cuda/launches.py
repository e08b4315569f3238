"""The kernel launches that make up each operation, and their tile sizes. All blocks share the compiled kernels."""

from collections.abc import Iterator
from functools import partial, singledispatchmethod

import torch

from numoe.graph.rows import stride_of
from numoe.limits import divide_up
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda.kernels import attention, products, recurrent, routing, rows, sparse_attention
from numoe_worker.backends.gpu.cuda.launch import (
    CHUNK,
    MIN_DOT_SIZE,
    TILE_SIZE,
    Launch,
    LaunchMaker,
    flat_grid,
    floats,
    head_lanes,
    ints,
    tile_keys,
)
from numoe_worker.backends.gpu.cuda.placed_launches import PlacedLauncher
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.products import TILE_ROWS, ExpertProducts, Product
from numoe_worker.backends.gpu.step_table import Grid, Shape, next_power_of_two

_TILE_HEIGHTS = (TILE_ROWS, 2 * TILE_ROWS, 4 * TILE_ROWS)
_VECTOR_WEIGHTS = 4096  # How many weights a matrix-vector program decodes at a time: 32 for each thread.


class Launcher(LaunchMaker):
    def __init__(self, sizes: Sizes, scratch: Scratch) -> None:
        super().__init__(sizes, scratch)
        self._for_placed = PlacedLauncher(sizes, scratch)

    @singledispatchmethod
    def launches_for(self, op: ops.Op) -> Iterator[Launch]:
        raise TypeError(op)

    @launches_for.register
    def _norm(self, op: ops.Norm) -> Iterator[Launch]:
        lanes = next_power_of_two(op.size)
        runs = max(1, CHUNK // lanes)
        runs_in_row = op.x.width // op.size
        constants = {
            "COUNT_AT": op.x.count_at,
            "STRIDE": op.x.stride,
            "SIZE": op.size,
            "EPSILON": op.epsilon,
            "WEIGHT_RUNS": op.weight_runs,
            "HAS_BIAS": op.bias is not None,
            "LANES": lanes,
            "RUNS": runs,
            "RUNS_IN_ROW": runs_in_row,
        }
        tensors = (
            self._step,
            floats(op.x.memory),
            floats(op.weight),
            self._optional_floats(op.bias),
            floats(op.out.memory),
        )
        yield Launch(rows.norm, tensors, constants, flat_grid(op.x, runs_in_row, runs))

    @launches_for.register
    def _add(self, op: ops.Add) -> Iterator[Launch]:
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "SCALE": op.scale, "CHUNK": CHUNK}
        tensors = (self._step, floats(op.addend.memory), floats(op.x.memory))
        yield Launch(rows.add, tensors, constants, flat_grid(op.x, op.x.stride, CHUNK))

    @launches_for.register
    def _gate(self, op: ops.Gate) -> Iterator[Launch]:
        constants = {**op.constants, "CHUNK": CHUNK}
        tensors = (self._step, floats(op.by.memory), floats(op.x.memory))
        yield Launch(rows.gate, tensors, constants, flat_grid(op.x, op.x.stride, CHUNK))

    @launches_for.register
    def _splice(self, op: ops.Splice) -> Iterator[Launch]:
        constants = {**op.constants, "CHUNK": CHUNK}
        tensors = (self._step, floats(op.x.memory), floats(op.out.memory))
        yield Launch(rows.splice, tensors, constants, flat_grid(op.x, op.runs * op.size, CHUNK))

    @launches_for.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants = {"STRIDE": op.x.stride, "CHUNK": CHUNK}
        tensors = (self._step, floats(op.x.memory), floats(op.out.memory))
        yield Launch(rows.keep_outputs, tensors, constants, flat_grid(op.out, op.x.stride, CHUNK))

    @launches_for.register
    def _recur(self, op: ops.Recur) -> Iterator[Launch]:
        tokens = floats(self._scratch.get("tokens", op.tokens_bytes(self._sizes.step_rows, self._sizes.slots)))
        slots = floats(op.slots)
        lanes = next_power_of_two(max(op.heads.key_size, op.heads.value_size))
        copying_programs = divide_up(op.x.width - op.heads.convolved_width, lanes)
        yield Launch(
            recurrent.convolve,
            (self._step, slots, floats(op.x.memory), floats(op.filter), self._optional_floats(op.bias), tokens),
            {**op.constants, "LANES": lanes, "TOKENS": ops.RING_ROWS},
            lambda shape: (op.convolved_heads + copying_programs, divide_up(op.tokens(shape), ops.RING_ROWS)),
        )
        weights = (floats(op.rates), floats(op.offsets), self._optional_floats(op.skips))
        yield Launch(
            recurrent.recur,
            (self._step, slots, tokens, *weights, floats(op.out.memory)),
            {**op.constants, "LANES": next_power_of_two(op.heads.key_size)},
            lambda shape: (op.out.width // 32, shape.sequences),
        )
        yield self._remember(op.x, op.slots, ops.RING_ROWS, ops.slot_floats(op.heads, op.x.stride))

    @launches_for.register
    def _rescale(self, op: ops.Rescale) -> Iterator[Launch]:
        tensors = (self._step, self._optional_floats(op.factors), floats(op.x.memory))
        yield Launch(rows.rescale, tensors, {**op.constants, "CHUNK": CHUNK}, flat_grid(op.x, op.x.stride, CHUNK))

    @launches_for.register
    def _placed(self, op: ops.Placed) -> Iterator[Launch]:
        return self._for_placed.launches_for(op.operation, op)

    @launches_for.register
    def _route(self, op: ops.Route) -> Iterator[Launch]:
        lanes = next_power_of_two(op.logits.width)
        rows_per_program = max(1, CHUNK // lanes)
        constants = {**op.constants, "LANES": lanes, "ROWS": rows_per_program}
        given = self._optional_floats(op.given.memory if op.given else None)
        score_bias = self._optional_floats(op.preferences)
        tensors = (self._step, floats(op.logits.memory), ints(op.routes.memory), ints(op.counts), score_bias, given)
        yield Launch(routing.route, tensors, constants, flat_grid(op.logits, 1, rows_per_program))

    @launches_for.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(Product(op.slab, op.x, op.out, op.bias))

    @launches_for.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        experts = ExpertProducts(op, self._scratch, self._sizes)
        constants = {**experts.constants, "CHUNK": CHUNK}
        routes = ints(op.routes.memory)
        places = ints(op.places)
        counters = ints(op.visits)

        def sorting_grid(tile_rows: int, shape: Shape) -> Grid:
            is_used = experts.is_sorted(shape) and tile_rows == _tile_rows_for(experts.rows_per_matrix(shape))
            return (op.count if is_used else 0,)

        for tile_rows in _TILE_HEIGHTS:
            yield Launch(
                routing.sort_by_expert,
                (self._step, routes, places, ints(experts.order), counters),
                {**constants, "TILE_ROWS": tile_rows},
                partial(sorting_grid, tile_rows),
            )
        for product in experts.products():
            yield from self._product(product)
        yield Launch(
            routing.combine,
            (self._step, floats(experts.results.memory), routes, places, floats(op.out.memory), counters),
            constants,
            flat_grid(op.out, op.out.stride, CHUNK),
        )

    @launches_for.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        yield self._store_kv(op, op.keys, op.cache.keys, {"BYTES": op.constants["KEY_BYTES"]})
        if not op.attention.latent_size:
            for_values = {"BYTES": op.constants["VALUE_BYTES"], "ROPE_SIZE": 0, "HEAD_SIZE": op.value_size}
            yield self._store_kv(op, op.values, op.cache.values, for_values)

        partials = self._partials(op.out.width // op.value_size, op.value_size)
        dim = next_power_of_two(stride_of(op.value_size))
        if op.choices:
            yield self._attend_to_chosen(op, op.choices, dim, partials)
        else:
            yield self._attend_to_partitions(op, dim, partials, is_generation=True)
            yield self._attend_to_partitions(op, dim, partials, is_generation=False)
        yield self._merge(partials, op.out, op.sinks, op.constants, len(op.cache.heads) * op.group, dim)

    def _attend_to_chosen(self, op: ops.Attend, choices: ops.DeviceRows, dim: int, partials: torch.Tensor) -> Launch:
        lanes = head_lanes(op.group, dim)
        constants = {
            **op.constants,
            **_tile_constants(op, dim),
            "RATIO": op.attention.ratio,
            "TOP": choices.width,
            "CHOICES_STRIDE": choices.stride,
            "LANES": lanes,
        }
        head_tiles = len(op.cache.heads) * divide_up(op.group, lanes)
        inputs = (ints(op.turns), floats(op.queries.memory), ints(choices.memory), op.cache.keys, op.cache.values)
        return Launch(
            sparse_attention.attend_to_chosen,
            (self._step, *inputs, partials),
            constants,
            lambda shape: (head_tiles, shape.rows, shape.partitions),
        )

    def _store_kv(self, op: ops.Attend, source: ops.DeviceRows, cache: ops.Memory, overrides: Constants) -> Launch:
        dim = next_power_of_two(stride_of(op.attention.head_size))
        tokens = max(1, 2 * CHUNK // dim)
        return Launch(
            attention.store_kv,
            (self._step, ints(op.turns), floats(source.memory), cache),
            {**op.constants, **overrides, "STRIDE": source.stride, "TOKENS": tokens, "DIM": dim},
            lambda shape: (len(op.cache.heads), divide_up(shape.rows, tokens)),
        )

    def _attend_to_partitions(self, op: ops.Attend, dim: int, partials: torch.Tensor, is_generation: bool) -> Launch:
        """Returns the launch for generation steps, or the launch for all other steps."""
        if is_generation:  # Rows of different sequences share no keys, so each row has programs of its own.
            lanes = head_lanes(op.group, dim)
            tile_heads = min(lanes, op.group)
            tokens = 1
        else:
            lanes = tile_keys(dim)
            tile_heads = min(lanes, op.group)
            tokens = lanes // tile_heads
        head_tiles = len(op.cache.heads) * divide_up(op.group, tile_heads)
        constants = {
            **op.constants,
            **_tile_constants(op, dim),
            "TILE_HEADS": tile_heads,
            "LANES": lanes,
            "TOKENS": tokens,
        }

        def grid(shape: Shape) -> Grid:
            if shape.is_generation != is_generation:
                return (0,)
            return head_tiles, divide_up(shape.rows, tokens), shape.partitions

        tensors = (self._step, ints(op.turns), floats(op.queries.memory), op.cache.keys, op.cache.values, partials)
        return Launch(attention.attend, tensors, constants, grid, warps=4 if is_generation else 8)

    def _product(self, product: Product) -> Iterator[Launch]:
        slab = product.slab
        constants = {**product.constants, "TYPE": slab.type.name}
        operands = (
            slab.memory,
            floats(product.x.memory),
            floats(product.out.memory),
            self._optional_floats(product.bias),
            self._optional_floats(self._scratch.codebook(slab.type)),
        )
        if product.experts:
            routes = ints(product.experts.op.routes.memory)
            places = ints(product.experts.op.places)
            order = ints(product.experts.order)
        else:  # A dense product reads none of these.
            routes = places = order = self._step

        dividing_power_of_two = slab.depth & -slab.depth
        tile_depth = max(32, min(1024, next_power_of_two(slab.depth), max(256, dividing_power_of_two)))
        tile_columns = min(ops.RUN_COLUMNS, _VECTOR_WEIGHTS // tile_depth)
        yield Launch(
            products.matrix_vector,
            (*operands, routes, places),
            {**constants, "TILE_COLUMNS": tile_columns, "TILE_DEPTH": tile_depth},
            lambda shape: (divide_up(slab.columns, tile_columns), product.untiled_rows(shape)),
        )

        def tiled_grid(tile_rows: int, shape: Shape) -> Grid:
            is_used = tile_rows == _tile_rows_for(product.rows_per_matrix(shape))
            return divide_up(slab.columns, TILE_SIZE), product.tiles(shape, tile_rows) if is_used else 0

        for tile_rows in _TILE_HEIGHTS:
            yield Launch(
                products.matrix_matrix,
                (*operands, self._step, order),
                {**constants, "TILE_ROWS": tile_rows, "TILE_COLUMNS": TILE_SIZE, "TILE_DEPTH": TILE_SIZE},
                partial(tiled_grid, tile_rows),
                warps=4 if tile_rows == TILE_ROWS else 8,
            )


def _tile_rows_for(rows: int) -> int:
    """A tile's rows share its decoded weights. So the best is the tallest that is three quarters full."""
    return max((height for height in _TILE_HEIGHTS if 4 * rows >= 3 * height), default=TILE_ROWS)


def _tile_constants(op: ops.Attend, dim: int) -> Constants:
    tail = op.attention.head_size - dim
    return {
        "DIM": dim,
        "TAIL": max(MIN_DOT_SIZE, next_power_of_two(tail)) if tail > 0 else 0,
        "TILE_KEYS": tile_keys(dim),
        "IS_LATENT": bool(op.attention.latent_size),
    }
