"""How much memory each GPU has free. WebGPU does not say, so this asks Vulkan."""

from collections import defaultdict
from typing import Any

import cffi

_DECLARATIONS = """
typedef struct { int type; void *next; char *name; uint32_t version; char *engine; uint32_t engine_version, api; } App;
typedef struct { int type; void *next; uint32_t flags; App *app;
                 uint32_t layer_count; void *layers; uint32_t extension_count; void *extensions; } Request;
typedef struct { uint32_t api, driver, vendor, device; uint64_t rest[256]; } Properties;
typedef struct { int type; void *next; uint64_t budgets[16], usages[16]; } Budget;
typedef struct { int type; Budget *next; uint32_t type_count, types[64], heap_count;
                 struct { uint64_t size; uint32_t flags; } heaps[16]; } Memory;
int vkCreateInstance(Request *request, void *allocator, void **instance);
void vkDestroyInstance(void *instance, void *allocator);
int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, void **devices);
void vkGetPhysicalDeviceProperties(void *device, Properties *properties);
void vkGetPhysicalDeviceMemoryProperties2(void *device, Memory *memory);
"""
_APP, _REQUEST, _MEMORY, _BUDGET = 0, 1, 1000059006, 1000237000  # Vulkan's numbers for those structures
_VERSION_1_1, _DEVICE_LOCAL, _MOST_DEVICES = 1 << 22 | 1 << 12, 1, 64


def free_bytes() -> dict[tuple[int, int], list[int]]:
    """For each vendor and model, its cards in Vulkan's order. A driver that keeps no budget gives the whole size."""
    ffi: Any = cffi.FFI()
    found = defaultdict[tuple[int, int], list[int]](list)
    ffi.cdef(_DECLARATIONS)
    try:
        vulkan = ffi.dlopen("libvulkan.so.1")
    except OSError:
        return {}
    app, instance = ffi.new("App *", {"type": _APP, "api": _VERSION_1_1}), ffi.new("void **")
    if vulkan.vkCreateInstance(ffi.new("Request *", {"type": _REQUEST, "app": app}), ffi.NULL, instance):
        return {}
    count, devices = ffi.new("uint32_t *", _MOST_DEVICES), ffi.new("void *[]", _MOST_DEVICES)
    if vulkan.vkEnumeratePhysicalDevices(instance[0], count, devices) < 0:
        count[0] = 0
    for device in devices[0 : count[0]]:
        properties, budget = ffi.new("Properties *"), ffi.new("Budget *", {"type": _BUDGET})
        memory = ffi.new("Memory *", {"type": _MEMORY, "next": budget})
        vulkan.vkGetPhysicalDeviceProperties(device, properties)
        vulkan.vkGetPhysicalDeviceMemoryProperties2(device, memory)
        local = [heap for heap in range(memory.heap_count) if memory.heaps[heap].flags & _DEVICE_LOCAL]
        free = [(budget.budgets[heap] or memory.heaps[heap].size) - budget.usages[heap] for heap in local]
        found[properties.vendor, properties.device].append(max([0, *free]))
    vulkan.vkDestroyInstance(instance[0], ffi.NULL)
    return found
