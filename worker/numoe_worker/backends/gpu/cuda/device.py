"""A `Device` on torch, which holds the memory, and Triton. A `Memory` is a tensor of bytes."""

import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial

import torch

from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda.card import Card, Interpreter, Work
from numoe_worker.backends.gpu.cuda.driver import LARGEST
from numoe_worker.backends.gpu.cuda.graphs import Graphs
from numoe_worker.backends.gpu.cuda.launches import OPTIONS, Launcher
from numoe_worker.backends.gpu.device import Copy, Scratch, Segment, Sizes, out_of_memory
from numoe_worker.backends.gpu.ops import DeviceRows, Memory
from numoe_worker.backends.gpu.step_table import Shape
from numoe_worker.backends.host.memory import round_up

_SHAPES = 64  # whose launches a segment remembers


def _on_host(data: memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data) if data.readonly else data, dtype=torch.uint8)


def _used(rows: DeviceRows, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor[: 4 * rows.stride * shape.count(rows.only_outputs)]


def whole_pages(spans: Iterable[range]) -> list[range]:
    """Those that touch are joined: no page may be pinned twice, and no copy may cross from one span into another."""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        start, stop = span.start // mmap.PAGESIZE * mmap.PAGESIZE, round_up(span.stop, mmap.PAGESIZE)
        if joined and start < joined[-1].stop:
            start, stop = joined[-1].start, max(stop, joined.pop().stop)
        joined.append(range(start, stop))
    return joined


class CudaDevice:
    def __init__(self, card: Card | Interpreter) -> None:
        torch.set_num_threads(1)  # The cores are the CPU workers'.
        self.largest, self.allocated = LARGEST, 0
        self._card, self._scratch, self._graphs = card, Scratch(self), Graphs(card.capture)
        self._to_pin: list[range] = []

    def allocate(self, size: int) -> Memory:
        try:
            memory = torch.zeros(round_up(max(size, 1), 64), dtype=torch.uint8, device=self._card.place)
        except RuntimeError:
            raise out_of_memory(self._card.name, size, self.allocated) from None
        self.allocated += len(memory)
        return memory

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        memory[offset : offset + len(data)].copy_(_on_host(data))

    def read(self, memories: Sequence[Memory]) -> list[bytes]:
        return [memory.cpu().numpy().tobytes() for memory in memories]

    def finish(self) -> None:
        self._card.wait()

    def pin(self, host: memoryview) -> None:
        """Put off until the first step, when every span is known and the CPU workers have filled theirs."""
        start = _on_host(host).data_ptr()
        self._to_pin.append(range(start, start + len(host)))

    def stream(self, slot: int, copies: Sequence[Copy]) -> None:
        self._pin_now()
        with self._card.turn_at(slot, fills=True):
            for memory, offset, data in copies:
                memory[offset : offset + len(data)].copy_(_on_host(data), non_blocking=True)

    def prepare(self, segment: Segment, sizes: Sizes) -> Callable[[Shape], None]:
        uploads, downloads = (
            [(r, _on_host(host)) for r, host in part] for part in (segment.uploads, segment.downloads)
        )
        compute = self._graphs.around(self._launches(segment.ops, sizes), partial(_touched, segment.ops))

        def replay(shape: Shape) -> None:
            self._pin_now()
            for rows, host in uploads:
                _used(rows, rows.memory, shape).copy_(_used(rows, host, shape), non_blocking=True)
            if segment.ops:
                with nullcontext() if segment.slot is None else self._card.turn_at(segment.slot, fills=False):
                    compute(shape)
            for rows, host in downloads:
                _used(rows, host, shape).copy_(_used(rows, rows.memory, shape), non_blocking=True)
            if downloads:
                self._card.wait()

        return replay

    def _launches(self, recorded: list[ops.Op], sizes: Sizes) -> Callable[[Shape], None]:
        launcher = Launcher(sizes, self._scratch)
        launches = [launch for op in recorded for launch in launcher.of(op)]

        @lru_cache(_SHAPES)
        def calls(shape: Shape) -> list[Work]:
            due = [launch for launch in launches if all(launch.grid(shape))]
            return [partial(x.kernel[x.grid(shape)], *x.tensors, **x.constants, **OPTIONS) for x in due]

        def launch(shape: Shape) -> None:
            for call in calls(shape):
                call()

        return launch

    def _pin_now(self) -> None:
        if self._to_pin:
            self._card.pin(whole_pages(self._to_pin))
            self._to_pin.clear()


def _touched(recorded: list[ops.Op], shape: Shape) -> list[torch.Tensor]:
    """The KV cache is left out: a step that is run again stores the same there."""
    rows = dict.fromkeys(value for op in recorded for value in vars(op).values() if isinstance(value, DeviceRows))
    counters = [op.counts for op in recorded if isinstance(op, ops.Choose)]
    counters += [op.visits for op in recorded if isinstance(op, ops.Experts)]
    return [
        *(_used(x, x.memory, shape) for x in rows),
        *counters,
        *(op.slots for op in recorded if isinstance(op, ops.Recur)),
    ]
