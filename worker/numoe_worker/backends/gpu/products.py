"""Matrix products as every GPU runs them.

A row of a dense product's output is a row of the step. A row of an expert product's output is an assignment: one of
the step's rows together with one of its chosen experts.

When there are few rows, each reads the weights for itself, in a matrix-vector kernel. Many rows are cut into tiles,
whose rows share each decoded weight. For experts, a kernel first sorts the assignments by their expert's place, so
that the host never has to see the routes. It writes an array of int32:

    order: the sorted assignments ... | at TILES_AT, the number of tiles | each tile's place, start and end
"""

from collections.abc import Iterator
from dataclasses import dataclass

from numoe.checkpoint.weight_types import CODED
from numoe.graph.parameters import SWIGLU
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.limits import divide_up
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import FEW_ROWS, UNLIMITED, Constants, DeviceRows, Experts, Memory, Slab
from numoe_worker.backends.gpu.step_table import Shape

TILE_ROWS = 32  # No tile is lower than this.

_DENSE_CONSTANTS: Constants = {"TOP_K": 1, "ROUTES_STRIDE": 0, "TILES_AT": 0}


class ExpertProducts:
    """The gate, up and down products of one `Experts`, and the scratch memory that they share."""

    def __init__(self, op: Experts, scratch: Scratch, sizes: Sizes) -> None:
        max_assignments = op.top_k * sizes.step_rows
        max_tiles = max_assignments // TILE_ROWS + op.count

        def scratch_rows(purpose: str, width: int) -> DeviceRows:
            memory = scratch.get(f"{purpose} of {width}", FLOAT_BYTES * max_assignments * stride_of(width))
            return DeviceRows(memory, width, op.x.only_outputs)

        self.op = op
        self.hidden = scratch_rows("hidden", op.up[0].columns)
        self.results = scratch_rows("results", op.out.width)
        self.order = scratch.get("order", 4 * (max_assignments + 1 + 3 * max_tiles))
        self.constants: Constants = {
            "TOP_K": op.top_k,
            "ROUTES_STRIDE": op.routes.stride,
            "TILES_AT": max_assignments,
            "COUNT_AT": op.x.count_at,
            "EXPERTS": op.count,
            "MAX_UNSORTED": op.max_unsorted,
            "WIDTH": op.out.width,
            "STRIDE": op.out.stride,
        }

    def assignments(self, shape: Shape) -> int:
        return shape.count(self.op.x.only_outputs) * self.op.top_k

    def is_sorted(self, shape: Shape) -> bool:
        return self.assignments(shape) > self.op.max_unsorted

    def rows_per_matrix(self, shape: Shape) -> int:
        return self.assignments(shape) // self.op.count

    def max_tiles(self, shape: Shape, tile_rows: int) -> int:
        if not self.is_sorted(shape):
            return 0
        return self.assignments(shape) // tile_rows + self.op.count

    def products(self) -> Iterator["Product"]:
        op = self.op
        gate_bias, up_bias, down_bias = op.biases
        for slab in op.gate:
            yield Product(slab, op.x, self.hidden, gate_bias, self, rows_per_input=op.top_k)
        for slab in op.up:
            yield Product(slab, op.x, self.hidden, up_bias, self, rows_per_input=op.top_k, is_gated=True)
        for slab in op.down:
            yield Product(slab, self.hidden, self.results, down_bias, self)


@dataclass(frozen=True)
class Product:
    """One slab times some rows."""

    slab: Slab
    x: DeviceRows
    out: DeviceRows
    bias: Memory = None
    experts: ExpertProducts | None = None  # A dense product has none.
    rows_per_input: int = 1  # How many rows of the output read each row of `x`.
    is_gated: bool = False  # Whether the output gets the activation. Until then it holds the gate's result, if any.

    @property
    def constants(self) -> Constants:
        slab = self.slab
        routing = self.experts.constants if self.experts else _DENSE_CONSTANTS
        activation = self.experts.op.activation if self.experts else SWIGLU
        runs = self.x.width // slab.depth
        return {
            **routing,
            "IS_CODED": slab.type in CODED,
            "BLOCK_WEIGHTS": slab.type.block_weights,
            "BLOCK_BYTES": slab.type.block_bytes,
            "DEPTH": slab.depth,
            "COLUMNS": slab.columns,
            "COLUMN_BYTES": slab.column_bytes,
            "FIRST": slab.first,
            "CAPACITY": slab.capacity,
            "X_STRIDE": self.x.stride,
            "OUT_STRIDE": self.out.stride,
            "COUNT_AT": self.x.count_at,
            "ROWS_PER_INPUT": self.rows_per_input,
            "IS_GATED": self.is_gated,
            "ACTIVATION": int(activation.kind),
            "LIMIT": float(activation.limit),
            "SLOPE": float(activation.slope),
            "HAS_BIAS": self.bias is not None,
            "RUN_COLUMNS": self.out.width // runs if runs > 1 else UNLIMITED,
            "IS_ROUTED": self.experts is not None,
        }

    def rows_per_matrix(self, shape: Shape) -> int:
        return self.experts.rows_per_matrix(shape) if self.experts else shape.count(self.x.only_outputs)

    def tiles(self, shape: Shape, tile_rows: int = TILE_ROWS) -> int:
        """Returns how many tiles the matrix-matrix kernel is launched for."""
        if self.experts:
            return self.experts.max_tiles(shape, tile_rows)
        rows = shape.count(self.x.only_outputs)
        return divide_up(rows, tile_rows) if rows > FEW_ROWS else 0

    def untiled_rows(self, shape: Shape) -> int:
        """Returns how many rows the matrix-vector kernel is launched for."""
        if self.tiles(shape):
            return 0
        if self.experts:
            return self.experts.assignments(shape)
        return shape.count(self.x.only_outputs)
