"""The transport between the workers of one host. They all map one file, and lay it out alike:

    switchboard | for each model: step, residual, a share's input and routes, an answer from each worker

One stage runs at a time, so one set of buffers serves every stage and layer of a model.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numoe.checkpoint import Config
from numoe.plan import ModelPlan, Plan, Share, Stage
from numoe_native import ffi, lib
from numoe_worker.cpu.backend import ROUTE_FLOATS
from numoe_worker.cpu.memory import round_up
from numoe_worker.cpu.recorder import Recorder, Rows, stride_of

# The orchestrator notices a dead or frozen worker long before this. It bounds a call that is lost.
CALL_DEADLINE_SECONDS = 3600


class Exchange:
    """The file, and this worker's port on its switchboard."""

    def __init__(self, descriptor: int, plan: Plan, worker: int) -> None:
        self.workers = len(plan.workers)
        self._descriptor, self._size = descriptor, 0
        self._regions: list[Any] = []
        callable_parts = [(model, part) for model in plan.models for part in (*model.stages, *model.shares)]
        self._numbers = {(id(model), part): number for number, (model, part) in enumerate(callable_parts)}
        self.programs = ffi.new("NmProgram *[]", len(callable_parts))
        board = self.region(lib.nm_switchboard_bytes(self.workers))
        port = lib.nm_port_new(
            board, self.workers, worker, plan.epoch, CALL_DEADLINE_SECONDS, self.programs, len(self.programs)
        )
        self.port = ffi.gc(port, lib.nm_port_free)

    def number_of(self, model: ModelPlan, part: Stage | Share) -> int:
        return self._numbers[id(model), part]

    def region(self, size: int) -> Any:
        """The next `size` bytes. Every worker must ask for the same sizes in the same order."""
        offset, size = self._size, round_up(size, mmap.PAGESIZE)
        self._size += size
        os.posix_fallocate(self._descriptor, self._size - 1, 1)  # Unlike truncating, this never shrinks the file.
        self._regions.append(ffi.from_buffer(mmap.mmap(self._descriptor, size, offset=offset)))
        return self._regions[-1]

    def step(self, model: ModelPlan) -> Any:
        return ffi.cast("NmStep *", self.region(ffi.sizeof("NmStep") + ffi.sizeof("int32_t") * model.pages))


class SharedMemoryTransport:
    def __init__(self, exchange: Exchange, recorder: Recorder, plan: ModelPlan, config: Config, worker: int) -> None:
        self._exchange, self._recorder, self._plan, self._worker = exchange, recorder, plan, worker
        self._hidden, self._widths = config.hidden, (config.hidden, ROUTE_FLOATS * config.top_k)
        self._residual = self._buffer(config.hidden)
        self._inputs = [self._buffer(width) for width in self._widths]
        self._answers = [self._buffer(config.hidden) for _ in range(exchange.workers)]

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[Rows]:
        with self._program("stage", stage):
            yield Rows(self._residual, self._recorder.all_rows, self._hidden)

    def pass_on(self, x: Rows, stage: Stage) -> None:
        if x.data != self._residual:
            self._recorder.copy(x, Rows(self._residual, x.count, x.width))
        self._call(lib.NM_SEND, stage)
        self._call(lib.NM_WAIT, stage)

    def offer(self, share: Share, only_outputs: bool, run: Callable[[Sequence[Rows]], Rows]) -> None:
        count = self._recorder.output_rows if only_outputs else self._recorder.all_rows
        with self._program("share", share):
            partial = run([Rows(data, count, width) for data, width in zip(self._inputs, self._widths, strict=True)])
            self._recorder.copy(partial, Rows(self._answers[self._worker], count, self._hidden))

    def send(self, shares: Sequence[Share], inputs: Sequence[Rows]) -> None:
        for rows, data in zip(inputs, self._inputs, strict=False):
            self._recorder.copy(rows, Rows(data, rows.count, rows.width))
        for share in shares:
            self._call(lib.NM_SEND, share)

    def wait(self, share: Share, like: Rows) -> Rows:
        self._call(lib.NM_WAIT, share)
        return Rows(self._answers[share.worker], like.count, self._hidden)

    def _buffer(self, width: int) -> Any:
        return ffi.cast("float *", self._exchange.region(4 * self._plan.step_rows * stride_of(width)))

    @contextmanager
    def _program(self, role: str, part: Stage | Share) -> Iterator[None]:
        with self._recorder.program(role) as program:
            yield
        self._exchange.programs[self._exchange.number_of(self._plan, part)] = program

    def _call(self, kind: int, part: Stage | Share) -> None:
        self._recorder.emit(
            "wait" if kind == lib.NM_WAIT else "send",
            kind,
            "NmCall",
            port=self._exchange.port,
            step=self._recorder.step,
            worker=part.worker,
            program=self._exchange.number_of(self._plan, part),
        )
