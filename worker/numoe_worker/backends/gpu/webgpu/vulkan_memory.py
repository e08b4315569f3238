"""How much memory each GPU has free. WebGPU does not say, so this asks Vulkan."""

from typing import Any

import cffi

from numoe.platform.machine import VULKAN_LIBRARY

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

# Vulkan's numbers for the types of those structures.
_APP_TYPE = 0
_REQUEST_TYPE = 1
_MEMORY_TYPE = 1000059006
_BUDGET_TYPE = 1000237000

_VERSION_1_1 = 1 << 22 | 1 << 12
_DEVICE_LOCAL = 1  # A flag of a heap.
_MAX_DEVICES = 64


def free_bytes() -> dict[tuple[int, int], list[int]]:
    """Returns, for each vendor and model, the free bytes of its cards, in Vulkan's order."""
    ffi: Any = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        vulkan = ffi.dlopen(VULKAN_LIBRARY)
    except OSError:
        return {}
    app = ffi.new("App *", {"type": _APP_TYPE, "api": _VERSION_1_1})
    request = ffi.new("Request *", {"type": _REQUEST_TYPE, "app": app})
    instance = ffi.new("void **")
    if vulkan.vkCreateInstance(request, ffi.NULL, instance) != 0:
        return {}

    count = ffi.new("uint32_t *", _MAX_DEVICES)
    devices = ffi.new("void *[]", _MAX_DEVICES)
    if vulkan.vkEnumeratePhysicalDevices(instance[0], count, devices) < 0:
        count[0] = 0
    free_by_model: dict[tuple[int, int], list[int]] = {}
    for device in devices[0 : count[0]]:
        properties = ffi.new("Properties *")
        vulkan.vkGetPhysicalDeviceProperties(device, properties)
        cards = free_by_model.setdefault((properties.vendor, properties.device), [])
        cards.append(_free_in_best_heap(ffi, vulkan, device))
    vulkan.vkDestroyInstance(instance[0], ffi.NULL)
    return free_by_model


def _free_in_best_heap(ffi: Any, vulkan: Any, device: Any) -> int:
    """If the driver keeps no budget, the whole of a heap counts as free."""
    budget = ffi.new("Budget *", {"type": _BUDGET_TYPE})
    memory = ffi.new("Memory *", {"type": _MEMORY_TYPE, "next": budget})
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, memory)
    most_free = 0
    for index in range(memory.heap_count):
        heap = memory.heaps[index]
        if heap.flags & _DEVICE_LOCAL:
            usable = budget.budgets[index] or heap.size
            most_free = max(most_free, usable - budget.usages[index])
    return most_free
