"""Products as every GPU runs them. A slot is a row of the output: one of the step's, or one's visit to an expert.

Few slots each read the weights for themselves. Many are cut into tiles, which share each decoded weight. For experts,
a kernel first sorts the slots, so that the host never has to see the routes:

    order: slots, by their expert's place ... | at TILES_AT: how many tiles | place, first and end of each
"""

from collections.abc import Iterator
from dataclasses import dataclass

from numoe.checkpoint.weight_types import CODED
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import FEW_ROWS, Constants, DeviceRows, Experts, Memory, Slab
from numoe_worker.backends.gpu.step_table import Shape
from numoe_worker.backends.host.recorder import stride_of

TILE_SLOTS = 32


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


class Routing:
    """What the three products of one `Experts` share."""

    def __init__(self, op: Experts, scratch: Scratch, sizes: Sizes) -> None:
        def rows(purpose: str, width: int) -> DeviceRows:
            memory = scratch.get(f"{purpose} of {width}", 4 * most * stride_of(width))
            return DeviceRows(memory, width, op.x.only_outputs)

        self.op, most = op, op.top_k * sizes.step_rows
        self.hidden, self.results = rows("hidden", op.gate[0].columns), rows("results", op.out.width)
        self.order = scratch.get("order", 4 * (most + 1 + 3 * (most // TILE_SLOTS + op.count)))
        self.constants: Constants = {
            "TOP_K": op.top_k,
            "ROUTES_STRIDE": op.routes.stride,
            "TILES_AT": most,
            "COUNT_AT": op.x.count_at,
            "EXPERTS": op.count,
            "SPARSE_SLOTS": op.sparse_slots,
            "WIDTH": op.out.width,
            "STRIDE": op.out.stride,
        }

    def slots(self, shape: Shape) -> int:
        return shape.count(self.op.x.only_outputs) * self.op.top_k

    def tiles(self, shape: Shape) -> int:
        """At most. With none, the slots are not sorted."""
        return self.slots(shape) // TILE_SLOTS + self.op.count if self.slots(shape) > self.op.sparse_slots else 0

    def products(self) -> Iterator["Product"]:
        op, (gate, up, down) = self.op, self.op.biases
        yield from (Product(slab, op.x, self.hidden, gate, self, op.top_k) for slab in op.gate)
        yield from (Product(slab, op.x, self.hidden, up, self, op.top_k, is_gated=True) for slab in op.up)
        yield from (Product(slab, self.hidden, self.results, down, self) for slab in op.down)


@dataclass(frozen=True)
class Product:
    slab: Slab
    x: DeviceRows
    out: DeviceRows
    bias: Memory = None
    routing: Routing | None = None
    visits: int = 1  # slots for each row of x
    is_gated: bool = False  # The output holds the gate's result, and gets SwiGLU of the two.

    @property
    def constants(self) -> Constants:
        slab, kind = self.slab, self.slab.type
        clamp, runs = self.routing and self.routing.op.clamp, self.x.width // slab.depth
        return {
            **(self.routing.constants if self.routing else {"TOP_K": 1, "ROUTES_STRIDE": 0, "TILES_AT": 0}),
            "IS_CODED": kind in CODED,
            "BLOCK_WEIGHTS": kind.block_weights,
            "BLOCK_BYTES": kind.block_bytes,
            "DEPTH": slab.depth,
            "COLUMNS": slab.columns,
            "COLUMN_BYTES": slab.column_bytes,
            "FIRST": slab.first,
            "ROOM": slab.room,
            "X_STRIDE": self.x.stride,
            "OUT_STRIDE": self.out.stride,
            "COUNT_AT": self.x.count_at,
            "VISITS_PER_X": self.visits,
            "IS_GATED": self.is_gated,
            "LIMIT": float(clamp.limit if clamp else 0),
            "SLOPE": float(clamp.slope if clamp else 1),
            "HAS_BIAS": self.bias is not None,
            "RUN_COLUMNS": self.out.width // runs if runs > 1 else 1 << 30,
            "IS_ROUTED": self.routing is not None,
        }

    def tiles(self, shape: Shape) -> int:
        rows = shape.count(self.x.only_outputs)
        return self.routing.tiles(shape) if self.routing else divide_up(rows, TILE_SLOTS) * (rows > FEW_ROWS)

    def lone_slots(self, shape: Shape) -> int:
        if self.tiles(shape):
            return 0
        return self.routing.slots(shape) if self.routing else shape.count(self.x.only_outputs)
