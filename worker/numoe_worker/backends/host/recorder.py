"""Builds the C library's programs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numoe.graph.rows import FLOAT_BYTES, RowsShape, stride_of
from numoe.plan import WorkerPlan
from numoe_native import ffi, lib
from numoe_worker.backends.host.memory import Arena


@dataclass(frozen=True, eq=False)
class HostRows:
    """Rows in the host's memory."""

    data: Any  # This is a float *.
    shape: RowsShape

    def as_array(self, count: int) -> Any:
        """Returns a numpy view of the first rows, without their padding."""
        import numpy as np

        stride = stride_of(self.shape.width)
        padded = np.frombuffer(ffi.buffer(self.data, FLOAT_BYTES * count * stride), np.float32).reshape(count, stride)
        return padded[:, : self.shape.width]


class Recorder:
    """Keeps alive everything that its programs point to. `step` is the NmStep that they read."""

    def __init__(self, step: Any, step_rows: int) -> None:
        self.step = step
        self.step_rows = step_rows
        self.arena = Arena()
        self.counters: dict[str, Any] = defaultdict(lambda: ffi.new("NmCounter *"))
        # This is called before each operation, and before a program ends. It may emit an operation itself.
        self.before_op: Callable[[], None] = lambda: None
        self._kept: list[Any] = []
        self._ops: list[tuple[Any, ...]] = []

    def keep(self, data: Any) -> Any:
        self._kept.append(data)
        return data

    @contextmanager
    def program(self) -> Iterator[Any]:
        """Gives an NmProgram, which gets the operations that are emitted meanwhile."""
        program = self.keep(ffi.new("NmProgram *"))
        self._ops = []
        yield program
        self.before_op()
        program.ops = self.keep(ffi.new("NmOp[]", self._ops))
        program.count = len(self._ops)

    def branch(self, least_rows: int, few: Any, many: Any) -> Any:
        """Returns a program that runs `many` for steps of at least so many rows, and `few` for the others."""
        with self.program() as program:
            arguments = self.keep(ffi.new("NmBranch *", (self.step, least_rows, few, many)))
            self._ops.append((lib.NM_BRANCH, arguments, self.keep(ffi.new("NmCounter *"))))
        return program

    def emit(self, label: str, kind: int, struct: str, /, **arguments: Any) -> None:
        """The arguments are the fields of `struct`, with `in_` for `in`. The label names the operation in profiles."""
        self.before_op()
        fields = {}
        for name, value in arguments.items():
            fields[name.rstrip("_")] = self.struct_of(value) if isinstance(value, HostRows) else value
        self._ops.append((kind, self.keep(ffi.new(f"{struct} *", fields)), self.counters[label]))

    def emit_threads(self, worker: WorkerPlan) -> None:
        """From here on, the program uses as many threads as the worker has for a step of its size."""
        if worker.generation_threads or worker.batch_threads:
            self.emit(
                "threads",
                lib.NM_THREADS,
                "NmThreads",
                step=self.step,
                for_one_row=worker.generation_threads or worker.threads,
                for_more_rows=worker.batch_threads or worker.threads,
            )

    def allocate_rows(self, shape: RowsShape) -> HostRows:
        return HostRows(self.arena.allocate(shape.buffer_bytes(self.step_rows), "float"), shape)

    def row_count_of(self, shape: RowsShape) -> Any:
        """Returns the place in the step that has the number of such rows."""
        return ffi.addressof(self.step, "output_count" if shape.only_outputs else "rows")

    def struct_of(self, rows: HostRows) -> tuple[Any, ...]:
        """Returns the fields of an NmRows."""
        return rows.data, self.row_count_of(rows.shape), rows.shape.width, stride_of(rows.shape.width)
