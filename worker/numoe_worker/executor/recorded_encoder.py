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
from numoe_worker.backends.host.step import write_step
from numoe_worker.backends.protocol import CacheSettings
from numoe_worker.executor.pictures import EncodedPictures

_WORK_SECONDS = 0.1  # After this, it begins no further block until it is asked again.


class RecordedEncoder:
    def __init__(
        self, encoder: Encoder, quantize: str, worker: WorkerPlan, memory: WeightMemory, pictures: EncodedPictures
    ) -> None:
        self.encoder = encoder
        self._worker = worker
        self._pictures = pictures
        pages = pages_for(encoder.most_patches)
        self.recorder = Recorder(ffi.new("NmStep *", {"pages": pages}), encoder.most_patches)
        weights = Weights(encoder.checkpoint, "packed", memory=memory, origin=(encoder.checkpoint.stamps, quantize))
        self.backend = CpuBackend(self.recorder, weights, CacheSettings(pages, is_precise=quantize == "none"))
        self._tables: dict[str, Any] = {}
        self._handle = b""
        self._blocks_to_run: Iterator[bool] = iter(())

        widths = (encoder.patch_values, encoder.sizes.hidden, encoder.joined_width, encoder.out_width)
        self._patches, self._states, self._joined, self._out = map(self.recorder.allocate_rows, map(RowsShape, widths))
        self._start = self._record(encoder.build_start, self._states, self._patches)
        self._blocks = [
            self._record(partial(encoder.build_block, block=block), self._states)
            for block in range(encoder.sizes.blocks)
        ]
        self._projectors = {
            block: self._record(partial(encoder.build_projector, deepstack_block=block), self._joined)
            for block in (None, *encoder.sizes.deepstack)
        }

    def load(self, runtime: Runtime) -> Iterator[int]:
        self._tables = self.encoder.read_tables()
        return self.backend.load(runtime)

    def work_on(self, runtime: Runtime, work: PictureWork) -> bool:
        """Returns whether the picture is done."""
        if work.pixels:
            self._check(work)
            self._pictures.keep_only(set(work.kept), work.rows * work.columns)
            self._handle = work.handle
            self._blocks_to_run = self._encode(runtime, work)
        elif not self._handle or work.handle != self._handle:
            raise InputError("That picture has not been begun.")
        deadline = time.monotonic() + _WORK_SECONDS
        if any(time.monotonic() > deadline for _ in self._blocks_to_run):
            return False
        self._handle = b""
        return True

    def _check(self, work: PictureWork) -> None:
        rows = work.rows * work.columns
        is_sound = work.rows > 0 and 0 < rows <= self.encoder.most_rows and self.encoder.takes(work.rows, work.columns)
        if not is_sound or len(work.pixels) != rows * self.encoder.row_side**2 * COLOURS:
            raise InputError("The picture does not fit the encoder.")

    def _encode(self, runtime: Runtime, work: PictureWork) -> Iterator[bool]:
        """Yields before each block."""
        encoder = self.encoder
        grid = Size(work.columns * encoder.sizes.merge, work.rows * encoder.sizes.merge)
        count = grid.width * grid.height
        pixels = np.frombuffer(work.pixels, np.uint8).reshape(work.rows * encoder.row_side, -1, COLOURS)
        self._write_step(grid)
        self._patches.as_array(count)[:] = encoder.patches(pixels)
        self._states.as_array(count)[:] = encoder.positions(self._tables, grid)
        check(lib.nm_run(runtime.handle, self._start))

        results = []
        for block, program in enumerate(self._blocks):
            yield True
            check(lib.nm_run(runtime.handle, program))
            if block in self._projectors:
                results.append(self._project(runtime, self._projectors[block], count))
        self._pictures.add(work.handle, np.hstack([self._project(runtime, self._projectors[None], count), *results]))

    def _write_step(self, grid: Size) -> None:
        """The patches are one sequence, in which each sees all."""
        count = grid.width * grid.height
        step = self.recorder.step
        write_step(step, Step([SequenceRows([0] * count, pages=range(pages_for(count)))]))
        rows, columns = self.encoder.order(grid).tolist()
        step.places[0:count] = [((0, row, column), count - 1) for row, column in zip(rows, columns, strict=True)]
        step.has_places = True
        step.number = step.number % (2**32 - 1) + 1

    def _project(self, runtime: Runtime, program: Any, patch_count: int) -> Any:
        joined = self.encoder.joined(self._tables, self._states.as_array(patch_count))
        self._joined.as_array(len(joined))[:] = joined
        self.recorder.step.rows = len(joined)
        check(lib.nm_run(runtime.handle, program))
        self.recorder.step.rows = patch_count
        return self._out.as_array(len(joined)).copy()

    def _record(self, build: Callable[..., Rows | None], *inputs: HostRows) -> Any:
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
