"""The kernels that make up each operation, and their tiles. All blocks share what one of them compiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatchmethod
from typing import Any

import torch

from numoe.plan import RING_ROWS
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda.kernels import attention, delta, products, routing, rows
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.products import Product, Routing, divide_up
from numoe_worker.backends.gpu.step_table import MOST_ROW_PARTS, Grid, Shape
from numoe_worker.backends.host.recorder import stride_of

OPTIONS = {"num_warps": 4, "num_stages": 2}
_CHUNK = 1024  # values that a program of a row operation takes
_RING_CHUNK = 256  # of each of a ring's rows
_VECTOR_WEIGHTS = 4096  # that a program decodes at a time: 32 for each thread
_TILE = 64  # columns, and inputs at a time
_LEAST_DOT = 16  # of each of a tensor core's sizes
_ATTENTION_VALUES = 64 * 128  # of a tile of queries or keys, which must fit the shared memory


@dataclass(frozen=True)
class Launch:
    kernel: Any
    tensors: tuple[torch.Tensor, ...]
    all_constants: Constants
    grid: Callable[[Shape], Grid]

    @property
    def constants(self) -> Constants:
        return {name: self.all_constants[name] for name in self.kernel.arg_names[len(self.tensors) :]}


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _floats(*each: ops.DeviceRows) -> tuple[torch.Tensor, ...]:
    return tuple(x.memory.view(torch.float32) for x in each)


def _ints(*memories: ops.Memory) -> tuple[torch.Tensor, ...]:
    return tuple(memory.view(torch.int32) for memory in memories)


def _chunks(x: ops.DeviceRows, per_row: int, size: int) -> Callable[[Shape], Grid]:
    return lambda shape: (divide_up(shape.count(x.only_outputs) * per_row, size),)


def _runs(size: int) -> dict[str, int]:
    return {"LANES": _power_above(size), "RUNS": max(1, _CHUNK // _power_above(size))}


class Launcher:
    def __init__(self, sizes: Sizes, scratch: Scratch) -> None:
        self._sizes, self._scratch, (self._step,) = sizes, scratch, _ints(sizes.table)

    @singledispatchmethod
    def of(self, op: ops.Op) -> Iterator[Launch]:
        raise TypeError(op)

    @of.register
    def _norm(self, op: ops.Norm) -> Iterator[Launch]:
        (x, out), runs, in_row = _floats(op.x, op.out), _runs(op.size), op.x.width // op.size
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "SIZE": op.size, "EPSILON": op.epsilon}
        tensors, grid = (self._step, x, op.weight.view(torch.float32), out), _chunks(op.x, in_row, runs["RUNS"])
        yield Launch(rows.norm, tensors, {**constants, **runs, "RUNS_IN_ROW": in_row}, grid)

    @of.register
    def _add(self, op: ops.Add) -> Iterator[Launch]:
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "SCALE": op.scale, "CHUNK": _CHUNK}
        yield Launch(rows.add, (self._step, *_floats(op.addend, op.x)), constants, _chunks(op.x, op.x.stride, _CHUNK))

    @of.register
    def _gate(self, op: ops.Gate) -> Iterator[Launch]:
        constants = {"COUNT_AT": op.x.count_at, "STRIDE": op.x.stride, "IS_SILU": op.is_silu, "CHUNK": _CHUNK}
        yield Launch(rows.gate, (self._step, *_floats(op.by, op.x)), constants, _chunks(op.x, op.x.stride, _CHUNK))

    @of.register
    def _splice(self, op: ops.Splice) -> Iterator[Launch]:
        grid = _chunks(op.x, op.runs * op.size, _CHUNK)
        yield Launch(rows.splice, (self._step, *_floats(op.x, op.out)), {**op.constants, "CHUNK": _CHUNK}, grid)

    @of.register
    def _recur(self, op: ops.Recur) -> Iterator[Launch]:
        size = 4 * op.x.stride * (self._sizes.step_rows + RING_ROWS * self._sizes.slots)
        slots, tokens, *weights = self._tables(
            op.slots, self._scratch.get("tokens", size), op.filter, op.rates, op.offsets
        )
        (x, out), heads = _floats(op.x, op.out), 2 * op.delta.key_heads + op.delta.value_heads
        constants = {**op.constants, "LANES": _power_above(op.delta.head_size), "CHUNK": _RING_CHUNK}
        constants |= {"GATES": _power_above(op.delta.value_heads), "TOKENS": RING_ROWS}
        yield Launch(
            delta.prepare,
            (self._step, slots, x, *weights, tokens),
            constants,
            lambda shape: (heads + 1, divide_up(op.tokens(shape), RING_ROWS)),
        )
        strips, chunks = op.out.width // 32, divide_up(op.x.stride, _RING_CHUNK)
        yield Launch(delta.recur, (self._step, slots, tokens, out), constants, lambda shape: (strips, shape.segments))
        yield Launch(delta.remember, (self._step, slots, x), constants, lambda shape: (chunks, shape.segments))

    @of.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants, grid = {"STRIDE": op.x.stride, "CHUNK": _CHUNK}, _chunks(op.out, op.x.stride, _CHUNK)
        yield Launch(rows.keep_outputs, (self._step, *_floats(op.x, op.out)), constants, grid)

    @of.register
    def _choose(self, op: ops.Choose) -> Iterator[Launch]:
        tensors, runs = (self._step, *_floats(op.logits), *_ints(op.routes.memory, op.counts)), _runs(op.logits.width)
        yield Launch(
            routing.choose,
            (*tensors, *self._tables(op.preferences)),
            {**op.constants, **runs},
            _chunks(op.logits, 1, runs["RUNS"]),
        )

    @of.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(Product(op.slab, op.x, op.out, op.bias))

    @of.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        sorting = Routing(op, self._scratch, self._sizes)
        constants = {**sorting.constants, "CHUNK": _CHUNK}
        routes, places, order, visits = _ints(op.routes.memory, op.places, sorting.order, op.visits)
        tensors = (self._step, routes, places, order, visits)
        yield Launch(routing.group, tensors, constants, lambda shape: (op.count * bool(sorting.tiles(shape)),))
        for product in sorting.products():
            yield from self._product(product)
        (results, out), grid = _floats(sorting.results, op.out), _chunks(op.out, op.out.stride, _CHUNK)
        yield Launch(routing.combine, (self._step, results, routes, places, out, visits), constants, grid)

    @of.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        heads, dim = len(op.cache.heads), _power_above(stride_of(op.value_size))
        span, tail = max(_LEAST_DOT, min(_TILE, _ATTENTION_VALUES // dim)), op.attention.head_size - dim
        constants = {**op.constants, "DIM": dim, "SPAN": span, "RUNS": max(1, _CHUNK // dim)}
        constants |= {"TAIL": max(_LEAST_DOT, _power_above(tail)) if tail > 0 else 0}
        rope, cache = (self._step, *_ints(op.turns)), (op.cache.keys, op.cache.values)
        queries, keys, values, out = _floats(op.queries, op.keys, op.values, op.out)
        floats = max(self._sizes.step_rows, MOST_ROW_PARTS) * op.out.width // op.value_size * (op.value_size + 2)
        state = self._scratch.get("state", 4 * floats).view(torch.float32)

        def store(rows: torch.Tensor, cached: torch.Tensor, **own: int | float | str) -> Launch:
            whole = _power_above(stride_of(op.attention.head_size))
            tokens = max(1, 2 * _CHUNK // whole)
            stored = constants | own | {"STRIDE": op.keys.stride, "TOKENS": tokens, "DIM": whole}
            return Launch(attention.store, (*rope, rows, cached), stored, lambda s: (heads, divide_up(s.rows, tokens)))

        def attend(lanes: int, is_generation: bool) -> Launch:
            """Rows of different sequences share no keys, so each then has a program of its own."""
            lanes = min(span, max(lanes, _power_above(op.group)))
            bunch = min(lanes, op.group)
            tokens, programs = 1 if is_generation else lanes // bunch, heads * divide_up(op.group, bunch)

            def grid(shape: Shape) -> Grid:
                return programs * (shape.is_generation == is_generation), divide_up(shape.rows, tokens), shape.parts

            tile = {"LANES": lanes, "TOKENS": tokens, "BUNCH": bunch, "IS_LATENT": bool(op.attention.latent_size)}
            return Launch(attention.attend, (*rope, queries, *cache, state), constants | tile, grid)

        yield store(keys, cache[0], BYTES=constants["KEY_BYTES"])
        if not op.attention.latent_size:
            yield store(values, cache[1], BYTES=constants["VALUE_BYTES"], ROPE_SIZE=0)
        yield from (attend(_LEAST_DOT, True), attend(span, False))
        grid = _chunks(op.out, heads * op.group, max(1, _CHUNK // dim))
        yield Launch(attention.merge, (self._step, state, out, *self._tables(op.sinks)), constants, grid)

    def _tables(self, *memories: ops.Memory) -> tuple[torch.Tensor, ...]:
        """As floats. A kernel does not read one that there is not."""
        return tuple((self._sizes.table if memory is None else memory).view(torch.float32) for memory in memories)

    def _product(self, product: Product) -> Iterator[Launch]:
        slab, sorting = product.slab, product.routing
        operands, constants = (
            (
                slab.memory,
                *_floats(product.x, product.out),
                *self._tables(product.bias, self._scratch.codebook(slab.type)),
            ),
            {**product.constants, "TYPE": slab.type.name},
        )
        routes = _ints(sorting.op.routes.memory, sorting.op.places) if sorting else (self._step, self._step)
        deep = max(32, min(1024, _power_above(slab.depth), max(256, slab.depth & -slab.depth)))
        wide = min(ops.RUN_COLUMNS, _VECTOR_WEIGHTS // deep)
        yield Launch(
            products.matrix_vector,
            (*operands, *routes),
            constants | {"WIDE": wide, "DEEP": deep},
            lambda shape: (divide_up(slab.columns, wide), product.lone_slots(shape)),
        )
        yield Launch(
            products.matrix_matrix,
            (*operands, self._step, *_ints(sorting.order if sorting else self._step)),
            constants | {"WIDE": _TILE, "DEEP": _TILE},
            lambda shape: (divide_up(slab.columns, _TILE), product.tiles(shape)),
        )
