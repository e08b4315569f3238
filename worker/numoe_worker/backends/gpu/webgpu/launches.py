"""The dispatches that make up each operation. Sizes are constants of a shader, so all blocks share its pipeline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, singledispatchmethod

from numoe.checkpoint.weight_types import NATIVE
from numoe.graph.rows import stride_of
from numoe.limits import divide_up
from numoe_worker.backends.gpu import ops, step_table
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.products import ExpertProducts, Product
from numoe_worker.backends.gpu.step_table import Grid, Shape

_PASS_TOKENS = 4096  # How many tokens a workgroup of attention takes in one dispatch.
_THREADS = 64  # The workgroup size of the elementwise shaders.
_MATRIX_COLUMNS = 64  # How many columns a workgroup of matrix_matrix.wgsl takes.
_VECTOR_COLUMNS = 16  # How many columns a workgroup of matrix_vector.wgsl takes.
_TYPE_NUMBERS = {kind.name: number for number, kind in NATIVE.items()}


@dataclass(frozen=True)
class Launch:
    files: tuple[str, ...]  # The shader is these files of shaders/, one after another.
    constants: Constants
    bindings: tuple[ops.Memory, ...]
    grid: Callable[[Shape], Grid]


class Launcher:
    def __init__(self, sizes: Sizes, scratch: Scratch) -> None:
        self._sizes = sizes
        self._step = sizes.table
        self._scratch = scratch

    @singledispatchmethod
    def launches_for(self, op: ops.Op) -> Iterator[Launch]:
        raise TypeError(op)

    @launches_for.register
    def _norm(self, op: ops.Norm) -> Iterator[Launch]:
        constants = {
            "SIZE": op.size,
            "STRIDE": op.x.stride,
            "EPSILON": float(op.epsilon),
            "WEIGHT_RUNS": op.weight_runs,
        }
        grid = op.x.grid(op.x.width // op.size)
        yield Launch(("norm",), constants, (op.x.memory, op.weight, op.out.memory), grid)

    @launches_for.register
    def _add(self, op: ops.Add) -> Iterator[Launch]:
        constants = {"QUADS": op.x.stride // 4, "SCALE": float(op.scale)}
        grid = op.x.grid(divide_up(op.x.stride, 4 * _THREADS))
        yield Launch(("add",), constants, (op.addend.memory, op.x.memory), grid)

    @launches_for.register
    def _gate(self, op: ops.Gate) -> Iterator[Launch]:
        grid = op.x.grid(divide_up(op.x.width, _THREADS))
        yield Launch(("gate",), op.constants, (op.by.memory, op.x.memory), grid)

    @launches_for.register
    def _rescale(self, op: ops.Rescale) -> Iterator[Launch]:
        grid = op.x.grid(divide_up(op.x.width, _THREADS))
        yield Launch(("rescale",), op.constants, (self._optional(op.factors), op.x.memory, self._step), grid)

    @launches_for.register
    def _splice(self, op: ops.Splice) -> Iterator[Launch]:
        grid = op.x.grid(divide_up(op.runs * op.size, _THREADS))
        yield Launch(("splice",), op.constants, (op.x.memory, op.out.memory), grid)

    @launches_for.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants = {"QUADS": op.x.stride // 4, "OUTPUT_ROWS_AT": step_table.OUTPUT_ROWS_AT}
        grid = op.out.grid(divide_up(op.x.stride, 4 * _THREADS))
        yield Launch(("keep_outputs",), constants, (self._step, op.x.memory, op.out.memory), grid)

    @launches_for.register
    def _recur(self, op: ops.Recur) -> Iterator[Launch]:
        tokens = self._scratch.get("tokens", op.tokens_bytes(self._sizes.step_rows, self._sizes.slots))
        yield Launch(
            ("delta_net", "convolve"),
            op.constants,
            (self._step, op.slots, op.x.memory, op.filter, op.rates, op.offsets, tokens),
            lambda shape: (op.convolved_heads + 1, op.tokens(shape)),
        )
        yield Launch(
            ("delta_net", "delta_rule"),
            op.constants,
            (self._step, op.slots, tokens, op.out.memory),
            lambda shape: (op.out.width // 32, shape.sequences),
        )
        yield Launch(
            ("delta_net", "save_inputs"),
            op.constants,
            (self._step, op.slots, op.x.memory),
            lambda shape: (divide_up(op.x.stride, _THREADS), ops.RING_ROWS, shape.sequences),
        )

    @launches_for.register
    def _route(self, op: ops.Route) -> Iterator[Launch]:
        bindings = (op.logits.memory, op.routes.memory, op.counts, self._optional(op.preferences))
        yield Launch(("route",), op.constants, bindings, lambda shape: (shape.count(op.logits.only_outputs),))

    @launches_for.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(Product(op.slab, op.x, op.out, op.bias))

    @launches_for.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        experts = ExpertProducts(op, self._scratch, self._sizes)
        yield Launch(
            ("sort_by_expert",),
            experts.constants,
            (self._step, op.routes.memory, op.places, experts.order, op.visits),
            lambda shape: (1 if experts.is_sorted(shape) else 0,),
        )
        for product in experts.products():
            yield from self._product(product)
        yield Launch(
            ("combine",),
            experts.constants,
            (experts.results.memory, op.routes.memory, op.places, op.out.memory, op.visits, self._step),
            op.out.grid(divide_up(op.out.width, _THREADS)),
        )

    @launches_for.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        padded_value_size = stride_of(op.value_size)
        quads_per_head = divide_up(op.group, 4)  # A quad is four query heads of one KV head.
        quads = len(op.cache.heads) * quads_per_head
        constants = {
            **op.constants,
            "POSITIONS_AT": step_table.POSITIONS_AT,
            "PARTITIONS_AT": step_table.PARTITIONS_AT,
            "PLACES_AT": step_table.PLACES_AT,
            "PLACE_INTS": step_table.PLACE_INTS,
            "SIGHT_AT": step_table.SIGHT_AT,
            "ANCHOR_AT": step_table.ANCHOR_AT,
            "QUADS": quads_per_head,
            "PASS_TOKENS": _PASS_TOKENS,
            "SUMS": padded_value_size,
        }
        yield from self._store_kv(op, constants)

        layer_quads = op.keys.width // op.attention.head_size * quads_per_head
        partial_count = max(self._sizes.step_rows, step_table.MAX_ROW_PARTITIONS) * layer_quads
        partials = self._scratch.get("attention", 16 * partial_count * (padded_value_size + 2))
        inputs = (self._step, op.turns, op.queries.memory, op.cache.keys, op.cache.values)
        for index in range(divide_up(self._sizes.cache_tokens, _PASS_TOKENS)):
            bindings = (*inputs, self._scratch.integer(index), partials)
            yield Launch(("rope", "attend"), constants, bindings, partial(_attention_grid, quads, index))
        yield Launch(
            ("merge",),
            constants,
            (self._step, partials, op.out.memory, self._optional(op.sinks)),
            op.out.grid(divide_up(quads * padded_value_size, _THREADS)),
        )

    def _store_kv(self, op: ops.Attend, constants: Constants) -> Iterator[Launch]:
        head_size = op.attention.head_size
        grid = op.keys.grid(len(op.cache.heads) * stride_of(head_size) // 32)
        for_keys = {**constants, "STRIDE": op.keys.stride, "BYTES": constants["KEY_BYTES"]}
        yield Launch(("rope", "store_kv"), for_keys, (self._step, op.turns, op.keys.memory, op.cache.keys), grid)
        if op.attention.latent_size:
            return
        # Values are not rotated, so their rotary dimensions are put past their end.
        for_values = {**for_keys, "BYTES": constants["VALUE_BYTES"], "ROPE_AT": head_size}
        for_values |= {"HEAD_SIZE": op.value_size, "STRIDE": op.values.stride}
        yield Launch(("rope", "store_kv"), for_values, (self._step, op.turns, op.values.memory, op.cache.values), grid)

    def _product(self, product: Product) -> Iterator[Launch]:
        slab = product.slab
        kind = slab.type
        unit_bytes = slab.column_bytes if kind.block_weights == 1 else kind.block_bytes
        constants = {**_TYPE_NUMBERS, **product.constants, "TYPE": kind.number, "IS_ALIGNED": unit_bytes % 4 == 0}
        operands = (
            slab.memory,
            product.x.memory,
            product.out.memory,
            self._optional(product.bias),
            self._optional(self._scratch.codebook(kind)),
        )
        if product.experts:
            routes = product.experts.op.routes.memory
            places = product.experts.op.places
            order = product.experts.order
        else:  # A dense product reads none of these.
            routes = places = order = self._step
        yield Launch(
            ("weights", "coded", "product", "matrix_vector"),
            constants,
            (*operands, routes, places),
            lambda shape: (divide_up(slab.columns, _VECTOR_COLUMNS), product.untiled_rows(shape)),
        )
        yield Launch(
            ("weights", "coded", "product", "matrix_matrix"),
            constants,
            (*operands, self._step, order),
            lambda shape: (divide_up(slab.columns, _MATRIX_COLUMNS), product.tiles(shape)),
        )

    def _optional(self, memory: ops.Memory | None) -> ops.Memory:
        """A shader needs a buffer even for what it will not read, so the step table stands in for None."""
        return self._step if memory is None else memory


def _attention_grid(quads: int, pass_index: int, shape: Shape) -> Grid:
    """A pass is skipped if no sequence reaches its first token."""
    if pass_index * _PASS_TOKENS * shape.partitions >= shape.context:
        return (0,)
    return quads, shape.rows, shape.partitions
