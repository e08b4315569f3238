"""Builds the C library's programs, and finds room for the rows between their operations."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numoe_native import ffi, lib
from numoe_worker.backends.host.memory import Arena, round_up


@dataclass(eq=False)
class Rows:
    data: Any  # float *
    count: Any  # int32_t *, into the step
    width: int

    @property
    def struct(self) -> tuple[Any, ...]:
        return self.data, self.count, self.width, stride_of(self.width)


def stride_of(width: int) -> int:
    return round_up(width, lib.NM_BLOCK)


class Recorder:
    """Keeps alive everything that its programs point to."""

    def __init__(self, step: Any, step_rows: int) -> None:
        self.step, self.step_rows = step, step_rows
        self.all_rows, self.output_rows = ffi.addressof(step, "rows"), ffi.addressof(step, "output_count")
        self.arena = Arena()
        self.counters: dict[str, Any] = defaultdict(lambda: ffi.new("NmCounter *"))
        self.before_op: Callable[[], None] = lambda: None  # and before a program ends. It may emit one itself.
        self._kept: list[Any] = []
        self._ops: list[tuple[Any, ...]] = []
        self._spare: dict[tuple[str, int, int], list[Any]] = defaultdict(list)
        self._role = ""

    def keep(self, data: Any) -> Any:
        self._kept.append(data)
        return data

    @contextmanager
    def program(self, role: str) -> Iterator[Any]:
        """Programs of one role share their buffers, so one must never run inside another."""
        program = self.keep(ffi.new("NmProgram *"))
        self._role, self._ops = role, []
        yield program
        self.before_op()
        program.ops, program.count = self.keep(ffi.new("NmOp[]", self._ops)), len(self._ops)

    def branch(self, least: int, few: Any, many: Any) -> Any:
        """A program that runs `many` for steps of at least so many rows, and `few` for the others."""
        with self.program(self._role) as program:
            arguments = self.keep(ffi.new("NmBranch *", (self.step, least, few, many)))
            self._ops.append((lib.NM_BRANCH, arguments, self.keep(ffi.new("NmCounter *"))))
        return program

    def capacity(self, count: Any) -> int:
        return self.step_rows if count == self.all_rows else min(self.step_rows, lib.NM_MAX_OUTPUTS)

    def emit(self, label: str, kind: int, struct: str, /, **arguments: Any) -> None:
        self.before_op()
        fields = {name.rstrip("_"): v.struct if isinstance(v, Rows) else v for name, v in arguments.items()}
        self._ops.append((kind, self.keep(ffi.new(f"{struct} *", fields)), self.counters[label]))

    def rows(self, width: int, count: Any) -> Rows:
        """Once the handle is gone no later operation can name its buffer, which is then used again.

        A buffer keeps its width, so that the padding of its rows stays zero.
        """
        capacity = self.capacity(count)
        spare = self._spare[self._role, width, capacity]
        data = spare.pop() if spare else self.arena.allocate(4 * capacity * stride_of(width), "float")
        rows = Rows(data, count, width)
        weakref.finalize(rows, spare.append, data)
        return rows

    def copy(self, source: Rows, target: Rows) -> None:
        self.emit("copy", lib.NM_COPY, "NmCopy", in_=source, out=target)
