"""An image encoder on a CPU worker. Each block is a program of its own, so that steps can run between two blocks."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows, RowsShape
from numoe.limits import pages_for
from numoe.models.vision.encoder import COLOURS, Encoder, Size
from numoe.plan import WorkerPlan
from numoe.step import PictureWork, SequenceRows, Step
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.host.runtime import Runtime, check
from numoe_worker.backends.host.step import advance_step_number, write_step
from numoe_worker.backends.protocol import CacheSettings
from numoe_worker.executor.pictures import EncodedPictures

_WORK_SECONDS = 0.1  # After this long, the encoder begins no further block until it is asked again.


class RecordedEncoder:
    def __init__(
        self, encoder: Encoder, quantize: str, worker: WorkerPlan, memory: WeightMemory, pictures: EncodedPictures
    ) -> None:
        self.encoder = encoder
        self.pictures = pictures
        self._worker = worker
        pages = pages_for(encoder.most_patches)
        self.recorder = Recorder(ffi.new("NmStep *", {"pages": pages}), encoder.most_patches)
        weights = Weights(encoder.checkpoint, "packed", memory=memory, origin=(encoder.checkpoint.stamps, quantize))
        self.backend = CpuBackend(self.recorder, weights, CacheSettings(pages, is_precise=quantize == "none"))
        self._tables: dict[str, Any] = {}
        self._paused_handle = b""  # This names the picture whose encoding may be continued.
        self._encoding: Iterator[None] = iter(())

        self._patches = self.recorder.allocate_rows(RowsShape(encoder.patch_values))
        self._states = self.recorder.allocate_rows(RowsShape(encoder.sizes.hidden))
        self._joined = self.recorder.allocate_rows(RowsShape(encoder.joined_width))
        self._out = self.recorder.allocate_rows(RowsShape(encoder.out_width))
        self._start = self._record(encoder.build_start, self._states, self._patches)
        self._blocks = [
            self._record(partial(encoder.build_block, block=block), self._states)
            for block in range(encoder.sizes.blocks)
        ]
        self._final_projector = self._record(partial(encoder.build_projector, deepstack_block=None), self._joined)
        self._deepstack_projectors = {
            block: self._record(partial(encoder.build_projector, deepstack_block=block), self._joined)
            for block in encoder.sizes.deepstack
        }

    def load(self, runtime: Runtime) -> Iterator[int]:
        self._tables = self.encoder.read_tables()
        return self.backend.load(runtime)

    def work_on(self, runtime: Runtime, work: PictureWork) -> bool:
        """Returns whether the picture is done."""
        if work.pixels:
            self._check(work)
            self.pictures.keep_only(set(work.kept), work.rows * work.columns)
            self._encoding = self._encode(runtime, work)
        elif not self._paused_handle or work.handle != self._paused_handle:
            raise InputError("That picture has not been begun.")
        self._paused_handle = b""  # If a block fails, the picture must be begun again.
        deadline = time.monotonic() + _WORK_SECONDS
        for _ in self._encoding:
            if time.monotonic() > deadline:
                self._paused_handle = work.handle
                return False
        return True

    def _check(self, work: PictureWork) -> None:
        rows = work.rows * work.columns
        is_sound = work.rows > 0 and 0 < rows <= self.encoder.most_rows and self.encoder.takes(work.rows, work.columns)
        if not is_sound or len(work.pixels) != rows * self.encoder.row_side**2 * COLOURS:
            raise InputError("The picture does not fit the encoder.")

    def _encode(self, runtime: Runtime, work: PictureWork) -> Iterator[None]:
        """Yields before each block."""
        encoder = self.encoder
        grid = Size(work.columns * encoder.sizes.merge, work.rows * encoder.sizes.merge)
        count = grid.width * grid.height
        pixels = np.frombuffer(work.pixels, np.uint8).reshape(work.rows * encoder.row_side, -1, COLOURS)
        self._write_step(grid)
        self._patches.as_array(count)[:] = encoder.patches(pixels)
        self._states.as_array(count)[:] = encoder.positions(self._tables, grid)
        check(lib.nm_run(runtime.handle, self._start))

        deepstack_values = []
        for block, program in enumerate(self._blocks):
            yield
            check(lib.nm_run(runtime.handle, program))
            if block in self._deepstack_projectors:
                deepstack_values.append(self._project(runtime, self._deepstack_projectors[block], count))
        final_values = self._project(runtime, self._final_projector, count)
        self.pictures.add(work.handle, np.hstack([final_values, *deepstack_values]))

    def _write_step(self, grid: Size) -> None:
        """The patches are one sequence, in which each patch sees all the others."""
        count = grid.width * grid.height
        step = self.recorder.step
        write_step(step, Step([SequenceRows([0] * count, pages=range(pages_for(count)))]))
        rows, columns = self.encoder.order(grid).tolist()
        step.places[0:count] = [((0, row, column), count - 1) for row, column in zip(rows, columns, strict=True)]
        step.has_places = True
        advance_step_number(step)

    def _project(self, runtime: Runtime, program: Any, patch_count: int) -> Any:
        """Runs a projector on the patches' states, and returns the picture's rows."""
        joined = self.encoder.joined(self._tables, self._states.as_array(patch_count))
        self._joined.as_array(len(joined))[:] = joined
        self.recorder.step.rows = len(joined)
        check(lib.nm_run(runtime.handle, program))
        self.recorder.step.rows = patch_count
        return self._out.as_array(len(joined)).copy()

    def _record(self, build: Callable[..., Rows | None], *inputs: HostRows) -> Any:
        """Returns the program of the graph that `build` makes. Any result of that graph goes to `_out`."""
        builder = GraphBuilder(self.encoder.checkpoint.tensors, [rows.shape for rows in inputs])
        graph = builder.finish(build(builder, *builder.inputs))
        with self.recorder.program() as program:
            self.recorder.emit_threads(self._worker)
            graph = self.backend.start_graph(graph)
            for rows, host in zip(graph.inputs, inputs, strict=True):
                self.backend.read_from_host(rows, host)
            for operation in graph.operations:
                self.backend.record(operation)
            if graph.result:
                self.backend.write_to_host(graph.result, self._out)
        return program
