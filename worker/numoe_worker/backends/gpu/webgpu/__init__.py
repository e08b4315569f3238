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

_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # in order of preference


@cache
def _adapters() -> list[Any]:
    """Only Vulkan's: OpenGL would list each device again, and Linux has no other API."""
    os.environ.setdefault("NODEVICE_SELECT", "1")  # That layer of Mesa's looks for a display, and complains.
    set_instance_extras(backends=["Vulkan"])
    found = wgpu.gpu.enumerate_adapters_sync()
    return sorted(found, key=lambda a: _TYPES.index(kind if (kind := a.info["adapter_type"]) in _TYPES else "Unknown"))


def _model(adapter: Any) -> tuple[int, int]:
    return adapter.info["vendor_id"], adapter.info["device_id"]


def find_gpus() -> list[Found]:
    if not _adapters():
        raise InputError(
            "WebGPU finds no adapter. Install your GPU's Vulkan driver, or mesa-vulkan-drivers for a software one. "
            "Under WSL, an NVIDIA card wants --gpu cuda."
        )
    free = free_bytes()
    return [
        Found(
            name=f"{adapter.info['device']} on {adapter.info['backend_type']}",
            free_bytes=free[_model(adapter)].pop(0) if free.get(_model(adapter)) else 0,
            is_software=adapter.info["adapter_type"] == "CPU",
            shares_memory=adapter.info["adapter_type"] in ("CPU", "IntegratedGPU"),
            largest_binding=largest_binding(adapter),
        )
        for adapter in _adapters()
    ]


def open_device(number: int) -> WebGpuDevice:
    if number >= len(_adapters()):
        raise InputError(f"WebGPU has no device {number} any more. See `numoe doctor`.")
    return WebGpuDevice(_adapters()[number])
