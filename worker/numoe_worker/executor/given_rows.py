"""Values that come with a step, for the rows of a picture or a canvas. `InsertGiven` operations read them."""

from abc import ABC, abstractmethod

from numoe.graph.rows import RowsShape
from numoe.step import Step
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import HostRows


class GivenRows(ABC):
    """`buffer` has a row for each row of a step."""

    def __init__(self, width: int, step_rows: int) -> None:
        shape = RowsShape(width)
        self._arena = Arena()
        self.buffer = HostRows(self._arena.allocate(shape.buffer_bytes(step_rows), "float"), shape)

    @abstractmethod
    def fill_for(self, step: Step) -> None:
        """Writes the rows that the step is given. The others are never read, and keep their old values."""
