"""A model in GGUF."""

from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.changes import Changes
from numoe.checkpoint.gguf_splits import read_splits, splits_of
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import F32, NATIVE, Q8_0
from numoe.errors import InputError
from numoe.models.families.registry import find_family
from numoe.models.hyperparameters import GgufHyperparameters
from numoe.models.model import LanguageModel
from numoe.models.reading.adapters import with_adapter
from numoe.models.reading.assembly import assemble, check_tensors, stays_float32
from numoe.models.reading.gguf_keys import refuse_unread_keys
from numoe.models.reading.overrides import overridden_metadata

_VISION_PREFIXES = ("v.", "mm.")
_OTHER_FILES = {"adapter": "an adapter", "imatrix": "an importance matrix", "mmproj": "a vision projector"}


def read_gguf(path: Path, changes: Changes) -> LanguageModel:
    header = read_splits(path)
    architecture = _architecture(Settings(header.metadata, path))
    family = find_family(architecture, path)

    tensors = {}
    skipped = {}
    for name, tensor in header.tensors.items():
        if name.startswith(_VISION_PREFIXES):
            skipped[name] = tensor
        else:
            tensors[name] = _with_held_type(name, tensor)
    if "token_embd.weight" not in tensors:
        raise InputError(f"{path} lacks the tensor token_embd.weight. It may hold only a vocabulary.")
    for adapter in changes.adapters:
        tensors = with_adapter(tensors, adapter, architecture)

    metadata = overridden_metadata(header.metadata, changes.metadata, architecture, path)
    keys = Settings(metadata, path, f"{architecture}.")
    settings = GgufHyperparameters(keys, tensors, family.adjacent_rope_in_gguf)
    model = assemble(family, settings, Checkpoint(splits_of(path)[0], tensors, skipped))
    refuse_unread_keys(keys.unread(), metadata, architecture, path)
    check_tensors(model)
    return model


def _architecture(general: Settings) -> str:
    architecture = general.get("general.architecture", str)
    file_type = general.get("general.type", str, "model")
    if architecture == "clip" and file_type not in _OTHER_FILES:
        file_type = "mmproj"
    if file_type in _OTHER_FILES:
        raise InputError(f"{general.where} is {_OTHER_FILES[file_type]}, not a model. Give the model's own GGUF file.")
    return architecture


def _with_held_type(name: str, tensor: Tensor) -> Tensor:
    if stays_float32(name, tensor):
        return replace(tensor, held_as=F32)
    if tensor.type.number not in NATIVE:
        return replace(tensor, held_as=Q8_0)
    return tensor
