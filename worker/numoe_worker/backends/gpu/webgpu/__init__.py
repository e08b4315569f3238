"""The `webgpu` backend: WGSL shaders through wgpu, on Vulkan or Direct3D 12."""

import os
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from numoe.errors import InputError
from numoe.platform.machine import GPU_APIS, free_video_memory
from numoe_worker.backends.gpu.device import Found, WeightCopy
from numoe_worker.backends.gpu.rates import TRIAL_BYTES, bytes_per_second
from numoe_worker.backends.gpu.webgpu.adapters import each_card_once
from numoe_worker.backends.gpu.webgpu.device import WebGpuDevice, largest_binding
from numoe_worker.backends.gpu.webgpu.vulkan_memory import free_bytes

_COPIES = 8


def find_gpus() -> list[Found]:
    if not _adapters():
        raise InputError(
            "WebGPU finds no adapter. Install your GPU's Vulkan driver, or mesa-vulkan-drivers for a software one. "
            "Under WSL, an NVIDIA card wants --gpu cuda."
        )
    free_by_model = free_bytes() | free_video_memory()
    gpus = []
    for adapter in _adapters():
        info = adapter.info
        unmatched = free_by_model.get((info["vendor_id"], info["device_id"]))
        gpu = Found(
            name=f"{info['device']} on {info['backend_type']}",
            free_bytes=unmatched.pop(0) if unmatched else 0,
            is_software=info["adapter_type"] == "CPU",
            shares_memory=info["adapter_type"] in ("CPU", "IntegratedGPU"),
            largest_binding=largest_binding(adapter),
        )
        gpus.append(gpu if gpu.is_software else timed(adapter, gpu))
    return gpus


def timed(adapter: Any, gpu: Found) -> Found:
    """An adapter that has no room for the trial is left as it is."""
    try:
        device = WebGpuDevice(adapter)
    except (RuntimeError, wgpu.GPUError):
        return gpu._replace(obstacle="its driver lists it, but does not open it")
    try:
        size = min(TRIAL_BYTES, device.largest)
        source = device.allocate(size)
        target = device.allocate(size)
    except (InputError, wgpu.GPUError):
        return gpu
    upload = [WeightCopy(source, 0, memoryview(bytearray(size)))]
    link = bytes_per_second(lambda: device.stream(0, upload), size)
    # One copy would take no longer than the wait for it.
    bandwidth = bytes_per_second(lambda: device.copy_within(source, target, _COPIES), 2 * _COPIES * size)
    return gpu._replace(bandwidth=bandwidth, link=link)


def open_device(number: int) -> WebGpuDevice:
    if number >= len(_adapters()):
        raise InputError(f"WebGPU has no device {number} any more. See `numoe doctor`.")
    return WebGpuDevice(_adapters()[number])


@cache
def _adapters() -> list[Any]:
    os.environ.setdefault("NODEVICE_SELECT", "1")  # Mesa's device-select layer looks for a display, and complains.
    set_instance_extras(backends=list(GPU_APIS))
    return each_card_once(wgpu.gpu.enumerate_adapters_sync())
