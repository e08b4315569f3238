"""The served model's last hidden states. They lie in shared memory, since its predictor may be on another worker."""

from numoe.graph import operations as ops
from numoe.graph.rows import RowsShape
from numoe.limits import hidden_page_bytes
from numoe_native import ffi, lib
from numoe_worker.backends.host.caches import HeldCache, whole_spans
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.protocol import Backend
from numoe_worker.transport.shared_memory import SharedFile


class HiddenStates:
    def __init__(self, shared: SharedFile, pages: int, width: int) -> None:
        self._page_bytes = hidden_page_bytes(width)
        self._pages = ffi.cast("uint8_t *", shared.region(pages * self._page_bytes))
        self._rows: dict[tuple[Recorder, RowsShape], HostRows] = {}

    def record(self, op: ops.KeepStates | ops.RecallStates, recorder: Recorder, backend: Backend) -> None:
        (rows,) = op.reads + op.writes
        if (recorder, rows.shape) not in self._rows:
            self._rows[recorder, rows.shape] = recorder.allocate_rows(rows.shape)
        host = self._rows[recorder, rows.shape]
        if isinstance(op, ops.KeepStates):
            backend.write_to_host(rows, host)
        else:
            backend.read_from_host(rows, host)
        recorder.emit(
            "copy",
            lib.NM_KEEP_STATES if isinstance(op, ops.KeepStates) else lib.NM_RECALL_STATES,
            "NmHiddenStates",
            step=recorder.step,
            rows=host,
            only_outputs=rows.only_outputs,
            pages=ffi.cast("uint16_t *", self._pages),
        )

    def held(self) -> HeldCache:
        return HeldCache(
            "page",
            self._page_bytes,
            whole_spans("hidden states", self._page_bytes),
            read_bytes=lambda offset, size: memoryview(ffi.buffer(self._pages + offset, size)),
            write_bytes=lambda offset, data: ffi.memmove(self._pages + offset, data, len(data)),
        )
