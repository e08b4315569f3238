"""The transport between the workers of one host. They all map one file, and lay it out alike:

    switchboard | for each model: step, host buffers, residual, a call's input and routes, answers, logits

One stage runs at a time, so one set of buffers serves every stage and layer of a model.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol

from numoe.checkpoint import Config
from numoe.plan import MAX_OUTPUTS, ModelPlan, Plan, Stage, mask_bytes, table_room
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.backend import ROUTE_FLOATS
from numoe_worker.backends.host.memory import round_up
from numoe_worker.backends.host.recorder import Recorder, Rows, stride_of
from numoe_worker.backends.protocol import R
from numoe_worker.executor.assembly import Call

# The orchestrator notices a dead or frozen worker long before this. It bounds a call that is lost.
CALL_DEADLINE_SECONDS = 3600

_MOST_SHARES = 3  # in a call


class Bridge(Protocol[R]):
    """How a backend's rows get to and from the host's memory."""

    def from_host(self, rows: Rows) -> R: ...

    def to_host(self, x: R, rows: Rows) -> None: ...


class Exchange:
    """The file, and this worker's port on its switchboard."""

    def __init__(self, descriptor: int, plan: Plan, worker: int) -> None:
        self.workers = len(plan.workers)
        self._descriptor, self._size = descriptor, 0
        self._regions: list[Any] = []
        self._numbers = {
            id(part): _MOST_SHARES * n for n, part in enumerate(p for m in plan.models for p in (*m.stages, *m.shards))
        }
        self.programs = ffi.new("NmProgram *[]", _MOST_SHARES * len(self._numbers))
        board = self.region(lib.nm_switchboard_bytes(self.workers))
        port = lib.nm_channel_new(
            board, self.workers, worker, plan.epoch, CALL_DEADLINE_SECONDS, self.programs, len(self.programs)
        )
        self.port = ffi.gc(port, lib.nm_channel_free)

    def number_of(self, part: Stage | Call) -> int:
        """Calls that start with the same share differ in how many they have."""
        return self._numbers[id(part)] if isinstance(part, Stage) else self._numbers[id(part[0])] + len(part) - 1

    def region(self, size: int) -> Any:
        """The next `size` bytes. Every worker must ask for the same sizes in the same order."""
        offset, size = self._size, round_up(size, mmap.PAGESIZE)
        self._size += size
        os.posix_fallocate(self._descriptor, self._size - 1, 1)  # Unlike truncating, this never shrinks the file.
        self._regions.append(ffi.from_buffer(mmap.mmap(self._descriptor, size, offset=offset)))
        return self._regions[-1]

    def step(self, model: ModelPlan, vocabulary: int) -> Any:
        tables, masks = ffi.sizeof("int32_t") * table_room(model.pages), MAX_OUTPUTS * mask_bytes(vocabulary)
        return ffi.cast("NmStep *", self.region(ffi.sizeof("NmStep") + tables + masks))


