"""Reads a tensor's values. Only what the kernels cannot read for themselves comes this way, and needs numpy."""

import math
import struct
from array import array
from typing import Any

from numoe.checkpoint.files import truncated
from numoe.checkpoint.tensor import Extent, Tensor
from numoe.checkpoint.weight_types import BF16, F16, F32, I32, I64, OWN_TYPES, Q2_H, WeightType
from numoe.errors import InputError

NUMPY_TYPES = {F32: "<f4", F16: "<f2", I32: "<i4", I64: "<i8"}
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def raw_columns(tensor: Tensor, index: int, columns: range) -> Any:
    """Returns [column, byte] of one matrix. A vector is one column."""
    import numpy as np

    if tensor.recipe:
        return np.ascontiguousarray(tensor.recipe.make(index, columns)).view(np.uint8).reshape(len(columns), -1)
    size = tensor.column_bytes
    data = _read(tensor.extents[index], columns.start * size, (columns[-1] + 1 - columns.start) * size)
    return np.frombuffer(data, np.uint8).reshape(-1, size)[:: columns.step]


def decoded(raw: Any, kind: WeightType) -> Any:
    """Returns the values as float32."""
    import numpy as np

    if kind in NUMPY_TYPES:
        return np.ascontiguousarray(raw).view(NUMPY_TYPES[kind]).astype(np.float32, copy=False)
    if kind == BF16:
        return (np.ascontiguousarray(raw).view("<u2").astype(np.uint32) << 16).view(np.float32)
    if kind in OWN_TYPES:
        return _decoded_own_type(raw, kind)
    import gguf

    with np.errstate(all="ignore"):
        return gguf.dequantize(np.ascontiguousarray(raw), gguf.GGMLQuantizationType(kind.number))


def float_columns(tensor: Tensor, index: int, columns: range) -> Any:
    return decoded(raw_columns(tensor, index, columns), tensor.type)


def all_floats(tensor: Tensor) -> "array[float]":
    """Returns all the values of a small tensor that has one matrix."""
    count = math.prod(tensor.shape)
    if tensor.recipe or tensor.type not in (F32, F16, BF16):
        return array("f", float_columns(tensor, 0, range(count // tensor.shape[-1])).tobytes())
    raw = _read(tensor.extents[0], 0, tensor.file_bytes)
    if tensor.type == BF16:
        raw = array("I", [bits << 16 for bits in array("H", raw)]).tobytes()
    return array("f", struct.unpack(f"<{count}e", raw) if tensor.type == F16 else raw)


def all_int64(tensor: Tensor) -> tuple[int, ...]:
    """Returns the values of a small stored tensor, or nothing if it has another type."""
    return tuple(array("q", _read(tensor.extents[0], 0, tensor.file_bytes))) if tensor.type == I64 else ()


def _decoded_own_type(raw: Any, kind: WeightType) -> Any:
    import numpy as np

    blocks = np.ascontiguousarray(raw).reshape(-1, kind.block_bytes)
    if kind == Q2_H:
        scales = blocks[:, :2].copy().view("<f2")
        levels = (blocks[:, None, 2:] >> np.arange(0, 8, 2)[:, None] & 3) - 1
    else:
        scales = blocks[:, :4].copy().view("<f2")
        levels = np.array(_DOUBLED_FP4)[blocks[:, None, 4:] >> np.array([[0], [4]]) & 15]
    with np.errstate(all="ignore"):
        return (levels.astype(np.float32) * scales[:, :, None]).reshape(*raw.shape[:-1], -1)


def _read(extent: Extent, offset: int, size: int) -> bytes:
    try:
        with open(extent.path, "rb") as file:
            file.seek(extent.offset + offset)
            data = file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {extent.path}: {error.strerror}.") from None
    if len(data) < size:
        raise truncated(extent.path)
    return data
