"""A `Device` on wgpu."""

import re
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import wgpu

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Copy, Scratch, Segment, Sizes, filled, out_of_memory
from numoe_worker.backends.gpu.ops import Constants, Memory
from numoe_worker.backends.gpu.step_table import Grid, Shape
from numoe_worker.backends.gpu.webgpu.launches import Launch, Launcher
from numoe_worker.backends.host.memory import round_up

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_SIZE_LIMITS = ("max-buffer-size", "max-storage-buffer-binding-size")
_STREAM_BYTES = 64 << 20  # of one write: wgpu copies each into a staging buffer of its size
_SHAPES = 64  # whose dispatches a segment remembers
# Dispatches times rows. Drivers reset a GPU that spends seconds on one submission, as it would on a prompt's blocks.
_SUBMISSION_WORK = 2048

_Dispatch = tuple[Any, Any, Grid]  # a pipeline, its bindings, and its workgroups


def largest_binding(adapter: wgpu.GPUAdapter) -> int:
    """Shaders count bytes in 32 bits."""
    return min(1 << 31, *(adapter.limits[name] for name in _SIZE_LIMITS)) // 256 * 256


class WebGpuDevice:
    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self.largest, self.allocated = largest_binding(adapter), 0
        self._name = adapter.info["device"]
        self._device = adapter.request_device_sync(required_limits=dict.fromkeys(_SIZE_LIMITS, self.largest))
        self._queue, self._scratch = self._device.queue, Scratch(self)
        self._pipelines: dict[str, tuple[Any, Any]] = {}
        self._readable: dict[int, wgpu.GPUBuffer] = {}
        self._number = cache(lambda number: filled(self, array("i", [number])))

    def allocate(self, size: int) -> Memory:
        if size > self.largest:
            raise InputError(
                f"{self._name} binds at most {self.largest >> 20} MiB at once, but a step has {size >> 20}. Lower -ub."
            )
        return self._buffer(size, _STORAGE)

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        self._queue.write_buffer(memory, offset, data)

    def read(self, memories: Sequence[Memory]) -> list[bytes]:
        encoder, staging = self._device.create_command_encoder(), self._staging(sum(m.size for m in memories) + 4)
        parts = [memoryview(bytearray(memory.size)) for memory in memories]
        self._download(encoder, staging, list(zip(memories, parts, strict=True)))
        return [bytes(part) for part in parts]

    def finish(self) -> None:
        self.read([self._number(0)])

    def pin(self, host: memoryview) -> None:
        """WebGPU cannot: every transfer goes through its own staging buffers."""

    def stream(self, slot: int, copies: Sequence[Copy]) -> None:
        """There is one queue, which keeps the order. Only filling the staging buffers overlaps with the GPU's work."""
        for memory, offset, data in copies:
            for done in range(0, len(data), _STREAM_BYTES):
                self.write(memory, offset + done, data[done : done + _STREAM_BYTES])
        self.finish()

    def prepare(self, segment: Segment, sizes: Sizes) -> Callable[[Shape], None]:
        launcher = Launcher(sizes, self._scratch, self._number)
        launches = [(launch.grid, *self._bind(launch)) for op in segment.ops for launch in launcher.of(op)]
        staging = self._staging(sum(len(host) for _, host in segment.downloads)) if segment.downloads else None

        @lru_cache(_SHAPES)
        def submissions(shape: Shape) -> list[list[_Dispatch]]:
            due = [(pipeline, bindings, grid(shape)) for grid, pipeline, bindings in launches if all(grid(shape))]
            most = max(1, _SUBMISSION_WORK // shape.rows)
            return [due[first : first + most] for first in range(0, len(due), most)] or [[]]

        def replay(shape: Shape) -> None:
            for rows, host in segment.uploads:
                if size := 4 * rows.stride * shape.count(rows.only_outputs):
                    self._queue.write_buffer(rows.memory, 0, host[:size])
            *earlier, last = submissions(shape)
            for dispatches in earlier:
                self._queue.submit([self._encode(dispatches).finish()])
            encoder = self._encode(last)
            if staging:
                parts = [
                    (r.memory, host[: 4 * r.stride * shape.count(r.only_outputs)]) for r, host in segment.downloads
                ]
                self._download(encoder, staging, parts)
            else:
                self._queue.submit([encoder.finish()])

        return replay

    def _encode(self, dispatches: list[_Dispatch]) -> wgpu.GPUCommandEncoder:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, grid in dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(*grid)
        compute.end()
        return encoder

    def _download(self, encoder: Any, staging: wgpu.GPUBuffer, parts: list[tuple[Memory, memoryview]]) -> None:
        done = 0
        for memory, host in parts:
            if host:
                encoder.copy_buffer_to_buffer(memory, 0, staging, done, len(host))
                done += len(host)
        self._queue.submit([encoder.finish()])
        staging.map_sync(wgpu.MapMode.READ, 0, max(4, done))
        try:
            mapped: Any = staging.read_mapped(copy=False)
            for _, host in parts:
                host[:], mapped = mapped[: len(host)], mapped[len(host) :]
        finally:
            staging.unmap()

    def _staging(self, size: int) -> wgpu.GPUBuffer:
        if size not in self._readable:
            self._readable[size] = self._buffer(size, _READABLE)
        return self._readable[size]

    def _buffer(self, size: int, usage: int) -> wgpu.GPUBuffer:
        try:
            buffer = self._device.create_buffer(size=round_up(max(size, 1), 64), usage=usage)
        except wgpu.GPUError:
            raise out_of_memory(self._name, size, self.allocated) from None
        self.allocated += buffer.size * (usage == _STORAGE)
        return buffer

    def _bind(self, launch: Launch) -> tuple[Any, Any]:
        source = _source(launch.files, launch.constants)
        if source not in self._pipelines:
            self._pipelines[source] = self._compile(source)
        pipeline, layout = self._pipelines[source]
        entries: Any = [{"binding": index, "resource": memory} for index, memory in enumerate(launch.bindings)]
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries)

    def _compile(self, source: str) -> tuple[Any, Any]:
        """The layout is spelled out, because an automatic one leaves out what a constant has made unused."""
        entries: Any = [
            {
                "binding": int(index),
                "visibility": "COMPUTE",
                "buffer": {"type": "storage" if writes else "read-only-storage"},
            }
            for index, writes in re.findall(r"@binding\((\d+)\) var<storage(, read_write)?>", source)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        stage: Any = {"module": self._device.create_shader_module(code=source), "entry_point": "main"}
        whole = self._device.create_pipeline_layout(bind_group_layouts=[layout])
        return self._device.create_compute_pipeline(layout=whole, compute=stage), layout


@cache
def _shaders(names: tuple[str, ...]) -> tuple[str, frozenset[str]]:
    """Their code, and the words in it."""
    text = "".join((files(__package__) / "shaders" / f"{name}.wgsl").read_text() for name in names)
    code = re.sub(r"//.*", "", text)
    return code, frozenset(re.findall(r"\w+", code))


def _source(names: tuple[str, ...], constants: Constants) -> str:
    def literal(value: object) -> str:
        return str(value).lower() if isinstance(value, bool) else f"{value!r}{'f' if isinstance(value, float) else 'u'}"

    code, words = _shaders(names)
    return "".join(f"const {name} = {literal(value)};\n" for name, value in constants.items() if name in words) + code