class SharedMemoryTransport(Generic[R]):
    def __init__(
        self, exchange: Exchange, recorder: Recorder, plan: ModelPlan, config: Config, bridge: Bridge[R]
    ) -> None:
        self._exchange, self._recorder, self._plan, self._bridge = exchange, recorder, plan, bridge
        self._config, self._widths = config, (config.hidden, ROUTE_FLOATS * max(1, config.top_k))
        self._used: dict[Any, int] = {}
        self._residual = self._buffer(config.hidden, plan.step_rows)
        self._inputs = [self._buffer(width, plan.step_rows) for width in self._widths]
        self._answers = [self._buffer(config.hidden, plan.step_rows) for _ in range(exchange.workers)]
        self._logits = {s.worker: self._buffer(s.size, MAX_OUTPUTS) for s in plan.shards_of("output", config.layers)}

    @property
    def written_bytes(self) -> int:
        """Of the buffers that this worker fills."""
        return sum(self._used.values())

    def residual(self, rows: int) -> memoryview:
        """The step's rows, as they pass from host to host."""
        return memoryview(ffi.buffer(self._residual, 4 * rows * stride_of(self._config.hidden)))

    def offer_stage(self, stage: Stage, run: Callable[[R | None, bool], R | None]) -> None:
        def record(streams: bool) -> Any:
            with self._recorder.program("stage") as program:
                passed = None if stage is self._plan.stages[0] else self._bridge.from_host(self._passed(stage.first))
                if (x := run(passed, streams)) is not None:
                    self._put(x, self._passed(stage.end))
            return program

        program = record(False)
        if self._plan.offload_rows:
            program = self._recorder.branch(self._plan.offload_rows, program, record(True))
        self._exchange.programs[self._exchange.number_of(stage)] = program

    def call_stage(self, stage: Stage, x: R) -> R:
        self._put(x, self._passed(stage.first))
        self._call(lib.NM_SEND, stage.worker, stage)
        self._call(lib.NM_WAIT, stage.worker, stage)
        return self._bridge.from_host(self._passed(stage.end))

    def offer(self, call: Call, run: Callable[[Sequence[R]], R]) -> None:
        with self._recorder.program("share") as program:
            self._put(run([self._bridge.from_host(rows) for rows in self._inputs_of(call)]), self._answer_of(call))
        self._exchange.programs[self._exchange.number_of(call)] = program

    def send(self, calls: Sequence[Call], inputs: Sequence[R]) -> None:
        for x, rows in zip(inputs, self._inputs_of(calls[0]), strict=True):
            self._put(x, rows)
        for call in calls:
            self._call(lib.NM_SEND, call[0].worker, call)

    def wait(self, call: Call) -> R:
        self._call(lib.NM_WAIT, call[0].worker, call)
        answer = self._answer_of(call)
        if call[0].kind == "embeddings":  # They become the residual stream, which outlives the next call.
            self._recorder.copy(answer, answer := self._recorder.rows(answer.width, answer.count))
        return self._bridge.from_host(answer)

    def _count(self, only_outputs: bool) -> Any:
        return self._recorder.output_rows if only_outputs else self._recorder.all_rows

    def _passed(self, next_layer: int) -> Rows:
        return Rows(self._residual, self._count(next_layer >= self._config.layers), self._config.hidden)

    def _count_of(self, call: Call) -> Any:
        return self._count(call[0].kind not in ("embeddings", "attention") and call[0].layer >= self._config.layers - 1)

    def _inputs_in(self, call: Call) -> int:
        if call[0].kind in ("dense", "experts"):
            return 1 if call[0].layer in self._config.dense else 2
        return 0 if call[0].kind == "embeddings" else 1

    def _inputs_of(self, call: Call) -> list[Rows]:
        rows = [Rows(data, self._count_of(call), width) for data, width in zip(self._inputs, self._widths, strict=True)]
        return rows[: self._inputs_in(call)]

    def _answer_of(self, call: Call) -> Rows:
        if call[0].kind == "output":
            return Rows(self._logits[call[0].worker], self._count_of(call), call[0].size)
        return Rows(self._answers[call[0].worker], self._count_of(call), self._config.hidden)

    def _put(self, x: R, rows: Rows) -> None:
        size = 4 * self._recorder.capacity(rows.count) * stride_of(rows.width)
        self._used[rows.data] = max(size, self._used.get(rows.data, 0))
        self._bridge.to_host(x, rows)

    def _buffer(self, width: int, rows: int) -> Any:
        return ffi.cast("float *", self._exchange.region(4 * rows * stride_of(width)))

    def _call(self, kind: int, worker: int, part: Stage | Call) -> None:
        self._recorder.emit(
            "wait" if kind == lib.NM_WAIT else "send",
            kind,
            "NmCall",
            port=self._exchange.port,
            step=self._recorder.step,
            worker=worker,
            program=self._exchange.number_of(part),
        )
