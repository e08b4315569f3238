"""The `webgpu` backend: WGSL shaders through wgpu, on Vulkan."""

import os
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Found, WeightCopy
from numoe_worker.backends.gpu.rates import TRIAL_BYTES, bytes_per_second
from numoe_worker.backends.gpu.webgpu.device import WebGpuDevice, largest_binding
from numoe_worker.backends.gpu.webgpu.vulkan_memory import free_bytes

_COPIES = 8
_ADAPTER_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "Unknown": 2, "CPU": 3}  # The lowest is preferred.


def find_gpus() -> list[Found]:
    if not _adapters():
        raise InputError(
            "WebGPU finds no adapter. Install your GPU's Vulkan driver, or mesa-vulkan-drivers for a software one. "
            "Under WSL, an NVIDIA card wants --gpu cuda."
        )
    free_by_model = free_bytes()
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
    """Lists only Vulkan's adapters. OpenGL would list each device again, and Linux has no other API."""
    os.environ.setdefault("NODEVICE_SELECT", "1")  # Mesa's device-select layer looks for a display, and complains.
    set_instance_extras(backends=["Vulkan"])
    return sorted(wgpu.gpu.enumerate_adapters_sync(), key=_rank)


def _rank(adapter: Any) -> int:
    return _ADAPTER_RANKS.get(adapter.info["adapter_type"], _ADAPTER_RANKS["Unknown"])
