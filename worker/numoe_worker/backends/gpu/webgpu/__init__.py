"""The `webgpu` backend: WGSL shaders through wgpu, on Vulkan."""

import os
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Found
from numoe_worker.backends.gpu.webgpu.device import WebGpuDevice, largest_binding
from numoe_worker.backends.gpu.webgpu.vulkan_memory import free_bytes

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
        gpus.append(gpu)
    return gpus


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
