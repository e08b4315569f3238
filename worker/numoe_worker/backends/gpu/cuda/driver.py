"""Asks NVIDIA's driver directly. torch takes seconds to import, and says little about why it finds no card."""

import os
from functools import cache
from typing import Any

import cffi

from numoe.errors import InputError
from numoe_worker.backends.gpu.device import Found

INTERPRETER = "Triton's interpreter"
LARGEST = 2**31 - 256  # Kernels count bytes in 32 bits.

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
_NO_DEVICE = 100
_INTEGRATED, _MEMORY_KHZ, _BUS_BITS, _MAJOR, _MINOR = 18, 36, 37, 75, 76  # the driver's numbers for attributes
_LEAST_CAPABILITY = (8, 0)  # Triton's
_BLACKWELL, _CUDA_FOR_BLACKWELL = (10, 0), (12, 8)

_ffi: Any = cffi.FFI()
_ffi.cdef(_DECLARATIONS)


@cache
def _library() -> Any:
    try:
        return _ffi.dlopen("libcuda.so.1")
    except OSError:
        raise InputError("There is no NVIDIA driver: libcuda.so.1 was not found. A container needs --gpus.") from None


def _reason(error: int) -> str:
    text = _ffi.new("char **")
    return f"error {error}" if _library().cuGetErrorString(error, text) else str(_ffi.string(text[0]), "ascii")


def _ask(function: Any, *arguments: int) -> int:
    answer = _ffi.new("int *")
    if error := function(answer, *arguments):
        raise InputError(f"NVIDIA's driver says: {_reason(error)}.")
    return int(answer[0])


def list_cards(wanted: tuple[int, ...]) -> list[Found]:
    """`wanted` is the version of CUDA that torch was built for. The driver obeys CUDA_VISIBLE_DEVICES."""
    cuda = _library()
    if (error := cuda.cuInit(0)) == _NO_DEVICE and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        raise InputError(f"CUDA_VISIBLE_DEVICES is {visible!r:.80}, which leaves no card.")
    if error:
        raise InputError(f"NVIDIA's driver does not start: {_reason(error)}.")
    major, minor = divmod(_ask(cuda.cuDriverGetVersion) // 10, 100)
    if major < wanted[0]:
        raise InputError(
            f"NVIDIA's driver is too old: it runs CUDA {major}.{minor}, and torch needs {wanted[0]}. "
            f"Update the driver, or install a torch for CUDA {major}."
        )
    return [_card(_ask(cuda.cuDeviceGet, number), wanted) for number in range(_ask(cuda.cuDeviceGetCount))]


def _card(device: int, wanted: tuple[int, ...]) -> Found:
    cuda, name = _library(), _ffi.new("char[]", 256)
    cuda.cuDeviceGetName(name, len(name) - 1, device)
    integrated, kilohertz, bits, *capability = (
        _ask(cuda.cuDeviceGetAttribute, key, device) for key in (_INTEGRATED, _MEMORY_KHZ, _BUS_BITS, _MAJOR, _MINOR)
    )
    if tuple(capability) < _LEAST_CAPABILITY:
        free, obstacle = (
            0,
            f"its compute capability is {capability[0]}.{capability[1]}, not 8.0 or more. Try --gpu webgpu",
        )
    elif tuple(capability) >= _BLACKWELL and wanted < _CUDA_FOR_BLACKWELL:
        free, obstacle = 0, "it needs a torch for CUDA 12.8 or later"
    else:
        free, obstacle = _free_bytes(device)
    bandwidth = 2 * kilohertz * 1e3 * bits / 8
    return Found(
        _ffi.buffer(name)[:].rstrip(b"\0").decode(errors="replace"),
        free,
        LARGEST,
        False,
        bool(integrated),
        bandwidth,
        obstacle,
    )


def _free_bytes(device: int) -> tuple[int, str]:
    """What is left beside other programs and a context, such as the worker will have. Or why there is none."""
    cuda, context, sizes = _library(), _ffi.new("void **"), _ffi.new("size_t[2]")
    if error := cuda.cuDevicePrimaryCtxRetain(context, device):
        return 0, _reason(error)
    error = cuda.cuCtxSetCurrent(context[0]) or cuda.cuMemGetInfo_v2(sizes, sizes + 1)
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return (0, _reason(error)) if error else (sizes[0], "")


def pin(span: range) -> str | None:
    """For the thread's card. Returns why not, if the driver refuses. Through torch, a refusal fails the next kernel."""
    error = _library().cuMemHostRegister_v2(span.start, len(span), 0)
    return _reason(error) if error else None
