"""A `Device` on wgpu. A `Memory` is a storage buffer."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import wgpu

from numoe.errors import InputError
from numoe.limits import round_up
from numoe_native import ffi
from numoe_worker.backends.gpu.device import Scratch, Sizes, Submission, WeightCopy, out_of_memory
from numoe_worker.backends.gpu.ops import Memory
from numoe_worker.backends.gpu.step_table import Shape
from numoe_worker.backends.gpu.webgpu.encoding import encode, handle_of
from numoe_worker.backends.gpu.webgpu.launches import Launcher
from numoe_worker.backends.gpu.webgpu.pipelines import Pipelines

_STORAGE_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_STAGING_USAGE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_SIZE_LIMITS = ("max-buffer-size", "max-storage-buffer-binding-size")
_MAX_WRITE_BYTES = 64 << 20  # wgpu copies each write into a staging buffer of the write's size.
_CACHED_SHAPES = 64  # A submission remembers its dispatches for this many shapes.

# The most dispatches times rows in one command buffer. Drivers reset a GPU that spends seconds on a command buffer,
# as it would on all the blocks of a prompt.
_MAX_COMMAND_BUFFER_WORK = 2048

_Downloads = list[tuple[Memory, memoryview]]


def largest_binding(adapter: wgpu.GPUAdapter) -> int:
    adapter_limit: int = min(adapter.limits[name] for name in _SIZE_LIMITS)
    return min(adapter_limit, 1 << 31) // 256 * 256  # Shaders count bytes in 32 bits.


class WebGpuDevice:
    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self.largest = largest_binding(adapter)
        self.allocated = 0
        self.overlapped_seconds = 0.0  # The host has spent this much processor time on encoding while the GPU worked.
        self._name = adapter.info["device"]
        self._device = adapter.request_device_sync(required_limits=dict.fromkeys(_SIZE_LIMITS, self.largest))
        self._queue = self._device.queue
        self._scratch = Scratch(self)
        self._pipelines = Pipelines(self._device)
        self._staging_buffers: dict[int, wgpu.GPUBuffer] = {}  # By size.

    def allocate(self, size: int) -> Memory:
        if size > self.largest:
            raise InputError(
                f"{self._name} binds at most {self.largest >> 20} MiB at once, but a step has {size >> 20}. Lower -ub."
            )
        buffer = self._create_buffer(size, _STORAGE_USAGE)
        self.allocated += buffer.size
        return buffer

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        self._queue.write_buffer(memory, offset, data)

    def read(self, memories: Sequence[Memory]) -> list[bytes]:
        staging = self._staging_buffer(sum(memory.size for memory in memories) + 4)
        downloads = [(memory, memoryview(bytearray(memory.size))) for memory in memories]
        self._queue.submit([self._encode(ffi.new("NmDispatch[]", 0), staging, downloads)])
        _fetch(staging, downloads)
        return [bytes(host) for _, host in downloads]

    def read_range(self, memory: Memory, offset: int, size: int) -> memoryview:
        return memoryview(self._queue.read_buffer(memory, offset, size)).cast("B")

    def finish(self) -> None:
        """A read waits for all that is before it in the queue."""
        self.read([self._scratch.integer(0)])

    def pin(self, host: memoryview) -> None:
        """WebGPU cannot pin: every transfer goes through its own staging buffers."""

    def stream(self, buffer: int, copies: Sequence[WeightCopy]) -> None:
        """There is one queue, which keeps the order. Only filling the staging buffers overlaps with the GPU's work."""
        for memory, offset, data in copies:
            for start in range(0, len(data), _MAX_WRITE_BYTES):
                self.write(memory, offset + start, data[start : start + _MAX_WRITE_BYTES])
        self.finish()

    def copy_aside(self, copy: WeightCopy) -> None:
        """There is one queue, so this copy ends before the next submission begins."""
        self.write(*copy)

    def copy_within(self, source: Memory, target: Memory, times: int) -> None:
        encoder = self._device.create_command_encoder()
        for _ in range(times):
            encoder.copy_buffer_to_buffer(source, 0, target, 0, source.size)
        self._queue.submit([encoder.finish()])
        self.finish()

    def warm_up(self) -> Iterator[None]:
        """`prepare` has compiled the shaders."""
        return iter(())

    def prepare(self, submission: Submission, sizes: Sizes) -> Callable[[Shape], None]:
        """A command buffer runs only once. So while the GPU works on a token, the host encodes the next token's."""
        command_buffers_for = self._prepare_dispatches(submission, sizes)
        staging = self._staging_buffer(sum(len(host) for _, host in submission.downloads))
        encoded_ahead: dict[Shape, wgpu.GPUCommandBuffer] = {}

        def replay(shape: Shape) -> None:
            for rows, host in submission.uploads:
                size = rows.used_bytes(shape)
                if size:
                    self._queue.write_buffer(rows.memory, 0, host[:size])
            *earlier, last = command_buffers_for(shape)
            for dispatches in earlier:
                self._queue.submit([self._encode(dispatches, staging, [])])
            downloads = [(rows.memory, host[: rows.used_bytes(shape)]) for rows, host in submission.downloads]
            self._queue.submit([encoded_ahead.get(shape) or self._encode(last, staging, downloads)])

            encoded_ahead.clear()
            if shape.outputs == shape.rows:
                started = time.thread_time()
                encoded_ahead[shape] = self._encode(last, staging, downloads)
                self.overlapped_seconds += time.thread_time() - started
            if downloads:
                _fetch(staging, downloads)

        return replay

    def _prepare_dispatches(self, submission: Submission, sizes: Sizes) -> Callable[[Shape], list[Any]]:
        """Returns a function that gives a step's dispatches, as an array of NmDispatch for each command buffer."""
        launcher = Launcher(sizes, self._scratch)
        bound = []
        for op in submission.ops:
            for launch in launcher.launches_for(op):
                pipeline, bind_group = self._pipelines.bind(launch)
                bound.append((pipeline, bind_group, launch.grid))

        @lru_cache(_CACHED_SHAPES)
        def command_buffers_for(shape: Shape) -> list[Any]:
            dispatches = []
            for pipeline, bind_group, grid in bound:
                workgroups = grid(shape)
                if 0 not in workgroups:
                    dispatches.append((handle_of(pipeline), handle_of(bind_group), (*workgroups, 1, 1)[:3]))
            per_buffer = max(1, _MAX_COMMAND_BUFFER_WORK // shape.rows)
            firsts = range(0, max(1, len(dispatches)), per_buffer)
            return [ffi.new("NmDispatch[]", dispatches[first : first + per_buffer]) for first in firsts]

        return command_buffers_for

    def _encode(self, dispatches: Any, staging: wgpu.GPUBuffer, downloads: _Downloads) -> wgpu.GPUCommandBuffer:
        """After the dispatches, the start of each buffer in `downloads` is copied to `staging`."""
        encoder = self._device.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()
        encode(compute_pass, dispatches)
        compute_pass.end()
        offset = 0
        for memory, host in downloads:
            if len(host) > 0:
                encoder.copy_buffer_to_buffer(memory, 0, staging, offset, len(host))
                offset += len(host)
        return encoder.finish()

    def _staging_buffer(self, size: int) -> wgpu.GPUBuffer:
        if size not in self._staging_buffers:
            self._staging_buffers[size] = self._create_buffer(size, _STAGING_USAGE)
        return self._staging_buffers[size]

    def _create_buffer(self, size: int, usage: int) -> wgpu.GPUBuffer:
        try:
            return self._device.create_buffer(size=round_up(max(size, 1), 64), usage=usage)
        except wgpu.GPUError:
            raise out_of_memory(self._name, size, self.allocated) from None


def _fetch(staging: wgpu.GPUBuffer, downloads: _Downloads) -> None:
    """Waits for what has been submitted, and then fills each view of the host's memory."""
    staging.map_sync(wgpu.MapMode.READ, 0, max(4, sum(len(host) for _, host in downloads)))
    try:
        mapped: Any = staging.read_mapped(copy=False)
        offset = 0
        for _, host in downloads:
            host[:] = mapped[offset : offset + len(host)]
            offset += len(host)
    finally:
        staging.unmap()
