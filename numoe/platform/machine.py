"""Facts about this machine that only the system can give."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import machine as _system
else:
    from numoe.platform.linux import machine as _system

DEVICE_FOLDER = _system.DEVICE_FOLDER
GPU_APIS = _system.GPU_APIS
VULKAN_LIBRARY = _system.VULKAN_LIBRARY
cpu_name = _system.cpu_name
current_cpu = _system.current_cpu
free_video_memory = _system.free_video_memory
has_gpu_driver = _system.has_gpu_driver
has_huge_pages = _system.has_huge_pages
