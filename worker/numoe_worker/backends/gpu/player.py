"""Puts a GPU's segments into the C library's programs, as callbacks between its hand-offs, and plays them."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from numoe.plan import PAGE_TOKENS
from numoe_native import ffi, lib
from numoe_worker.backends.gpu.device import Device, Segment, Sizes
from numoe_worker.backends.gpu.ops import Project
from numoe_worker.backends.gpu.step_table import Shape, flatten, table_bytes
from numoe_worker.backends.gpu.streaming import SLOTS, Streamer
from numoe_worker.backends.gpu.tally import Tally
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.protocol import Room

_IDLE_SECONDS = 0.3  # How long a report waits for a segment to end, before it makes do with older counts.

log = logging.getLogger(__name__)


class Player:
    def __init__(self, device: Device, recorder: Recorder, room: Room, streamer: Streamer) -> None:
        self.segment, self.tally = Segment(), Tally(device)
        self._device, self._recorder, self._streamer = device, recorder, streamer
        table = device.allocate(table_bytes(recorder.step_rows, room.pages))
        self._sizes = Sizes(recorder.step_rows, room.pages * PAGE_TOKENS, table, room.slots)
        self._step_number, self._shape = 0, Shape(0, 0, 0, 0, False)
        self._busy, self._has_failed = threading.Lock(), False
        recorder.before_op = self.end_segment

    def end_segment(self, turn: int | None = None) -> None:
        """`turn` is that of the streamed experts that the segment ends with."""
        segment, self.segment = self.segment, Segment()
        if segment == Segment():
            return
        segment.slot = None if turn is None else turn % SLOTS
        replay, count = self._device.prepare(segment, self._sizes), self._counter_for(segment)

        def play() -> None:
            self._follow_step()
            if turn is not None:
                self._streamer.fetch(turn)
            replay(self._shape)
            if turn is not None:
                self._streamer.fetch(turn + 1)
            count(self._shape)

        self._recorder.emit("gpu", lib.NM_CALLBACK, "NmCallback", function=self._callback(play))

    def refresh_tally(self) -> None:
        if not self._has_failed and self._busy.acquire(timeout=_IDLE_SECONDS):
            try:
                self.tally.refresh()
            finally:
                self._busy.release()

    def _callback(self, play: Callable[[], None]) -> Any:
        def guarded() -> Any:
            try:
                with self._busy:
                    play()
            except Exception as error:  # Each backend has errors of its own, and none may cross the C library.
                self._has_failed = True
                log.error("numoe: the GPU has failed: %s", " ".join(str(error).split())[:1000] or repr(error))
                return lib.NM_DEVICE_FAILED
            return lib.NM_OK

        return self._recorder.keep(ffi.callback("NmStatus(void)", guarded, lib.NM_DEVICE_FAILED))

    def _follow_step(self) -> None:
        step = self._recorder.step
        if step.number != self._step_number:
            self._step_number, (self._shape, table) = step.number, flatten(step, bool(self._sizes.slots))
            self._device.write(self._sizes.table, 0, table)
            self.tally.events["steps_bytes"] += len(table)

    def _counter_for(self, segment: Segment) -> Callable[[Shape], None]:
        """Sums what it can now. Index 1 of each pair is for each output row, and index 0 for each row."""
        macs, moved, events = [0, 0], [0, 0], self.tally.events
        products = [op for op in segment.ops if isinstance(op, Project)]
        dense_bytes = sum(op.slab.columns * op.slab.column_bytes for op in products)
        for op in products:
            macs[op.x.only_outputs] += op.slab.columns * op.slab.depth
        for rows, _ in (*segment.uploads, *segment.downloads):
            moved[rows.only_outputs] += 4 * rows.stride

        def count(shape: Shape) -> None:
            events["submissions"] += 1
            events["waits"] += bool(segment.downloads)
            events["rows_bytes"] += moved[0] * shape.rows + moved[1] * shape.outputs
            events["macs"] += macs[0] * shape.rows + macs[1] * shape.outputs
            events["weight_bytes"] += dense_bytes

        return count
