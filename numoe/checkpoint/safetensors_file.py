"""Where the tensors of a folder's safetensors files lie. The safetensors package hides the offsets."""

import math
from pathlib import Path
from typing import Any

from numoe.checkpoint.architectures import LIMITS
from numoe.checkpoint.files import MAX_JSON_BYTES, foreign, map_file, parse_json, read_json, truncated
from numoe.checkpoint.model import Extent, Tensor
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.weight_types import FLOATS
from numoe.errors import InputError

_EXPECTED = "a safetensors file"
_TYPES = {kind.name: kind for kind in FLOATS}


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = Settings(read_json(index), index).get("weight_map", dict).values()
    if not all(isinstance(name, str) and name == Path(name).name and "\0" not in name for name in names):
        raise InputError(f"{index} names a file outside its folder.")
    return [folder / name for name in sorted(set(names))]


def read_tensors(path: Path) -> dict[str, Tensor]:
    with map_file(path) as data:
        length, size = int.from_bytes(data[:8], "little"), len(data)
        if data[8:9] != b"{" or length > MAX_JSON_BYTES:
            raise foreign(path, data[:64], _EXPECTED)
        if 8 + length > size:
            raise truncated(path)
        header = parse_json(data[8 : 8 + length], path, _EXPECTED)
    header.pop("__metadata__", None)
    return {name: _tensor(path, name, entry, 8 + length, size) for name, entry in header.items()}


def _tensor(path: Path, name: str, entry: Any, start: int, size: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype)} if dtype not in _TYPES:
            raise InputError(f"{path}: {name!r} is {dtype!r}. numoe reads F32, F16 and BF16 safetensors.")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(end)]} if (
            all(type(n) is int and n > 0 for n in shape)
            and (len(shape) != 3 or shape[0] <= LIMITS["experts"])
            and 0 <= first == end - _TYPES[dtype].bytes_for(math.prod(shape))
        ):
            if start + end > size:
                raise truncated(path)
            return Tensor.contiguous(tuple(shape), _TYPES[dtype], Extent(path, start + first))
    raise InputError(f"{path} is damaged: the entry of {name!r} makes no sense. Download it again.")
