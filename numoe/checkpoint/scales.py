"""Joins codes with the tensors that hold their scales."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import recipes, recoding
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import F8_E4M3, FLOATS, NVFP4, Q1_0, Q2_0
from numoe.errors import InputError
from numoe.limits import divide_up

# Other engines quantise activations and the KV cache with these. numoe finds such scales as it goes.
_UNUSED_ENDINGS = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
_EXPONENT_TYPES = ("U8", "F8_E8M0")
_PAIRED_TYPES = ("U8", "I8")

_ALL = 1 << 20  # No matrix has more columns or inputs.
_USUAL_FP8_BLOCKS = ((_ALL, _ALL), (1, _ALL), (1, 32), (128, 128))


def with_gguf_scales(stored: Mapping[str, Tensor], path: Path, kept: Collection[str]) -> dict[str, Tensor]:
    """`NAME.scale` has a factor for each matrix. A scale whose name has an ending in `kept` is left to the model."""
    tensors = _without_unused(stored)
    for name, codes in list(tensors.items()):
        if codes.type not in (NVFP4, Q1_0, Q2_0, F8_E4M3):
            continue
        scale_name = name.removesuffix("weight") + "scale"
        factors = None if scale_name.endswith(tuple(kept)) else tensors.pop(scale_name, None)
        if not _are_factors(factors, codes):
            raise _misfit(path, name)
        factor = recoding.factor_from(factors)
        if codes.type == NVFP4:
            tensors[name] = recoding.from_nvfp4(codes, factor)
        elif codes.type == F8_E4M3:
            tensors[name] = recipes.as_q8_0_if_possible(recoding.from_plain_fp8(codes, factor))
        else:
            tensors[name] = recoding.from_few_bits(codes, factor)
    return tensors


def with_folder_scales(stored: Mapping[str, Tensor], folder: Path, block: tuple[int, int] | None) -> dict[str, Tensor]:
    """`block` has the columns and inputs that share a scale of FP8, if the configuration says so."""
    tensors = _without_unused(stored)
    for name, codes in list(tensors.items()):
        stem = name.removesuffix("_blocks").removesuffix("_packed")
        scale_names = [f"{stem}_scale_inv", f"{stem}_scale", f"{stem}_scales", f"{stem.removesuffix('.weight')}.scale"]
        scale_name = next((each for each in scale_names if each in tensors), None)
        if name not in tensors or not scale_name or codes.type.name not in (F8_E4M3.name, *_PAIRED_TYPES):
            continue
        del tensors[name]
        scales = tensors.pop(scale_name)
        if codes.type.name == F8_E4M3.name:
            joined = _fp8(codes, scales, block)
        elif scales.type.name == F8_E4M3.name:
            factors = tensors.pop(f"{stem}_scale_2", None)
            divisors = tensors.pop(f"{stem}_global_scale", None)
            joined = _nvfp4(codes, scales, factors, divisors)
        else:
            joined = _mxfp4(codes, scales)
        if joined is None or stem in tensors:
            raise _misfit(folder, name)
        tensors[stem] = joined
    return tensors


def _fp8(codes: Tensor, scales: Tensor, stated_block: tuple[int, int] | None) -> Tensor | None:
    if len(scales.shape) == 1:
        scales = replace(scales, shape=(scales.shape[0], 1))
    if len(codes.shape) not in (2, 3) or not (scales.type in FLOATS or scales.type.name in _EXPONENT_TYPES):
        return None
    blocks = (stated_block, *_USUAL_FP8_BLOCKS) if stated_block else _USUAL_FP8_BLOCKS
    for block in blocks:
        if scales.shape == (*codes.shape[:-2], *map(divide_up, codes.shape[-2:], block)):
            return recoding.from_fp8(codes, scales, block)
    return None


def _nvfp4(codes: Tensor, scales: Tensor, factors: Tensor | None, divisors: Tensor | None) -> Tensor | None:
    fits = codes.shape == (*scales.shape[:-1], 8 * scales.shape[-1]) and scales.shape[-1] % 2 == 0
    if not fits or len(codes.shape) not in (2, 3) or (factors and divisors):
        return None
    if not _are_factors(factors or divisors, codes):
        return None
    factor = recoding.factor_from(factors or divisors, divides=divisors is not None)
    return recoding.from_paired_nvfp4(codes, scales, factor)


def _mxfp4(codes: Tensor, scales: Tensor) -> Tensor | None:
    shapes = ((*scales.shape, 16), (*scales.shape[:-1], 16 * scales.shape[-1]))
    if scales.type.name not in _EXPONENT_TYPES or len(scales.shape) not in (2, 3) or codes.shape not in shapes:
        return None
    return recoding.from_paired_mxfp4(codes, scales)


def _are_factors(factors: Tensor | None, codes: Tensor) -> bool:
    return factors is None or (factors.type in FLOATS and math.prod(factors.shape) in (1, codes.matrices))


def _without_unused(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED_ENDINGS)}


def _misfit(path: Path, name: str) -> InputError:
    return InputError(f"{path}: the scales of {name!r:.200} do not fit it.")
