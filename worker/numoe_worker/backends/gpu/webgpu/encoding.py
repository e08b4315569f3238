"""Encodes dispatches from C. This reaches below wgpu's Python interface, and so pyproject.toml pins its version."""

from typing import Any

from wgpu.backends.wgpu_native import _ffi

from numoe_native import ffi, lib

_FUNCTIONS = {"set_pipeline": "SetPipeline", "set_bind_group": "SetBindGroup", "dispatch": "DispatchWorkgroups"}


def _own_pointer(c_type: Any, pointer: Any) -> Any:
    return ffi.cast(c_type, int(_ffi.ffi.cast("uintptr_t", pointer)))


_ENCODER = ffi.new(
    "NmEncoder *",
    {
        name: _own_pointer(field.type, getattr(_ffi.lib, f"wgpuComputePassEncoder{_FUNCTIONS[name]}"))
        for name, field in ffi.typeof("NmEncoder").fields
    },
)


def handle_of(resource: Any) -> Any:
    """Returns the pointer that the C interface knows an object of wgpu by. It is valid while that object lives."""
    return _own_pointer("void *", resource._internal)


def encode(compute_pass: Any, dispatches: Any) -> None:
    """Takes an array of NmDispatch. Any error in them is raised when the encoder is finished."""
    lib.nm_encode_dispatches(_ENCODER, handle_of(compute_pass), dispatches, len(dispatches))
