"""Facts about this machine that only the system can give."""

import platform
import re
from pathlib import Path

DEVICE_FOLDER = Path("/dev")
GPU_APIS = ("Vulkan",)  # These are wgpu's names. OpenGL would only list each card again.
VULKAN_LIBRARY = "libvulkan.so.1"

# For each GPU backend, these are the device files of the drivers that it can use. dxg is WSL's.
_GPU_DEVICE_FILES = {
    "cuda": ("nvidia[0-9]*", "dxg"),
    "webgpu": ("nvidia[0-9]*", "dri/renderD*", "dxg"),
}
_PROCESSOR_FIELD = 36  # In /proc/self/stat, this counts from the field after the process's name.


def cpu_name() -> str:
    name = re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def current_cpu() -> int:
    """Returns the logical CPU that this process last ran on."""
    # The name is in brackets, and may itself hold spaces and brackets.
    after_name = Path("/proc/self/stat").read_text().rpartition(")")[2]
    return int(after_name.split()[_PROCESSOR_FIELD])


def has_huge_pages() -> bool:
    """Returns whether a process that asks for transparent huge pages may get them."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.exists() and "[never]" not in setting.read_text()


def has_gpu_driver(kind: str, devices: Path = DEVICE_FOLDER) -> bool:
    """Returns whether there is a driver that the GPU backend might use. This loads no library."""
    return any(any(devices.glob(pattern)) for pattern in _GPU_DEVICE_FILES[kind])


def free_video_memory() -> dict[tuple[int, int], list[int]]:
    """Returns, for each vendor and model, the free bytes of its cards, where the system itself knows them."""
    return {}
