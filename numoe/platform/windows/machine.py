"""Facts about this machine that only the system can give."""

import ctypes
import os
import winreg
from pathlib import Path

from numoe.platform.windows import memory, video_memory
from numoe.platform.windows.api import attempt
from numoe.platform.windows.processor_records import GROUP_CPUS

DEVICE_FOLDER = Path(os.environ["SYSTEMROOT"], "System32")
GPU_APIS = ("Vulkan", "DX12")
VULKAN_LIBRARY = "vulkan-1.dll"

_GPU_LIBRARIES = {"cuda": "nvcuda.dll", "webgpu": "d3d12.dll"}

free_video_memory = video_memory.free_bytes
has_huge_pages = memory.may_use_large_pages


def cpu_name() -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


def current_cpu() -> int:
    place = (ctypes.c_uint16 * 2)()
    attempt("GetCurrentProcessorNumberEx", place)
    group, number = place
    return int(GROUP_CPUS * group + number % 256)


def has_gpu_driver(kind: str, devices: Path = DEVICE_FOLDER) -> bool:
    return (devices / _GPU_LIBRARIES[kind]).exists()
