"""The buffer through which a canvas's rows get what the last step has guessed of them."""

from numoe.graph.rows import FLOAT_BYTES, RowsShape, stride_of
from numoe.step import Step
from numoe_native import ffi
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import HostRows


class Guesses:
    def __init__(self, width: int, step_rows: int) -> None:
        shape = RowsShape(width)
        self._arena = Arena()
        self.given = HostRows(self._arena.allocate(shape.buffer_bytes(step_rows), "float"), shape)

    def give_to(self, step: Step) -> None:
        width = self.given.shape.width
        row_bytes = FLOAT_BYTES * width
        first_row = 0
        for rows in step.sequences:
            if rows.canvas:
                guesses = memoryview(rows.canvas.guesses or bytes(row_bytes * len(rows.tokens)))
                for row in range(len(rows.tokens)):
                    place = self.given.data + (first_row + row) * stride_of(width)
                    ffi.memmove(place, guesses[row * row_bytes :], row_bytes)
            first_row += len(rows.tokens)
