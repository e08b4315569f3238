"""Asks NVIDIA's driver directly. torch takes seconds to import, and says little about why it finds no card."""

import math
import os
from contextlib import ExitStack
from functools import cache
from typing import Any

import cffi

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Found
from numoe_worker.backends.gpu.rates import TRIAL_BYTES, bytes_per_second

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
int cuMemAlloc_v2(uint64_t *memory, size_t size);
int cuMemFree_v2(uint64_t memory);
int cuMemAllocHost_v2(void **memory, size_t size);
int cuMemFreeHost(void *memory);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size);
int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size);
int cuCtxSynchronize(void);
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
    nominal_bandwidth = 2e3 * _attribute(device, _MEMORY_CLOCK_KHZ) * _attribute(device, _MEMORY_BUS_BITS) / 8
    found = Found(
        name=_ffi.string(name).decode(errors="replace"),
        free_bytes=0,
        largest_binding=LARGEST_BINDING,
        shares_memory=bool(_attribute(device, _INTEGRATED)),
        bandwidth=nominal_bandwidth,
    )
    if (major, minor) < _MIN_CAPABILITY:
        return found._replace(obstacle=f"its compute capability is {major}.{minor}, not 8.0 or more. Try --gpu webgpu")
    if (major, minor) >= _BLACKWELL_CAPABILITY and torch_cuda < _CUDA_FOR_BLACKWELL:
        return found._replace(obstacle="it needs a torch for CUDA 12.8 or later")
    return _tried(device, found)


def _tried(device: int, found: Found) -> Found:
    """Opens a context, as a worker would. Adds the free memory and the rates, or the reason why it cannot be opened."""
    cuda = _library()
    context = _ffi.new("void **")
    free = _ffi.new("size_t *")
    total = _ffi.new("size_t *")
    error = cuda.cuDevicePrimaryCtxRetain(context, device)
    if error:
        return found._replace(obstacle=_error_text(error))
    try:
        error = cuda.cuCtxSetCurrent(context[0]) or cuda.cuMemGetInfo_v2(free, total)
        if error:
            return found._replace(obstacle=_error_text(error))
        return _timed(found._replace(free_bytes=free[0]))
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(device)


def _timed(found: Found) -> Found:
    """A card that has no room for the trial keeps its nominal bandwidth."""
    cuda = _library()
    on_card = _ffi.new("uint64_t *")
    on_host = _ffi.new("void **")

    def copy_within() -> None:
        cuda.cuMemcpyDtoD_v2(on_card[0] + TRIAL_BYTES, on_card[0], TRIAL_BYTES)
        cuda.cuCtxSynchronize()

    with ExitStack() as stack:
        if cuda.cuMemAlloc_v2(on_card, 2 * TRIAL_BYTES):
            return found
        stack.callback(cuda.cuMemFree_v2, on_card[0])
        measured = bytes_per_second(copy_within, 2 * TRIAL_BYTES)
        found = found._replace(bandwidth=min(found.bandwidth or math.inf, measured))
        if cuda.cuMemAllocHost_v2(on_host, TRIAL_BYTES):
            return found
        stack.callback(cuda.cuMemFreeHost, on_host[0])
        link = bytes_per_second(lambda: cuda.cuMemcpyHtoD_v2(on_card[0], on_host[0], TRIAL_BYTES), TRIAL_BYTES)
        return found._replace(link=link)
