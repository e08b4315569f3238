"""The final hidden states of a step's outputs. They lie in shared memory, since another worker may send the result."""

from numoe.graph.rows import FLOAT_BYTES, RowsShape, stride_of
from numoe.step import Step, StepResult
from numoe_native import ffi
from numoe_worker.backends.host.recorder import HostRows
from numoe_worker.transport.shared_memory import SharedFile


class ReturnedStates:
    def __init__(self, shared: SharedFile, shape: RowsShape, step_rows: int) -> None:
        self.rows = HostRows(ffi.cast("float *", shared.region(shape.buffer_bytes(step_rows))), shape)

    def add_to(self, results: StepResult, step: Step) -> None:
        """Gives each sequence's result the states that the sequence has asked for."""
        first_output = 0
        for rows, result in zip(step.sequences, results, strict=True):
            wanted = range(first_output, first_output + rows.returned_states)
            result.states = b"".join(map(self._state_of, wanted))
            first_output += rows.output_count

    def _state_of(self, output: int) -> bytes:
        width = self.rows.shape.width
        return bytes(ffi.buffer(self.rows.data + output * stride_of(width), FLOAT_BYTES * width))
