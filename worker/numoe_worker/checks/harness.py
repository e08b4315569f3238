"""Runs a small graph on arrays, with no model and no plan, for checks and tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numoe.checkpoint.tensor import Checkpoint, Extent, Tensor
from numoe.checkpoint.weight_types import F32, WeightType
from numoe.graph.builder import Graph, GraphBuilder
from numoe.graph.rows import Rows, RowsShape
from numoe.limits import max_page_table_entries
from numoe.plan import Buffer, WorkerPlan
from numoe.platform.files import scratch_file
from numoe.step import SequenceRows, Step
from numoe_native import ffi
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.gpu.backend import GpuBackend
from numoe_worker.backends.gpu.device import Device, backend_named
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.step import run_without_sampling
from numoe_worker.backends.protocol import Backend, CacheSettings

Array = NDArray[Any]
STEP_ROWS = 1024
CACHE = CacheSettings(pages=64, slots=4)
THREADS = 5  # This is more than some machines have cores, and it divides few sizes.

_PINNED: list[Arena] = []  # A GPU keeps rows pinned for good, so their addresses must never be used again.


@dataclass(frozen=True)
class Stored:
    """A tensor as a file holds it."""

    type: WeightType
    shape: tuple[int, ...]
    data: bytes
    held_as: WeightType | None = None


def stored_floats(values: Array) -> Stored:
    return Stored(F32, values.shape, values.astype(np.float32).tobytes())


def is_gpu(isa: str) -> bool:
    return ":" in isa


@cache
def open_gpu(name: str) -> Device:
    kind, _, number = name.partition(":")
    device: Device = backend_named(kind).open_device(int(number))
    return device


class Harness:
    """Records a graph once, and runs it as often as is asked.

    `isa` is an instruction set, or a GPU like "webgpu:0". `build` takes a `GraphBuilder` and an input for each of the
    widths, and returns the result, if there is one.
    """

    def __init__(
        self,
        isa: str,
        tensors: Mapping[str, Stored],
        widths: Sequence[int],
        build: Callable[..., Rows | None],
        buffer: Buffer = "packed",
        cache: CacheSettings = CACHE,
        threads: int = THREADS,
    ) -> None:
        host_isa = "portable" if is_gpu(isa) else isa
        self.runtime = Runtime(WorkerPlan("harness", (), threads, exclusive=False, isa=host_isa))
        self.step = ffi.new("NmStep *", {"pages": max_page_table_entries(cache.pages)})
        self.recorder = Recorder(self.step, STEP_ROWS)
        with scratch_file() as path:
            checkpoint = _write_checkpoint(path, tensors)
            builder = GraphBuilder(checkpoint.tensors, [RowsShape(width) for width in widths])
            graph = builder.finish(build(builder, *builder.inputs))
            self.backend: Backend
            if is_gpu(isa):
                _PINNED.append(self.recorder.arena)
                self.backend = GpuBackend(open_gpu(isa), self.recorder, checkpoint, cache)
            else:
                self.backend = CpuBackend(self.recorder, Weights(checkpoint, buffer), cache)
            self._inputs = [self.recorder.allocate_rows(rows.shape) for rows in graph.inputs]
            self._result = self.recorder.allocate_rows(graph.result.shape) if graph.result else None
            self._program = self._record(graph)
            list(self.backend.load(self.runtime))

    def run(self, *inputs: Array, sequences: Sequence[SequenceRows] = ()) -> Array:
        """Without `sequences`, the step is one sequence with a row for each row of the inputs."""
        step = Step(sequences or [SequenceRows([0] * len(inputs[0]))])
        for rows, values in zip(self._inputs, inputs, strict=True):
            rows.as_array(step.row_count)[:] = values
        run_without_sampling(self.runtime, self._program, self.step, step)
        if self._result is None:
            return np.empty(0)
        return np.array(self._result.as_array(self.recorder.row_count_of(self._result.shape)[0]))

    def _record(self, graph: Graph) -> Any:
        with self.recorder.program() as program:
            graph = self.backend.start_graph(graph)
            for rows, host in zip(graph.inputs, self._inputs, strict=True):
                self.backend.read_from_host(rows, host)
            for operation in graph.operations:
                self.backend.record(operation)
            if graph.result and self._result:
                self.backend.write_to_host(graph.result, self._result)
        return program


def _write_checkpoint(path: Path, tensors: Mapping[str, Stored]) -> Checkpoint:
    """A tensor that goes by several names is written once."""
    starts: dict[int, Extent] = {}
    placed = {}
    with open(path, "wb") as file:
        for name, stored in tensors.items():
            if id(stored) not in starts:
                starts[id(stored)] = Extent(path, file.tell())
                file.write(stored.data)
            tensor = Tensor.contiguous(stored.shape, stored.type, starts[id(stored)])
            placed[name] = replace(tensor, held_as=stored.held_as or stored.type)
    return Checkpoint(path, placed)
