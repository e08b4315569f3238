"""Asks NVIDIA's driver directly. torch takes seconds to import, and says little about why it finds no card."""

import os
from functools import cache
from typing import Any

import cffi

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Found

INTERPRETER = "Triton's interpreter"
LARGEST_BINDING = 2**31 - 256  # Kernels count bytes in 32 bits.

_DECLARATIONS = """
int cuInit(unsigned flags);
int cuGetErrorString(int error, const char **text);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int number);
int cuDeviceGetName(char *name, int size, int device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxSetCurrent(void *context);
int cuMemGetInfo_v2(size_t *free, size_t *total);
int cuMemHostRegister_v2(uintptr_t start, size_t size, unsigned flags);
"""
_ERROR_NO_DEVICE = 100

# The driver's numbers for a device's attributes.
_INTEGRATED = 18
_MEMORY_CLOCK_KHZ = 36
_MEMORY_BUS_BITS = 37
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76

_MIN_CAPABILITY = (8, 0)  # Triton supports no older card.
_BLACKWELL_CAPABILITY = (10, 0)
_CUDA_FOR_BLACKWELL = (12, 8)

_ffi: Any = cffi.FFI()
_ffi.cdef(_DECLARATIONS)


def list_cards(torch_cuda: tuple[int, ...]) -> list[Found]:
    """`torch_cuda` is the version of CUDA that torch was built for. The driver obeys CUDA_VISIBLE_DEVICES."""
    cuda = _library()
    error = cuda.cuInit(0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if error == _ERROR_NO_DEVICE and visible is not None:
        raise InputError(f"CUDA_VISIBLE_DEVICES is {visible!r:.80}, which leaves no card.")
    if error:
        raise InputError(f"NVIDIA's driver does not start: {_error_text(error)}.")
    major, minor = divmod(_query(cuda.cuDriverGetVersion) // 10, 100)
    if major < torch_cuda[0]:
        raise InputError(
            f"NVIDIA's driver is too old: it runs CUDA {major}.{minor}, and torch needs {torch_cuda[0]}. "
            f"Update the driver, or install a torch for CUDA {major}."
        )
    count = _query(cuda.cuDeviceGetCount)
    return [_describe_card(_query(cuda.cuDeviceGet, number), torch_cuda) for number in range(count)]


def pin(span: range) -> str | None:
    """Pins host memory for this thread's card. If the driver refuses, returns the reason.

    This does not go through torch, where a refusal would make the next kernel fail.
    """
    error = _library().cuMemHostRegister_v2(span.start, len(span), 0)
    return _error_text(error) if error else None


@cache
def _library() -> Any:
    try:
        return _ffi.dlopen("libcuda.so.1")
    except OSError:
        raise InputError("There is no NVIDIA driver: libcuda.so.1 was not found. A container needs --gpus.") from None


def _error_text(error: int) -> str:
    text = _ffi.new("char **")
    is_unknown = _library().cuGetErrorString(error, text)
    if is_unknown:
        return f"error {error}"
    return str(_ffi.string(text[0]), "ascii")


def _query(function: Any, *arguments: int) -> int:
    """Calls a function of the driver that returns an integer through its first argument."""
    result = _ffi.new("int *")
    error = function(result, *arguments)
    if error:
        raise InputError(f"NVIDIA's driver says: {_error_text(error)}.")
    return int(result[0])


def _attribute(device: int, attribute: int) -> int:
    return _query(_library().cuDeviceGetAttribute, attribute, device)


def _describe_card(device: int, torch_cuda: tuple[int, ...]) -> Found:
    name = _ffi.new("char[]", 256)
    _library().cuDeviceGetName(name, len(name) - 1, device)
    major = _attribute(device, _CAPABILITY_MAJOR)
    minor = _attribute(device, _CAPABILITY_MINOR)
    transfers_per_second = 2 * _attribute(device, _MEMORY_CLOCK_KHZ) * 1e3
    free = 0
    if (major, minor) < _MIN_CAPABILITY:
        obstacle = f"its compute capability is {major}.{minor}, not 8.0 or more. Try --gpu webgpu"
    elif (major, minor) >= _BLACKWELL_CAPABILITY and torch_cuda < _CUDA_FOR_BLACKWELL:
        obstacle = "it needs a torch for CUDA 12.8 or later"
    else:
        free, obstacle = _free_bytes(device)
    return Found(
        name=_ffi.string(name).decode(errors="replace"),
        free_bytes=free,
        largest_binding=LARGEST_BINDING,
        shares_memory=bool(_attribute(device, _INTEGRATED)),
        bandwidth=transfers_per_second * _attribute(device, _MEMORY_BUS_BITS) / 8,
        obstacle=obstacle,
    )


def _free_bytes(device: int) -> tuple[int, str]:
    """Returns what is left beside other programs and a context such as the worker's, or else 0 and the reason."""
    cuda = _library()
    context = _ffi.new("void **")
    free = _ffi.new("size_t *")
    total = _ffi.new("size_t *")
    error = cuda.cuDevicePrimaryCtxRetain(context, device)
    if error:
        return 0, _error_text(error)
    error = cuda.cuCtxSetCurrent(context[0])
    if not error:
        error = cuda.cuMemGetInfo_v2(free, total)
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    if error:
        return 0, _error_text(error)
    return free[0], ""
