"""How much memory each GPU has free, as DXGI says."""

import ctypes
import itertools
import struct
import uuid
from typing import Any

from numoe.platform.windows.api import quads

_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_ADAPTER_3 = uuid.UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le

# These are places in the tables of methods.
_QUERY_INTERFACE = 0
_RELEASE = 2
_ENUM_ADAPTERS = 7
_GET_DESCRIPTION = 8
_QUERY_VIDEO_MEMORY = 14

_DESCRIPTION_BYTES = 304
_VENDOR_AT = 256


def free_bytes() -> dict[tuple[int, int], list[int]]:
    factory = ctypes.c_void_p()
    if ctypes.WinDLL("dxgi").CreateDXGIFactory1(_FACTORY_1, ctypes.byref(factory)):
        return {}
    free_by_model: dict[tuple[int, int], list[int]] = {}
    for index in itertools.count():
        adapter = ctypes.c_void_p()
        if _call(factory, _ENUM_ADAPTERS, index, ctypes.byref(adapter)):
            break
        description = ctypes.create_string_buffer(_DESCRIPTION_BYTES)
        free = _free_of(adapter)
        if free and not _call(adapter, _GET_DESCRIPTION, description):
            vendor, model = struct.unpack_from("<II", description, _VENDOR_AT)
            free_by_model.setdefault((vendor, model), []).append(free)
        _call(adapter, _RELEASE)
    _call(factory, _RELEASE)
    return free_by_model


def _free_of(adapter: ctypes.c_void_p) -> int:
    newer = ctypes.c_void_p()
    if _call(adapter, _QUERY_INTERFACE, _ADAPTER_3, ctypes.byref(newer)):
        return 0
    answer = quads(4)
    _call(newer, _QUERY_VIDEO_MEMORY, 0, 0, answer)
    _call(newer, _RELEASE)
    budget, usage, *_ = answer
    return int(max(0, budget - usage))


def _call(interface: ctypes.c_void_p, method: int, *arguments: Any) -> int:
    """Returns 0 for success."""
    methods = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    function = ctypes.WINFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (1 + len(arguments)))(methods[method])
    return int(function(interface, *arguments))
