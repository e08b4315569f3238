"""A model in GGUF."""

from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.changes import Changes
from numoe.checkpoint.gguf_file import Array
from numoe.checkpoint.gguf_splits import read_splits, splits_of
from numoe.checkpoint.scales import with_gguf_scales
from numoe.checkpoint.settings import Settings, whole_numbers
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import F32, INTEGERS, NATIVE, Q8_0
from numoe.errors import InputError
from numoe.models.families.registry import find_family
from numoe.models.hyperparameters import GgufHyperparameters
from numoe.models.model import CLASSIFIER, LanguageModel
from numoe.models.reading.adapters import with_adapter
from numoe.models.reading.assembly import assemble, check_tensors, may_hold_integers, stays_float32
from numoe.models.reading.gguf_keys import refuse_unread_keys
from numoe.models.reading.overrides import overridden_metadata
from numoe.models.reading.predictor import assemble_predictor, has_only_a_predictor, with_predictor

_VISION_PREFIXES = ("v.", "mm.")
_OTHER_FILES = {"adapter": "an adapter", "imatrix": "an importance matrix", "mmproj": "a vision projector"}


def read_gguf(path: Path, changes: Changes) -> LanguageModel:
    header = read_splits(path)
    architecture = _architecture(Settings(header.metadata, path))
    family = find_family(architecture, path)

    tensors = {}
    skipped = {}
    for name, tensor in with_gguf_scales(header.tensors, path, family.own_scales).items():
        if name.startswith(_VISION_PREFIXES) or name == CLASSIFIER:
            skipped[name] = tensor
        else:
            tensors[name] = _with_held_type(name, tensor, path)
    if "token_embd.weight" not in tensors:
        raise InputError(f"{path} lacks the tensor token_embd.weight. It may hold only a vocabulary.")
    for adapter in changes.adapters:
        tensors = with_adapter(tensors, adapter, architecture)

    metadata = overridden_metadata(header.metadata, changes.metadata, architecture, path)
    keys = Settings(metadata, path, f"{architecture}.")
    settings = GgufHyperparameters(keys, tensors, family.adjacent_rope_in_gguf)
    stored = Checkpoint(splits_of(path)[0], tensors, skipped)
    if has_only_a_predictor(settings, stored):
        return assemble_predictor(family, settings, stored)
    model = assemble(family, settings, stored)
    refuse_unread_keys(keys.unread(), metadata, architecture, path)
    check_tensors(model)
    sections = keys.unchecked("rope.dimension_sections")
    if isinstance(sections, Array):
        model = replace(model, rope_sections=whole_numbers(sections.numbers()))
    return with_predictor(model, family, settings, stored)


def _architecture(general: Settings) -> str:
    architecture = general.get("general.architecture", str)
    file_type = general.get("general.type", str, "model")
    if architecture == "clip" and file_type not in _OTHER_FILES:
        file_type = "mmproj"
    if file_type in _OTHER_FILES:
        raise InputError(f"{general.where} is {_OTHER_FILES[file_type]}, not a model. Give the model's own GGUF file.")
    return architecture


def _with_held_type(name: str, tensor: Tensor, path: Path) -> Tensor:
    if tensor.type in INTEGERS and not may_hold_integers(name):
        raise InputError(f"{path}: {name!r:.200} has weight type {tensor.type.name}, which numoe cannot decode.")
    if stays_float32(name, tensor):
        return replace(tensor, held_as=F32)
    if tensor.type.number not in NATIVE:
        return replace(tensor, held_as=Q8_0)
    return tensor
