"""The dispatches that make up each operation. Sizes are constants of a shader, so all blocks share its pipeline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatchmethod

from numoe.checkpoint.weight_types import NATIVE
from numoe.plan import RING_ROWS
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu import step_table as table
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.products import Product, Routing, divide_up
from numoe_worker.backends.gpu.step_table import Grid, Shape
from numoe_worker.backends.host.recorder import stride_of

WINDOW = 4096  # tokens that one workgroup of attention takes in one dispatch
_TILE_COLUMNS, _VECTOR_COLUMNS, _THREADS = 64, 16, 64
_TYPE_NUMBERS = {kind.name: number for number, kind in NATIVE.items()}


@dataclass(frozen=True)
class Launch:
    files: tuple[str, ...]
    constants: Constants
    bindings: tuple[ops.Memory, ...]
    grid: Callable[[Shape], Grid]


class Launcher:
    def __init__(self, sizes: Sizes, scratch: Scratch, number: Callable[[int], ops.Memory]) -> None:
        """`number` gives a memory that holds one."""
        self._sizes, self._step, self._scratch, self._number = sizes, sizes.table, scratch, number

    @singledispatchmethod
    def of(self, op: ops.Op) -> Iterator[Launch]:
        raise TypeError(op)

    @of.register
    def _norm(self, op: ops.Norm) -> Iterator[Launch]:
        constants = {"SIZE": op.size, "STRIDE": op.x.stride, "EPSILON": float(op.epsilon)}
        yield Launch(("norm",), constants, (op.x.memory, op.weight, op.out.memory), op.x.grid(op.x.width // op.size))

    @of.register
    def _add(self, op: ops.Add) -> Iterator[Launch]:
        constants, grid = (
            {"QUADS": op.x.stride // 4, "SCALE": float(op.scale)},
            op.x.grid(divide_up(op.x.stride, 4 * _THREADS)),
        )
        yield Launch(("add",), constants, (op.addend.memory, op.x.memory), grid)

    @of.register
    def _gate(self, op: ops.Gate) -> Iterator[Launch]:
        constants, grid = {"STRIDE": op.x.stride, "IS_SILU": op.is_silu}, op.x.grid(divide_up(op.x.stride, _THREADS))
        yield Launch(("gate",), constants, (op.by.memory, op.x.memory), grid)

    @of.register
    def _splice(self, op: ops.Splice) -> Iterator[Launch]:
        grid = op.x.grid(divide_up(op.runs * op.size, _THREADS))
        yield Launch(("splice",), op.constants, (op.x.memory, op.out.memory), grid)

    @of.register
    def _recur(self, op: ops.Recur) -> Iterator[Launch]:
        delta, shared = op.delta, (self._step, op.slots)
        tokens = self._scratch.get("tokens", 4 * op.x.stride * (self._sizes.step_rows + RING_ROWS * self._sizes.slots))
        heads, strips = 2 * delta.key_heads + delta.value_heads, op.out.width // 32
        inputs = (*shared, op.x.memory, op.filter, op.rates, op.offsets, tokens)
        yield Launch(("state", "prepare"), op.constants, inputs, lambda shape: (heads + 1, op.tokens(shape)))
        yield Launch(("state", "recur"), op.constants, (*shared, tokens, op.out.memory), lambda s: (strips, s.segments))
        chunks = divide_up(op.x.stride, _THREADS)
        yield Launch(
            ("state", "remember"), op.constants, (*shared, op.x.memory), lambda s: (chunks, RING_ROWS, s.segments)
        )

    @of.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants = {"QUADS": op.x.stride // 4, "OUTPUT_ROWS_AT": table.OUTPUT_ROWS_AT}
        grid = op.out.grid(divide_up(op.x.stride, 4 * _THREADS))
        yield Launch(("keep_outputs",), constants, (self._step, op.x.memory, op.out.memory), grid)

    @of.register
    def _choose(self, op: ops.Choose) -> Iterator[Launch]:
        bindings = (op.logits.memory, op.routes.memory, op.counts, op.preferences or self._step)
        yield Launch(("choose",), op.constants, bindings, lambda shape: (shape.count(op.logits.only_outputs),))

    @of.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(Product(op.slab, op.x, op.out, op.bias))

    @of.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        routing = Routing(op, self._scratch, self._sizes)
        grouped = (self._step, op.routes.memory, op.places, routing.order, op.visits)
        yield Launch(("group",), routing.constants, grouped, lambda shape: (min(1, routing.tiles(shape)),))
        for product in routing.products():
            yield from self._product(product)
        combined = (routing.results.memory, op.routes.memory, op.places, op.out.memory, op.visits, self._step)
        yield Launch(("combine",), routing.constants, combined, op.out.grid(divide_up(op.out.width, _THREADS)))

    @of.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        size, heads = op.attention.head_size, len(op.cache.heads)
        padded, quads = stride_of(op.value_size), divide_up(op.group, 4)
        places = {"PLACES_AT": table.PLACES_AT, "PARTS_AT": table.PARTS_AT}
        constants = {**op.constants, **places, "QUADS": quads, "WINDOW": WINDOW, "SUMS": padded}
        cache, rope = (op.cache.keys, op.cache.values), (self._step, op.turns)
        stored, grid = constants | {"STRIDE": op.keys.stride}, op.keys.grid(heads * stride_of(size) // 32)
        yield Launch(
            ("rope", "store"), stored | {"BYTES": stored["KEY_BYTES"]}, (*rope, op.keys.memory, cache[0]), grid
        )
        if not op.attention.latent_size:
            stored |= {"BYTES": stored["VALUE_BYTES"], "ROPE_AT": size}
            yield Launch(("rope", "store"), stored, (*rope, op.values.memory, cache[1]), grid)

        all_quads = op.keys.width // size * quads
        state = self._scratch.get(
            "state", 16 * max(self._sizes.step_rows, table.MOST_ROW_PARTS) * all_quads * (padded + 2)
        )
        for window in range(divide_up(self._sizes.tokens, WINDOW)):

            def if_reached(shape: Shape, window: int = window) -> Grid:
                return heads * quads, shape.rows, shape.parts * (window * WINDOW * shape.parts < shape.context)

            yield Launch(
                ("rope", "attend"),
                constants,
                (*rope, op.queries.memory, *cache, self._number(window), state),
                if_reached,
            )
        grid = op.out.grid(divide_up(heads * quads * padded, _THREADS))
        yield Launch(("merge",), constants, (self._step, state, op.out.memory, op.sinks or self._step), grid)

    def _product(self, product: Product) -> Iterator[Launch]:
        slab, kind, routing = product.slab, product.slab.type, product.routing
        is_aligned = (slab.column_bytes if kind.block_weights == 1 else kind.block_bytes) % 4 == 0
        constants = {**_TYPE_NUMBERS, **product.constants, "TYPE": kind.number, "IS_ALIGNED": is_aligned}
        tables = (product.bias or self._step, self._scratch.codebook(kind) or self._step)
        operands = (slab.memory, product.x.memory, product.out.memory, *tables)
        routes = (routing.op.routes.memory, routing.op.places) if routing else (self._step, self._step)
        yield Launch(
            ("weights", "coded", "product", "matrix_vector"),
            constants,
            (*operands, *routes),
            lambda shape: (divide_up(slab.columns, _VECTOR_COLUMNS), product.lone_slots(shape)),
        )
        yield Launch(
            ("weights", "coded", "product", "matrix_matrix"),
            constants,
            (*operands, self._step, routing.order if routing else self._step),
            lambda shape: (divide_up(slab.columns, _TILE_COLUMNS), product.tiles(shape)),
        )
