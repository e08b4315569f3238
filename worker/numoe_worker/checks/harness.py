"""Runs a backend's operations on arrays, with no model and no plan: for checks and tests."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from numoe.checkpoint import Checkpoint, Config, Extent, Tensor
from numoe.checkpoint.weight_types import WeightType
from numoe.plan import Buffer, WorkerPlan, table_room
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.gpu.backend import GpuBackend
from numoe_worker.backends.gpu.device import Device, backend_named
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import Recorder, Rows, stride_of
from numoe_worker.backends.host.runtime import Runtime, check
from numoe_worker.backends.host.step import Segment, write_step
from numoe_worker.backends.protocol import Room

Array = NDArray[Any]
STEP_ROWS = 1024
ROOM = Room(pages=64, slots=4)
THREADS = 5  # More than some machines have cores, and a divisor of few sizes.

_PINNED: list[Arena] = []  # A GPU keeps rows pinned for good, so their addresses must never be used again.


@dataclass(frozen=True)
class Stored:
    """A tensor as a file holds it."""

    type: WeightType
    shape: tuple[int, ...]
    data: bytes
    held_as: WeightType | None = None


def is_gpu(isa: str) -> bool:
    return ":" in isa


@cache
def open_gpu(name: str) -> Device:
    kind, _, number = name.partition(":")
    device: Device = backend_named(kind).open_device(int(number))
    return device


class Harness:
    """Records `operation` once, on inputs of the given widths, and runs it as often as is asked.

    `isa` is an instruction set, or a GPU like "webgpu:0". `only_outputs` says that the result has just the rows
    that need logits.
    """

    def __init__(
        self,
        isa: str,
        tensors: Mapping[str, Stored],
        widths: Sequence[int],
        operation: Callable[..., Any],
        buffer: Buffer = "packed",
        room: Room = ROOM,
        only_outputs: bool = False,
        threads: int = THREADS,
    ) -> None:
        self.runtime = Runtime(
            WorkerPlan("harness", (), threads, exclusive=False, isa="portable" if is_gpu(isa) else isa)
        )
        self.step = ffi.new("NmStep *", {"pages": table_room(room.pages)})
        self.recorder = Recorder(self.step, STEP_ROWS)
        if is_gpu(isa):
            _PINNED.append(self.recorder.arena)
        with open(os.memfd_create("weights"), "wb") as file:
            path, placed, written = Path(f"/proc/self/fd/{file.fileno()}"), {}, dict[int, Extent]()
            for name, stored in tensors.items():
                if id(stored) not in written:  # One may go by many names.
                    written[id(stored)] = Extent(path, file.tell())
                    file.write(stored.data)
                tensor = Tensor.contiguous(stored.shape, stored.type, written[id(stored)])
                placed[name] = Tensor(tensor.shape, tensor.type, stored.held_as or tensor.type, tensor.extents)
            file.flush()
            checkpoint = Checkpoint(path, cast(Config, None), placed)
            self.backend: Any = (
                GpuBackend(open_gpu(isa), self.recorder, checkpoint, room)
                if is_gpu(isa)
                else CpuBackend(self.recorder, Weights(checkpoint, buffer), room)
            )
            with self.recorder.program("harness") as self._program:
                self._inputs = [self.recorder.rows(width, self.recorder.all_rows) for width in widths]
                out = operation(self.backend, *map(self.backend.from_host, self._inputs))
                count = self.recorder.output_rows if only_outputs else self.recorder.all_rows
                self._output = out and self.recorder.rows(out.width, count)
                if out:
                    self.backend.to_host(out, self._output)
            list(self.backend.load(self.runtime))

    def run(self, *inputs: Array, segments: Sequence[Segment] = ()) -> Array:
        """Without `segments`, the step is one sequence with a row for each row of the inputs."""
        write_step(self.step, segments or [Segment([0] * len(inputs[0]))])
        self.step.number += 1
        for rows, values in zip(self._inputs, inputs, strict=True):
            _view(rows)[:] = values
        check(lib.nm_run(self.runtime.handle, self._program))
        return _view(self._output).copy() if self._output else np.empty(0)


def _view(rows: Rows) -> Array:
    count, stride = rows.count[0], stride_of(rows.width)
    return np.frombuffer(ffi.buffer(rows.data, 4 * count * stride), np.float32).reshape(count, stride)[:, : rows.width]
