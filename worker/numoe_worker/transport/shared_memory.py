"""The transport between the workers of one host. They all map one file, and lay it out alike:

    switchboard | hidden states, if there is a predictor | each model's regions
    a model's regions: step | returned states | host buffers | the table of cached experts | buffers of rows

One stage runs at a time, so calls whose rows have the same width share their buffers.
"""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

from numoe.graph import operations as ops
from numoe.graph.rows import FLOAT_BYTES, RowsShape, stride_of
from numoe.limits import MAX_OUTPUTS, mask_bytes, max_page_table_entries, round_up
from numoe.partition import Partition
from numoe.plan import Callee, Plan, Stage
from numoe.platform.memory import HUGE_PAGE_BYTES, map_shared
from numoe_native import ffi, lib
from numoe_worker.backends.host.recorder import HostRows, Recorder

# The orchestrator notices a dead or frozen worker long before this. The deadline bounds a call that is lost.
CALL_DEADLINE_SECONDS = 3600

# A worker writes its next partial result while a peer may still be reading its last. It cannot get further ahead.
_PARTIAL_BUFFERS = 2
_STAGE_NUMBERS_PER_MODEL = 1 << 12


class SharedFile:
    """The shared file, and this worker's channel on its switchboard. There is a partition for each model."""

    def __init__(self, descriptor: int, plan: Plan, worker: int, partitions: Sequence[Partition]) -> None:
        self._descriptor = descriptor
        self._size = 0
        self._regions: list[Any] = []
        self._numbers: dict[tuple[int, Callee], int] = {}
        for model, partition in enumerate(partitions):
            for callee in partition.signatures:
                self._numbers[model, callee] = len(self._numbers)
        self.programs = ffi.new("NmProgram *[]", len(self._numbers))

        workers = len(plan.workers)
        switchboard = self.region(lib.nm_switchboard_bytes(workers))
        channel = lib.nm_channel_new(
            switchboard, workers, worker, plan.epoch, CALL_DEADLINE_SECONDS, self.programs, len(self.programs)
        )
        self.channel = ffi.gc(channel, lib.nm_channel_free)

    def number_of(self, model: int, callee: Callee) -> int:
        """Returns the index of the callee's program in its worker's `programs`."""
        return self._numbers[model, callee]

    def region(self, size: int, wants_huge_pages: bool = False) -> Any:
        """Maps the next `size` bytes. Every worker must ask for the same sizes in the same order."""
        size = round_up(size, mmap.ALLOCATIONGRANULARITY)
        if wants_huge_pages:
            self._size = round_up(self._size, HUGE_PAGE_BYTES)
        region = ffi.from_buffer(map_shared(self._descriptor, self._size, size, wants_huge_pages))
        self._size += size
        self._regions.append(region)
        return region

    def step_region(self, pages: int, vocabulary: int) -> Any:
        """Maps an NmStep, with its two kinds of page table, and for each output a mask and DRY's breakers."""
        table_bytes = 2 * ffi.sizeof("int32_t") * max_page_table_entries(pages)
        size = ffi.sizeof("NmStep") + table_bytes + 2 * MAX_OUTPUTS * mask_bytes(vocabulary)
        return ffi.cast("NmStep *", self.region(size))


class _Slot(NamedTuple):
    """Names a buffer. A buffer keeps its width, so that the padding of its rows stays zero."""

    purpose: str
    width: int


def _partial_slot(worker: int, shape: RowsShape, exchange_number: int) -> _Slot:
    return _Slot(f"partial result {exchange_number % _PARTIAL_BUFFERS} of {worker}", shape.width)


class SharedMemoryTransport:
    """Records one model's calls between workers, and says where their rows lie."""

    def __init__(self, shared: SharedFile, recorder: Recorder, model: int, partition: Partition) -> None:
        self._shared = shared
        self._recorder = recorder
        self._model = model
        self._signatures = partition.signatures

        uses = []
        for callee in partition.signatures:
            uses += self._input_slots(callee) + self._result_slots(callee)
        for worker, shape in partition.partials:
            uses += [(_partial_slot(worker, shape, number), shape) for number in range(_PARTIAL_BUFFERS)]
        sizes: dict[_Slot, int] = {}
        for slot, shape in uses:
            sizes[slot] = max(sizes.get(slot, 0), shape.buffer_bytes(recorder.step_rows))
        self._buffers = {slot: ffi.cast("float *", shared.region(size)) for slot, size in sizes.items()}

    def inputs_of(self, callee: Callee) -> list[HostRows]:
        return [HostRows(self._buffers[slot], shape) for slot, shape in self._input_slots(callee)]

    def result_of(self, callee: Callee) -> HostRows:
        ((slot, shape),) = self._result_slots(callee)
        return HostRows(self._buffers[slot], shape)

    def partial_of(self, worker: int, shape: RowsShape, exchange_number: int) -> HostRows:
        return HostRows(self._buffers[_partial_slot(worker, shape, exchange_number)], shape)

    def offer(self, callee: Callee, program: Any) -> None:
        """Lets other workers call one of this worker's programs."""
        self._shared.programs[self._shared.number_of(self._model, callee)] = program

    def record_send(self, callee: Callee) -> None:
        self._record_call("send", lib.NM_SEND, callee)

    def record_wait(self, callee: Callee) -> None:
        self._record_call("wait", lib.NM_WAIT, callee)

    def record_exchange(self, exchange: ops.Exchange) -> None:
        self._recorder.emit(
            "wait",
            lib.NM_EXCHANGE,
            "NmExchange",
            channel=self._shared.channel,
            step=self._recorder.step,
            peers=self._recorder.keep(ffi.new("int32_t[]", exchange.peers)),
            peer_count=len(exchange.peers),
            stage=self._model * _STAGE_NUMBERS_PER_MODEL + exchange.stage.first,
            number=exchange.number,
            is_caller=exchange.stage.worker not in exchange.peers,
        )

    def _record_call(self, label: str, kind: int, callee: Callee) -> None:
        self._recorder.emit(
            label,
            kind,
            "NmCall",
            channel=self._shared.channel,
            step=self._recorder.step,
            worker=callee.worker,
            program=self._shared.number_of(self._model, callee),
        )

    def _input_slots(self, callee: Callee) -> list[tuple[_Slot, RowsShape]]:
        """Stages hand the residual stream on in one buffer, where the CPU changes it in place."""
        slots = []
        for index, shape in enumerate(self._signatures[callee].inputs):
            purpose = "residual" if isinstance(callee, Stage) else f"input {index}"
            slots.append((_Slot(purpose, shape.width), shape))
        return slots

    def _result_slots(self, callee: Callee) -> list[tuple[_Slot, RowsShape]]:
        shape = self._signatures[callee].result
        if shape is None:
            return []
        purpose = "residual" if isinstance(callee, Stage) else f"result of {callee.worker}"
        return [(_Slot(purpose, shape.width), shape)]


def bytes_of(rows: HostRows, count: int) -> memoryview:
    """Returns the first `count` rows, as they pass from host to host."""
    return memoryview(ffi.buffer(rows.data, FLOAT_BYTES * count * stride_of(rows.shape.width)))
