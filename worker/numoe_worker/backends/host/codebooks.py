"""The codebooks of the IQ1, IQ2 and IQ3 types, which the gguf package has."""

from functools import cache
from importlib import import_module
from typing import Any

from numoe.checkpoint.weight_types import CODED, WeightType
from numoe_native import ffi, lib


def codebook(kind: WeightType) -> Any:
    """Returns four or eight float32 values for each entry."""
    decoder = getattr(import_module("gguf.quants"), kind.name)
    decoder.init_grid()
    return decoder.grid.astype("float32").ravel()


@cache
def give_to_kernels(kind: WeightType) -> None:
    if kind in CODED:
        values = codebook(kind).astype("int8")
        lib.nm_set_codebook(kind.number, ffi.from_buffer("int8_t[]", values), len(values))
