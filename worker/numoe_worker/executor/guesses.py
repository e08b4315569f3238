"""Self-conditioning: each row of a canvas is given the mean embedding that the last step has guessed for it."""

from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.step import Step
from numoe_native import ffi
from numoe_worker.executor.given_rows import GivenRows


class Guesses(GivenRows):
    def fill_for(self, step: Step) -> None:
        width = self.buffer.shape.width
        row_bytes = FLOAT_BYTES * width
        first_row = 0
        for rows in step.sequences:
            if rows.canvas:
                guesses = memoryview(rows.canvas.guesses or bytes(row_bytes * len(rows.tokens)))
                for row in range(len(rows.tokens)):
                    target = self.buffer.data + (first_row + row) * stride_of(width)
                    ffi.memmove(target, guesses[row * row_bytes :], row_bytes)
            first_row += len(rows.tokens)
