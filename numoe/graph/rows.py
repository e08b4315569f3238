"""The values that pass between operations."""

from dataclasses import dataclass
from typing import NamedTuple

from numoe.limits import PANEL_COLUMNS, round_up

FLOAT_BYTES = 4
ROUTE_FLOATS = 2  # A route is an expert's number, as an int32, and its weight.


def stride_of(width: int) -> int:
    """Returns the floats from one row to the next. The kernels rely on zeros in the padding."""
    return round_up(width, PANEL_COLUMNS)


class RowsShape(NamedTuple):
    """A graph does not know how many rows there are. Each step says that."""

    width: int
    most_outputs: int = 0  # Above 0, there is a row for each row that needs logits, and not for each row of the step.

    @property
    def only_outputs(self) -> bool:
        return self.most_outputs > 0

    def capacity(self, step_rows: int) -> int:
        return min(step_rows, self.most_outputs) if self.only_outputs else step_rows

    def buffer_bytes(self, step_rows: int) -> int:
        return FLOAT_BYTES * stride_of(self.width) * self.capacity(step_rows)


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of float32 activations. Each instance is a value of its own, whatever its shape."""

    shape: RowsShape

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def only_outputs(self) -> bool:
        return self.shape.only_outputs
