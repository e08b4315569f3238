"""The dispatches that make up each operation. Sizes are constants of a shader, so all blocks share its pipeline."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import singledispatchmethod

from numoe.checkpoint.weight_types import NATIVE
from numoe_worker.cpu.recorder import stride_of
from numoe_worker.gpu import ops
from numoe_worker.gpu import step_table as table
from numoe_worker.gpu.device import Scratch, Sizes
from numoe_worker.gpu.step_table import Grid, Shape

WINDOW = 4096  # tokens that one workgroup of attention takes in one dispatch
_TILE_SLOTS, _TILE_COLUMNS, _VECTOR_COLUMNS, _THREADS = 32, 64, 16, 64
_TYPE_NUMBERS = {kind.name: number for number, kind in NATIVE.items()}

Constants = Mapping[str, int | float | bool]


@dataclass(frozen=True)
class Launch:
    files: tuple[str, ...]
    constants: Constants
    bindings: tuple[ops.Memory, ...]
    grid: Callable[[Shape], Grid]


def _up(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class _Routing:
    """How the slots of a product find their expert."""

    op: ops.Experts
    order: ops.Memory
    constants: Constants

    def slots(self, shape: Shape) -> int:
        return shape.count(self.op.x.only_outputs) * self.op.top_k

    def tiles(self, shape: Shape) -> int:
        """At most."""
        return self.slots(shape) // _TILE_SLOTS + self.op.count if self.op.is_grouped(shape) else 0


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
            op.x.grid(_up(op.x.stride, 4 * _THREADS)),
        )
        yield Launch(("add",), constants, (op.addend.memory, op.x.memory), grid)

    @of.register
    def _keep_outputs(self, op: ops.KeepOutputs) -> Iterator[Launch]:
        constants = {"QUADS": op.x.stride // 4, "OUTPUT_ROWS_AT": table.OUTPUT_ROWS_AT}
        grid = op.out.grid(_up(op.x.stride, 4 * _THREADS))
        yield Launch(("keep_outputs",), constants, (self._step, op.x.memory, op.out.memory), grid)

    @of.register
    def _choose(self, op: ops.Choose) -> Iterator[Launch]:
        constants = {"EXPERTS": op.logits.width, "TOP_K": op.routes.width // 2, "NORMALISE": op.normalise}
        constants |= {"LOGITS_STRIDE": op.logits.stride, "ROUTES_STRIDE": op.routes.stride}
        bindings = (op.logits.memory, op.routes.memory, op.counts)
        yield Launch(("choose",), constants, bindings, lambda shape: (shape.count(op.logits.only_outputs),))

    @of.register
    def _project(self, op: ops.Project) -> Iterator[Launch]:
        return self._product(op.slab, op.x, op.out, None)

    @of.register
    def _experts(self, op: ops.Experts) -> Iterator[Launch]:
        top_k, (hidden, results) = op.top_k, self._scratch.rows_for(op, self._sizes)
        most = top_k * self._sizes.step_rows
        order = self._scratch.get("order", 4 * (most + 1 + 3 * (most // _TILE_SLOTS + op.count)))
        routing = _Routing(op, order, {"TOP_K": top_k, "ROUTES_STRIDE": op.routes.stride, "TILES_AT": most})
        constants = {**routing.constants, "COUNT_AT": op.x.count_at, "EXPERTS": op.count}
        bindings = (self._step, op.routes.memory, op.places, order, op.visits)
        yield Launch(("group",), constants, bindings, lambda shape: (min(1, routing.tiles(shape)),))
        for slabs, x, out, visits in (
            (op.gate, op.x, hidden, top_k),
            (op.up, op.x, hidden, top_k),
            (op.down, hidden, results, 1),
        ):
            for slab in slabs:
                yield from self._product(slab, x, out, routing, visits, is_gated=slabs is op.up)
        constants = {**constants, "SPARSE_SLOTS": op.sparse_slots, "WIDTH": op.out.width, "STRIDE": op.out.stride}
        bindings_ = (results.memory, op.routes.memory, op.places, op.out.memory, op.visits, self._step)
        yield Launch(("combine",), constants, bindings_, op.out.grid(_up(op.out.width, _THREADS)))

    @of.register
    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        size, heads, group = op.rope.head_size, len(op.cache.heads), op.queries.width // op.keys.width
        padded, quads = stride_of(size), _up(group, 4)
        constants: dict[str, int | float] = {"SIZE": size, "PADDED": padded, "IS_ADJACENT": op.rope.adjacent}
        constants |= {"HEADS": heads, "FIRST_HEAD": op.cache.heads.start, "PLACES_AT": table.PLACES_AT}
        cache, rope = (op.cache.keys, op.cache.values), (self._step, op.turns)
        grid = op.keys.grid(_up(heads * padded, 2 * _THREADS))
        bindings = (*rope, op.keys.memory, op.values.memory, *cache)
        yield Launch(("rope", "store"), constants | {"STRIDE": op.keys.stride}, bindings, grid)

        constants |= {"GROUP": group, "QUADS": quads, "STRIDE": op.queries.stride, "SCALE": float(op.scale)}
        constants |= {"WINDOW": WINDOW, "PARTS_AT": table.PARTS_AT}
        all_quads = op.keys.width // size * quads
        state = self._scratch.get(
            "state", 16 * max(self._sizes.step_rows, table.MOST_ROW_PARTS) * all_quads * (padded + 2)
        )
        for window in range(_up(self._sizes.tokens, WINDOW)):

            def if_reached(shape: Shape, window: int = window) -> Grid:
                return heads * quads, shape.rows, shape.parts * (window * WINDOW * shape.parts < shape.context)

            yield Launch(
                ("rope", "attend"),
                constants,
                (*rope, op.queries.memory, *cache, self._number(window), state),
                if_reached,
            )
        grid = op.out.grid(_up(heads * quads * padded, _THREADS))
        yield Launch(("merge",), constants, (self._step, state, op.out.memory), grid)

    def _product(
        self,
        slab: ops.Slab,
        x: ops.DeviceRows,
        out: ops.DeviceRows,
        routing: _Routing | None,
        visits: int = 1,
        is_gated: bool = False,
    ) -> Iterator[Launch]:
        kind = slab.type
        constants = _TYPE_NUMBERS | {
            "TYPE": kind.number,
            "BLOCK_WEIGHTS": kind.block_weights,
            "BLOCK_BYTES": kind.block_bytes,
        }
        constants |= {"IS_ALIGNED": (slab.column_bytes if kind.block_weights == 1 else kind.block_bytes) % 4 == 0}
        constants |= {"DEPTH": slab.depth, "COLUMNS": slab.columns, "COLUMN_BYTES": slab.column_bytes}
        constants |= {"FIRST": slab.first, "ROOM": slab.room, "X_STRIDE": x.stride, "OUT_STRIDE": out.stride}
        constants |= {
            "VISITS_PER_X": visits,
            "IS_GATED": is_gated,
            "IS_ROUTED": routing is not None,
            "COUNT_AT": x.count_at,
        }
        constants |= dict(routing.constants) if routing else {"TOP_K": 1, "ROUTES_STRIDE": 0, "TILES_AT": 0}  # type: ignore[arg-type]
        operands = (slab.memory, x.memory, out.memory)

        def tiles(shape: Shape) -> int:
            rows = shape.count(x.only_outputs)
            return routing.tiles(shape) if routing else _up(rows, _TILE_SLOTS) * (rows > ops.FEW_ROWS)

        def vector_grid(shape: Shape) -> Grid:
            slots = routing.slots(shape) if routing else shape.count(x.only_outputs)
            return _up(slab.columns, _VECTOR_COLUMNS), 0 if tiles(shape) else slots

        def tile_grid(shape: Shape) -> Grid:
            return _up(slab.columns, _TILE_COLUMNS), tiles(shape)

        routes = (routing.op.routes.memory, routing.op.places) if routing else (self._step, self._step)
        yield Launch(("weights", "product", "matrix_vector"), constants, (*operands, *routes), vector_grid)
        order = routing.order if routing else self._step
        yield Launch(("weights", "product", "matrix_matrix"), constants, (*operands, self._step, order), tile_grid)
