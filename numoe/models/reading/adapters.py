"""Merges LoRA adapters into a GGUF model's matrices, as those are loaded.

A merged matrix costs no time in a step, on any backend. Rounding it to its old type would lose most of what the adapter
adds, so a quantised matrix becomes Q8_0, and a matrix of floats becomes float32.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint.changes import Adapter
from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.gguf_file import read_header
from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.tensor import Recipe, Tensor
from numoe.checkpoint.weight_types import F32, FLOATS, Q8_0
from numoe.errors import InputError

_DOWN = ".lora_a"  # This matrix takes a row down to the adapter's rank, and the other takes it up again.
_UP = ".lora_b"
_MAX_CHANGE = 65504  # No 16-bit float is larger.


def with_adapter(tensors: Mapping[str, Tensor], adapter: Adapter, architecture: str) -> dict[str, Tensor]:
    path = Path(adapter.path)
    header = read_header(path)
    keys = Settings(header.metadata, path)
    _check_kind(keys, architecture)
    alpha = keys.get("adapter.lora.alpha", float, 0.0)

    merged = dict(tensors)
    for name in dict.fromkeys(name.removesuffix(_DOWN).removesuffix(_UP) for name in header.tensors):
        down = header.tensors.get(name + _DOWN)
        up = header.tensors.get(name + _UP)
        if not (down and up) or name == "token_embd.weight":
            raise unsupported(path, f"a change to the tensor {name!r:.80}")
        base = tensors.get(name)
        if base is None or not _fits(base, down, up):
            raise InputError(f"{path} was made for another model: its {name!r:.80} does not fit this one.")
        scale = adapter.scale * alpha / down.columns if alpha else adapter.scale
        if scale:
            merged[name] = _merged(base, down, up, scale, path)
    return merged


def _check_kind(keys: Settings, architecture: str) -> None:
    if (keys.optional("general.type", str), keys.optional("adapter.type", str)) != ("adapter", "lora"):
        raise InputError(f"{keys.where} is not a LoRA adapter. llama.cpp's convert_lora_to_gguf.py makes one.")
    made_for = keys.get("general.architecture", str)
    if made_for != architecture:
        raise InputError(f"{keys.where} is an adapter for {made_for!r:.40}, but the model is {architecture}.")
    if keys.unchecked("adapter.alora.invocation_tokens"):
        raise unsupported(keys.where, "an adapter that only some tokens switch on")


def _fits(base: Tensor, down: Tensor, up: Tensor) -> bool:
    if len(base.shape) < 2:
        return False
    *experts, columns, depth = base.shape
    rank = down.columns
    return down.shape == (*experts, rank, depth) and up.shape == (*experts, columns, rank)


def _merged(base: Tensor, down: Tensor, up: Tensor, scale: float, path: Path) -> Tensor:
    def make(index: int, columns: range) -> Any:
        import numpy as np

        with np.errstate(all="ignore"):
            change = scale * (float_columns(up, index, columns) @ float_columns(down, index, range(down.columns)))
        if not np.all(np.abs(change) <= _MAX_CHANGE):  # NaN fails this too.
            raise InputError(f"{path} would change a weight by more than {_MAX_CHANGE}. Check the file and its scale.")
        return float_columns(base, index, columns) + change

    held_as = F32 if base.held_as in FLOATS else Q8_0
    return Tensor(base.shape, F32, held_as, (), Recipe((base, down, up), make))
