"""Where the tensors of a folder's safetensors files lie. The safetensors package hides the offsets."""

import math
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import MAX_JSON_BYTES, check_matrices, foreign, map_file, parse_json, read_json, truncated
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Extent, Tensor
from numoe.checkpoint.weight_types import FLOATS, INTEGERS, WeightType
from numoe.errors import InputError

_EXPECTED = "a safetensors file"
_MAX_DIMENSIONS = 8
_OTHER_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "I16": 2, "F64": 8}
_OTHER_TYPES = [WeightType(name, -1, 1, size) for name, size in _OTHER_BYTES.items()]
_TYPES = {kind.name: kind for kind in (*FLOATS, *INTEGERS, *_OTHER_TYPES)}


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = Settings(read_json(index), index).get("weight_map", dict).values()
    if not all(isinstance(name, str) and name == Path(name).name and "\0" not in name for name in names):
        raise InputError(f"{index} names a file outside its folder.")
    return [folder / name for name in sorted(set(names))]


def read_weights(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for file in weight_files(folder):
        tensors.update(read_tensors(file))
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    with map_file(path) as data:
        file_bytes = len(data)
        header_bytes = int.from_bytes(data[:8], "little")
        data_start = 8 + header_bytes
        if data[8:9] != b"{" or header_bytes > MAX_JSON_BYTES:
            raise foreign(path, data[:64], _EXPECTED)
        if data_start > file_bytes:
            raise truncated(path)
        header = parse_json(data[8:data_start], path, _EXPECTED)
    header.pop("__metadata__", None)

    tensors = {}
    matrices = 0
    for name, entry in header.items():
        tensors[name] = _tensor(path, name, entry, data_start, file_bytes)
        matrices += tensors[name].matrices
        check_matrices(matrices, path)
    return tensors


def _tensor(path: Path, name: str, entry: Any, data_start: int, file_bytes: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype)} if dtype not in _TYPES:
            raise InputError(f"{path}: {name!r:.200} is {dtype!r:.40}, which numoe cannot read.")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(end)]}:
            kind = _TYPES[dtype]
            is_shape = len(shape) <= _MAX_DIMENSIONS and all(type(size) is int and size > 0 for size in shape)
            if is_shape and first >= 0 and end - first == kind.bytes_for(math.prod(shape)):
                if data_start + end > file_bytes:
                    raise truncated(path)
                return Tensor.contiguous(tuple(shape) or (1,), kind, Extent(path, data_start + first))
    raise InputError(f"{path} is damaged: the entry of {name!r} makes no sense. Download it again.")
