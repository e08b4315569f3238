"""A GGUF file's header as plain values, which can be edited freely and written again, however unsound they are."""

import math
import random
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuzz import edits
from fuzz.tensors import Tensors
from fuzz.using import write_sparse
from numoe.checkpoint.gguf_file import Array, read_header

TENSOR_TYPES = range(42)

# GGUF's numbers for the types of metadata values.
_BOOL = 7
_STRING = 8
_ARRAY = 9
_UINT64 = 10
_INT64 = 11
_FLOAT64 = 12

Metadata = dict[str, Any]


def read_plain_header(path: Path) -> tuple[Metadata, Tensors]:
    header = read_header(path)
    metadata: Metadata = {}
    for key, value in header.metadata.items():
        if isinstance(value, Array):
            metadata[key] = value.strings() or list(value.numbers())
        else:
            metadata[key] = value
    tensors = {}
    for name, tensor in header.tensors.items():
        tensors[name] = {"shape": list(tensor.shape), "dtype": tensor.type.number}
    return metadata, tensors


def write_file(path: Path, metadata: Metadata, tensors: Tensors, byte_edits: Sequence[random.Random]) -> None:
    """Writes a sparse file, in which every weight is zero."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += _encode_metadata(metadata)
    header += b"".join(_encode_tensor(name, **tensor) for name, tensor in tensors.items())
    most_weights = max((math.prod(tensor["shape"]) for tensor in tensors.values()), default=0)
    file_size = len(header) + 32 + 4 * most_weights  # It has the padding, and the largest tensor as float32.
    for rng in byte_edits:
        header = edits.edit_bytes(header, rng)
    write_sparse(path, header, file_size)


def _encode_string(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _encode_value(value: Any) -> tuple[int, bytes]:
    """Returns the value's type and its bytes. An array keeps only the items that have its first item's type."""
    if isinstance(value, list):
        items = [_encode_value(item) for item in value]
        item_type = items[0][0] if items else _STRING
        kept = [data for kind, data in items if kind == item_type]
        return _ARRAY, struct.pack("<IQ", item_type, len(kept)) + b"".join(kept)
    if isinstance(value, bool):
        return _BOOL, bytes([value])
    if isinstance(value, int):
        kind = _INT64 if value < 1 << 63 else _UINT64
        return kind, struct.pack("<Q", value % 2**64)
    if isinstance(value, float):
        return _FLOAT64, struct.pack("<d", value)
    return _STRING, _encode_string(str(value))


def _encode_metadata(metadata: Metadata) -> bytes:
    entries = []
    for key, value in metadata.items():
        kind, data = _encode_value(value)
        entries.append(_encode_string(key) + struct.pack("<I", kind) + data)
    return b"".join(entries)


def _encode_tensor(name: str, shape: list[int], dtype: int) -> bytes:
    """Every tensor starts at the same zeros."""
    sizes = [size % 2**64 for size in reversed(shape)]
    return _encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, dtype, 0)
