"""The kernel launches that make up each operation, and their tile sizes. All blocks share the compiled kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatchmethod
from typing import Any

import torch

from numoe.graph.rows import stride_of
from numoe.limits import RING_ROWS
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda.kernels import attention, delta_net, products, routing, rows
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.products import ExpertProducts, Product, divide_up
from numoe_worker.backends.gpu.step_table import MAX_ROW_PARTITIONS, Grid, Shape, next_power_of_two

OPTIONS = {"num_warps": 4, "num_stages": 2}
_CHUNK = 1024  # How many values a program of an elementwise kernel takes.
_RING_CHUNK = 256  # How many values of each of a ring's rows a program takes.
_VECTOR_WEIGHTS = 4096  # How many weights a matrix-vector program decodes at a time: 32 for each thread.
_TILE_SIZE = 64  # The columns and the depth of a matrix-matrix tile, and the most tokens in a tile of keys.
_MIN_DOT_SIZE = 16  # Tensor cores need at least this much in each dimension.
_ATTENTION_TILE_VALUES = 64 * 128  # A tile of queries or keys must fit the shared memory.


@dataclass(frozen=True)
class Launch:
    kernel: Any
    tensors: tuple[torch.Tensor, ...]
    known_constants: Constants  # These may be more than the kernel takes.
    grid: Callable[[Shape], Grid]

    @property
    def constants(self) -> Constants:
        names = self.kernel.arg_names[len(self.tensors) :]
        return {name: self.known_constants[name] for name in names}


class Launcher:
    def __init__(self, sizes: Sizes, scratch: Scratch) -> None:
        self._sizes = sizes
        self._scratch = scratch
        self._step = _ints(sizes.table)

    @singledispatchmethod
    def launches_for(self, op: ops.Op) -> Iterator[Launch]:
        raise TypeError(op)

    @launches_for.register
    def _norm(self, op: ops.Norm) -> Iterator[Launch]:
        lanes = next_power_of_two(op.size)
        runs = max(1, _CHUNK // lanes)
        runs_in_row = op.x.width // op.size
        constants = {
            "COUNT_AT": op.x.count_at,
            "STRIDE": op.x.stride,
            "SIZE": op.size,
            "EPSILON": op.epsilon,
            "LANES": lanes,
            "RUNS": runs,
            "RUNS_IN_ROW": runs_in_row,
        }
        tensors = (self._step, _floats(op.x.memory), _floats(op.weight), _floats(op.out.memory))
        yield Launch(rows.norm, tensors, constants, _flat_grid(op.x, runs_in_row, runs))

    @launches_for.register
    def _add(self, op: ops.Add) -> Iterator[Launch]:
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "SCALE": op.scale, "CHUNK": _CHUNK}
        tensors = (self._step, _floats(op.addend.memory), _floats(op.x.memory))
        yield Launch(rows.add, tensors, constants, _flat_grid(op.x, op.x.stride, _CHUNK))

    @launches_for.register
    def _gate(self, op: ops.Gate) -> Iterator[Launch]:
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "IS_SILU": op.is_silu, "CHUNK": _CHUNK}
        tensors = (self._step, _floats(op.by.memory), _floats(op.x.memory))
        yield Launch(rows.gate, tensors, constants, _flat_grid(op.x, op.x.stride, _CHUNK))

    @launches_for.register
    def _splice(self, op: ops.Splice) -> Iterator[Launch]:
        constants = {**op.constants, "CHUNK": _CHUNK}
        tensors = (self._step, _floats(op.x.memory), _floats(op.out.memory))
        yield Launch(rows.splice, tensors, constants, _flat_grid(op.x, op.runs * op.size, _CHUNK))

    @launches_for.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants = {"STRIDE": op.x.stride, "CHUNK": _CHUNK}
        tensors = (self._step, _floats(op.x.memory), _floats(op.out.memory))
        yield Launch(rows.keep_outputs, tensors, constants, _flat_grid(op.out, op.x.stride, _CHUNK))

    @launches_for.register
    def _delta_net(self, op: ops.DeltaNet) -> Iterator[Launch]:
        tokens = _floats(self._scratch.get("tokens", op.tokens_bytes(self._sizes.step_rows, self._sizes.slots)))
        slots = _floats(op.slots)
        inputs = _floats(op.x.memory)
        constants = {
            **op.constants,
            "LANES": next_power_of_two(op.delta.head_size),
            "HEAD_LANES": next_power_of_two(op.delta.value_heads),
            "TOKENS": RING_ROWS,
            "CHUNK": _RING_CHUNK,
        }
        yield Launch(
            delta_net.convolve,
            (self._step, slots, inputs, _floats(op.filter), _floats(op.rates), _floats(op.offsets), tokens),
            constants,
            lambda shape: (op.convolved_heads + 1, divide_up(op.tokens(shape), RING_ROWS)),
        )
        yield Launch(
            delta_net.delta_rule,
            (self._step, slots, tokens, _floats(op.out.memory)),
            constants,
            lambda shape: (op.out.width // 32, shape.sequences),
        )
        yield Launch(
            delta_net.save_inputs,
            (self._step, slots, inputs),
            constants,
            lambda shape: (divide_up(op.x.stride, _RING_CHUNK), shape.sequences),
        )

    @launches_for.register
    def _route(self, op: ops.Route) -> Iterator[Launch]:
        lanes = next_power_of_two(op.logits.width)
        rows_per_program = max(1, _CHUNK // lanes)
        constants = {**op.constants, "LANES": lanes, "ROWS": rows_per_program}
        score_bias = self._optional_floats(op.preferences)
        tensors = (self._step, _floats(op.logits.memory), _ints(op.routes.memory), _ints(op.counts), score_bias)
        yield Launch(routing.route, tensors, constants, _flat_grid(op.logits, 1, rows_per_program))

    @launches_for.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(Product(op.slab, op.x, op.out, op.bias))

    @launches_for.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        experts = ExpertProducts(op, self._scratch, self._sizes)
        constants = {**experts.constants, "CHUNK": _CHUNK}
        routes = _ints(op.routes.memory)
        places = _ints(op.places)
        counters = _ints(op.visits)
        yield Launch(
            routing.sort_by_expert,
            (self._step, routes, places, _ints(experts.order), counters),
            constants,
            lambda shape: (op.count if experts.is_sorted(shape) else 0,),
        )
        for product in experts.products():
            yield from self._product(product)
        yield Launch(
            routing.combine,
            (self._step, _floats(experts.results.memory), routes, places, _floats(op.out.memory), counters),
            constants,
            _flat_grid(op.out, op.out.stride, _CHUNK),
        )

    @launches_for.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        yield self._store_kv(op, op.keys, op.cache.keys, {"BYTES": op.constants["KEY_BYTES"]})
        if not op.attention.latent_size:
            yield self._store_kv(op, op.values, op.cache.values, {"BYTES": op.constants["VALUE_BYTES"], "ROPE_SIZE": 0})

        query_heads = op.out.width // op.value_size
        partial_count = max(self._sizes.step_rows, MAX_ROW_PARTITIONS) * query_heads
        partials = _floats(self._scratch.get("attention", 4 * partial_count * (op.value_size + 2)))
        dim = next_power_of_two(stride_of(op.value_size))
        yield self._attend_to_partitions(op, dim, partials, is_generation=True)
        yield self._attend_to_partitions(op, dim, partials, is_generation=False)

        heads_per_program = max(1, _CHUNK // dim)
        yield Launch(
            attention.merge,
            (self._step, partials, _floats(op.out.memory), self._optional_floats(op.sinks)),
            {**op.constants, "DIM": dim, "TILE_HEADS": heads_per_program},
            _flat_grid(op.out, len(op.cache.heads) * op.group, heads_per_program),
        )

    def _store_kv(self, op: ops.Attend, source: ops.DeviceRows, cache: ops.Memory, overrides: Constants) -> Launch:
        dim = next_power_of_two(stride_of(op.attention.head_size))
        tokens = max(1, 2 * _CHUNK // dim)
        return Launch(
            attention.store_kv,
            (self._step, _ints(op.turns), _floats(source.memory), cache),
            {**op.constants, **overrides, "STRIDE": op.keys.stride, "TOKENS": tokens, "DIM": dim},
            lambda shape: (len(op.cache.heads), divide_up(shape.rows, tokens)),
        )

    def _attend_to_partitions(self, op: ops.Attend, dim: int, partials: torch.Tensor, is_generation: bool) -> Launch:
        """Returns the launch for generation steps, or the launch for all other steps."""
        tile_keys = max(_MIN_DOT_SIZE, min(_TILE_SIZE, _ATTENTION_TILE_VALUES // dim))
        if is_generation:  # Rows of different sequences share no keys, so each row has programs of its own.
            lanes = min(tile_keys, max(_MIN_DOT_SIZE, next_power_of_two(op.group)))
            tile_heads = min(lanes, op.group)
            tokens = 1
        else:
            lanes = tile_keys
            tile_heads = min(lanes, op.group)
            tokens = lanes // tile_heads
        head_tiles = len(op.cache.heads) * divide_up(op.group, tile_heads)
        tail = op.attention.head_size - dim
        constants = {
            **op.constants,
            "DIM": dim,
            "TAIL": max(_MIN_DOT_SIZE, next_power_of_two(tail)) if tail > 0 else 0,
            "TILE_KEYS": tile_keys,
            "TILE_HEADS": tile_heads,
            "LANES": lanes,
            "TOKENS": tokens,
            "IS_LATENT": bool(op.attention.latent_size),
        }

        def grid(shape: Shape) -> Grid:
            if shape.is_generation != is_generation:
                return (0,)
            return head_tiles, divide_up(shape.rows, tokens), shape.partitions

        tensors = (self._step, _ints(op.turns), _floats(op.queries.memory), op.cache.keys, op.cache.values, partials)
        return Launch(attention.attend, tensors, constants, grid)

    def _product(self, product: Product) -> Iterator[Launch]:
        slab = product.slab
        constants = {**product.constants, "TYPE": slab.type.name}
        operands = (
            slab.memory,
            _floats(product.x.memory),
            _floats(product.out.memory),
            self._optional_floats(product.bias),
            self._optional_floats(self._scratch.codebook(slab.type)),
        )
        if product.experts:
            routes = _ints(product.experts.op.routes.memory)
            places = _ints(product.experts.op.places)
            order = _ints(product.experts.order)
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
        yield Launch(
            products.matrix_matrix,
            (*operands, self._step, order),
            {**constants, "TILE_COLUMNS": _TILE_SIZE, "TILE_DEPTH": _TILE_SIZE},
            lambda shape: (divide_up(slab.columns, _TILE_SIZE), product.tiles(shape)),
        )

    def _optional_floats(self, memory: ops.Memory | None) -> torch.Tensor:
        """A kernel needs a pointer even for what it will not read, so the step table stands in for None."""
        return _floats(self._sizes.table if memory is None else memory)


def _floats(memory: torch.Tensor) -> torch.Tensor:
    return memory.view(torch.float32)


def _ints(memory: torch.Tensor) -> torch.Tensor:
    return memory.view(torch.int32)


def _flat_grid(over: ops.DeviceRows, items_per_row: int, items_per_program: int) -> Callable[[Shape], Grid]:
    return lambda shape: (divide_up(shape.count(over.only_outputs) * items_per_row, items_per_program),)
