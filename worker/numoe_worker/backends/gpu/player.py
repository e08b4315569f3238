"""Puts a GPU's submissions into the C library's programs, as callbacks between the hand-offs, and replays them."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from numoe.graph.rows import FLOAT_BYTES
from numoe.limits import PAGE_TOKENS
from numoe_native import ffi, lib
from numoe_worker.backends.gpu.device import Device, Sizes, Submission
from numoe_worker.backends.gpu.ops import Memory, Project
from numoe_worker.backends.gpu.step_table import Shape, flatten, table_bytes
from numoe_worker.backends.gpu.streaming import Streamer, buffer_of
from numoe_worker.backends.gpu.tally import Tally
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.protocol import CacheSettings

_REPORT_WAIT_SECONDS = 0.3  # How long a report waits for a submission to end, before it makes do with older counts.

log = logging.getLogger(__name__)


class Player:
    def __init__(self, device: Device, recorder: Recorder, settings: CacheSettings, streamer: Streamer) -> None:
        self.submission = Submission()  # The submission that is being recorded.
        self.tally = Tally(device)
        self.before_step: Callable[[], None] = lambda: None  # This is called before a step's first submission.
        self._device = device
        self._recorder = recorder
        self._streamer = streamer
        table = device.allocate(table_bytes(recorder.step_rows, settings.pages))
        self._sizes = Sizes(recorder.step_rows, settings.pages * PAGE_TOKENS, table, settings.slots)
        self._step_number = 0
        self._shape = Shape(rows=0, outputs=0, partitions=0, context=0, is_generation=False)
        self._device_lock = threading.Lock()
        self._has_failed = False
        recorder.before_op = self.end_submission

    def end_submission(self, turn: int | None = None) -> None:
        """Adds what has been recorded to the program. If that ends with streamed experts, `turn` is their turn."""
        submission = self.submission
        self.submission = Submission()
        if submission.is_empty:
            return
        if turn is not None:
            submission.stream_buffer = buffer_of(turn)
        replay = self._device.prepare(submission, self._sizes)
        cost = _Cost(submission)

        def play() -> None:
            self._upload_new_step()
            if turn is None:
                replay(self._shape)
            else:
                self._streamer.fetch(turn)
                replay(self._shape)
                self._streamer.fetch(turn + 1)
            cost.add_to(self.tally.events, self._shape)

        self._recorder.emit("gpu", lib.NM_CALLBACK, "NmCallback", function=self._c_callback(play))

    def refresh_tally(self) -> None:
        if self._has_failed:
            return
        if self._device_lock.acquire(timeout=_REPORT_WAIT_SECONDS):
            try:
                self.tally.refresh()
            finally:
                self._device_lock.release()

    def read_range(self, memory: Memory, offset: int, size: int) -> memoryview:
        with self._device_lock:
            return self._device.read_range(memory, offset, size)

    def write_range(self, memory: Memory, offset: int, data: memoryview) -> None:
        with self._device_lock:
            self._device.write(memory, offset, data)

    def _c_callback(self, play: Callable[[], None]) -> Any:
        def guarded() -> Any:
            try:
                with self._device_lock:
                    play()
            except Exception as error:  # Each backend has errors of its own, and none may cross the C library.
                self._has_failed = True
                message = " ".join(str(error).split())[:1000]
                log.error("numoe: the GPU has failed: %s", message or repr(error))
                return lib.NM_DEVICE_FAILED
            return lib.NM_OK

        return self._recorder.keep(ffi.callback("NmStatus(void)", guarded, lib.NM_DEVICE_FAILED))

    def _upload_new_step(self) -> None:
        """Writes the step table, unless an earlier submission of the same step has done so."""
        step = self._recorder.step
        if step.number == self._step_number:
            return
        self.before_step()
        self._shape, table = flatten(step, is_recurrent=self._sizes.slots > 0)
        self._step_number = step.number
        self._device.write(self._sizes.table, 0, table)
        self.tally.events["steps_bytes"] += len(table)


class _Cost:
    """What a run of a submission adds to the counters. It is summed beforehand, so that a step has little to do."""

    def __init__(self, submission: Submission) -> None:
        self._waits = 1 if submission.downloads else 0
        self._weight_bytes = 0
        self._macs_per_row = 0
        self._macs_per_output = 0
        self._bytes_per_row = 0
        self._bytes_per_output = 0
        for op in submission.ops:
            if not isinstance(op, Project):
                continue
            self._weight_bytes += op.slab.columns * op.slab.column_bytes
            if op.x.only_outputs:
                self._macs_per_output += op.slab.columns * op.slab.depth
            else:
                self._macs_per_row += op.slab.columns * op.slab.depth
        for rows, _ in submission.uploads + submission.downloads:
            if rows.only_outputs:
                self._bytes_per_output += FLOAT_BYTES * rows.stride
            else:
                self._bytes_per_row += FLOAT_BYTES * rows.stride

    def add_to(self, events: Counter[str], shape: Shape) -> None:
        events["submissions"] += 1
        events["waits"] += self._waits
        events["rows_bytes"] += self._bytes_per_row * shape.rows + self._bytes_per_output * shape.outputs
        events["macs"] += self._macs_per_row * shape.rows + self._macs_per_output * shape.outputs
        events["weight_bytes"] += self._weight_bytes
