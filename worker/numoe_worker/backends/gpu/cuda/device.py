"""A `Device` on torch, which holds the memory, and Triton. A `Memory` is a tensor of bytes."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial

import torch

from numoe.graph.operations import Remember
from numoe.graph.rows import FLOAT_BYTES
from numoe.limits import round_up
from numoe_worker.backends.gpu import ops, step_table
from numoe_worker.backends.gpu.cuda.card import Card, Interpreter, Work
from numoe_worker.backends.gpu.cuda.driver import LARGEST_BINDING
from numoe_worker.backends.gpu.cuda.graphs import Graphs, Grids
from numoe_worker.backends.gpu.cuda.launch import Launch, ints
from numoe_worker.backends.gpu.cuda.launches import Launcher
from numoe_worker.backends.gpu.device import Scratch, Sizes, Submission, WeightCopy, out_of_memory
from numoe_worker.backends.gpu.ops import DeviceRows, Memory
from numoe_worker.backends.gpu.step_table import Shape

_CACHED_SHAPES = 64  # A submission remembers its launches for this many shapes.


class CudaDevice:
    def __init__(self, card: Card | Interpreter) -> None:
        torch.set_num_threads(1)  # The cores belong to the CPU workers.
        self.largest = LARGEST_BINDING
        self.allocated = 0
        self._card = card
        self._scratch = Scratch(self)
        self._graphs = Graphs(card.capture)
        self._spans_to_pin: list[range] = []
        self._uncompiled: dict[object, Launch] = {}

    def allocate(self, size: int) -> Memory:
        try:
            memory = torch.zeros(round_up(max(size, 1), 64), dtype=torch.uint8, device=self._card.torch_device)
        except RuntimeError:
            raise out_of_memory(self._card.name, size, self.allocated) from None
        self.allocated += len(memory)
        return memory

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        memory[offset : offset + len(data)].copy_(_host_tensor(data))

    def read(self, memories: Sequence[Memory]) -> list[bytes]:
        return [memory.cpu().numpy().tobytes() for memory in memories]

    def read_range(self, memory: Memory, offset: int, size: int) -> memoryview:
        return memoryview(self.read([memory[offset : offset + size]])[0])

    def finish(self) -> None:
        self._card.wait()

    def pin(self, host: memoryview) -> None:
        """Pinning is put off until the first step, when every span is known and the CPU workers have filled theirs."""
        start = _host_tensor(host).data_ptr()
        self._spans_to_pin.append(range(start, start + len(host)))

    def stream(self, buffer: int, copies: Sequence[WeightCopy]) -> None:
        self._pin_pending()
        with self._card.filling(buffer):
            for memory, offset, data in copies:
                memory[offset : offset + len(data)].copy_(_host_tensor(data), non_blocking=True)

    def copy_aside(self, copy: WeightCopy) -> None:
        with self._card.aside():
            self.write(*copy)

    def warm_up(self) -> Iterator[None]:
        while self._uncompiled:
            _, launch = self._uncompiled.popitem()
            self._card.compile(launch)
            yield

    def prepare(self, submission: Submission, sizes: Sizes) -> Callable[[Shape], None]:
        uploads = [(rows, _host_tensor(host)) for rows, host in submission.uploads]
        downloads = [(rows, _host_tensor(host)) for rows, host in submission.downloads]
        compute = self._prepare_launches(submission.ops, sizes)

        def replay(shape: Shape) -> None:
            self._pin_pending()
            for rows, host in uploads:
                size = rows.used_bytes(shape)
                rows.memory[:size].copy_(host[:size], non_blocking=True)
            if submission.stream_buffer is not None:
                with self._card.reading(submission.stream_buffer):
                    compute(shape)
            elif submission.ops:
                compute(shape)
            for rows, host in downloads:
                size = rows.used_bytes(shape)
                host[:size].copy_(rows.memory[:size], non_blocking=True)
            if downloads:
                self._card.wait()

        return replay

    def _prepare_launches(self, recorded: list[ops.Op], sizes: Sizes) -> Callable[[Shape], None]:
        launcher = Launcher(sizes, self._scratch)
        launches: list[Launch] = []
        for op in recorded:
            launches += launcher.launches_for(op)
        for launch in launches:
            self._uncompiled[launch.kernel, tuple(launch.constants.items())] = launch

        @lru_cache(_CACHED_SHAPES)
        def grids_for(shape: Shape) -> Grids:
            return tuple(launch.grid(shape) for launch in launches)

        @lru_cache(_CACHED_SHAPES)
        def calls_for(grids: Grids) -> list[Work]:
            return [
                partial(launch.kernel[grid], *launch.tensors, **launch.constants, **launch.options)
                for launch, grid in zip(launches, grids, strict=True)
                if 0 not in grid
            ]

        def launch_all(shape: Shape) -> None:
            for call in calls_for(grids_for(shape)):
                call()

        return self._graphs.around(launch_all, grids_for, partial(_touched_tensors, recorded, sizes))

    def _pin_pending(self) -> None:
        if self._spans_to_pin:
            self._card.pin(whole_pages(self._spans_to_pin))
            self._spans_to_pin.clear()


def whole_pages(spans: Iterable[range]) -> list[range]:
    """Widens spans of addresses to whole pages, and joins those that then overlap.

    No page may be pinned twice, and no copy may cross from one pinned span into another.
    """
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        start = span.start // mmap.PAGESIZE * mmap.PAGESIZE
        stop = round_up(span.stop, mmap.PAGESIZE)
        if joined and start < joined[-1].stop:
            previous = joined.pop()
            start = previous.start
            stop = max(stop, previous.stop)
        joined.append(range(start, stop))
    return joined


def _host_tensor(data: memoryview) -> torch.Tensor:
    """Shares the memory, unless it is read-only, which a tensor cannot be."""
    return torch.frombuffer(bytearray(data) if data.readonly else data, dtype=torch.uint8)


def _touched_tensors(recorded: list[ops.Op], sizes: Sizes, shape: Shape) -> list[torch.Tensor]:
    """Returns what must be restored to run the operations again. The KV cache would only get the same values again."""
    slots = step_table.slots_in(ints(sizes.table), shape)

    def written_slots(memory: Memory, slot_floats: int) -> list[torch.Tensor]:
        slot_bytes = FLOAT_BYTES * slot_floats
        return [memory[slot * slot_bytes : (slot + 1) * slot_bytes] for slot in slots]

    tensors = []
    seen_rows = set()
    for op in recorded:
        operands = op.rows.values() if isinstance(op, ops.Placed) else vars(op).values()
        for value in operands:
            if isinstance(value, DeviceRows) and value not in seen_rows:
                seen_rows.add(value)
                tensors.append(value.memory[: value.used_bytes(shape)])
        if isinstance(op, ops.Route):
            tensors.append(op.counts)
        elif isinstance(op, ops.Experts):
            tensors.append(op.visits)
        elif isinstance(op, ops.Recur):
            tensors += written_slots(op.slots, ops.slot_floats(op.heads, op.x.stride))
        elif isinstance(op, ops.Placed) and isinstance(op.operation, Remember):
            history = op.operation.history
            tensors += written_slots(op.memories[history], history.rows * op.rows[op.operation.x].stride)
    return tensors
