"""Where the tensors of a folder's safetensors files lie. The safetensors package hides the offsets."""

import math
from pathlib import Path
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.files import MAX_JSON_BYTES, check_matrices, foreign, map_file, parse_json, read_json, truncated
from numoe.checkpoint.model import Extent, Tensor
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.weight_types import FLOATS, WeightType
from numoe.errors import InputError

_EXPECTED = "a safetensors file"
_OTHER_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "I16": 2, "I32": 4, "I64": 8, "F64": 8}
_TYPES = {kind.name: kind for kind in (*FLOATS, *(WeightType(n, -1, 1, size) for n, size in _OTHER_BYTES.items()))}


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = Settings(read_json(index), index).get("weight_map", dict).values()
    if not all(isinstance(name, str) and name == Path(name).name and "\0" not in name for name in names):
        raise InputError(f"{index} names a file outside its folder.")
    return [folder / name for name in sorted(set(names))]


def read_weights(folder: Path, fp8_block: tuple[int, int]) -> dict[str, Tensor]:
    """Codes are joined with their scales."""
    tensors = {name: tensor for file in weight_files(folder) for name, tensor in read_tensors(file).items()}
    for name, codes in list(tensors.items()):
        stem = name.removesuffix("_blocks")
        if codes.type.name == "F8_E4M3" and (scales := tensors.pop(f"{name}_scale_inv", None)):
            blocks = (-(-size // block) for size, block in zip(codes.shape[-2:], fp8_block, strict=False))
            scales = scales if len(scales.shape) > 1 else scales.as_matrix()
            fits = scales.type in FLOATS and scales.shape == (*codes.shape[:-2], *blocks) and len(codes.shape) < 4
            tensors[name] = recipes.from_fp8(codes, scales, fp8_block)
        elif codes.type.name == "U8" and stem != name and (scales := tensors.pop(f"{stem}_scales", None)):
            fits = scales.type == codes.type and len(scales.shape) == 3 and codes.shape == (*scales.shape, 16)
            tensors[stem] = recipes.from_mxfp4(tensors.pop(name), scales) if fits else codes
        else:
            continue
        if not fits:
            raise InputError(f"{folder}: the scales of {name!r:.200} do not fit it.")
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    with map_file(path) as data:
        length, size = int.from_bytes(data[:8], "little"), len(data)
        if data[8:9] != b"{" or length > MAX_JSON_BYTES:
            raise foreign(path, data[:64], _EXPECTED)
        if 8 + length > size:
            raise truncated(path)
        header = parse_json(data[8 : 8 + length], path, _EXPECTED)
    header.pop("__metadata__", None)
    tensors, matrices = {}, 0
    for name, entry in header.items():
        tensors[name] = _tensor(path, name, entry, 8 + length, size)
        check_matrices(matrices := matrices + tensors[name].matrices, path)
    return tensors


def _tensor(path: Path, name: str, entry: Any, start: int, size: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype)} if dtype not in _TYPES:
            raise InputError(f"{path}: {name!r:.200} is {dtype!r:.40}, which numoe cannot read.")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(end)]} if (
            len(shape) <= 8
            and all(type(n) is int and n > 0 for n in shape)
            and 0 <= first == end - _TYPES[dtype].bytes_for(math.prod(shape))
        ):
            if start + end > size:
                raise truncated(path)
            return Tensor.contiguous(tuple(shape) or (1,), _TYPES[dtype], Extent(path, start + first))
    raise InputError(f"{path} is damaged: the entry of {name!r} makes no sense. Download it again.")
