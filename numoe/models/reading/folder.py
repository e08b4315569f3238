"""A model in a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.changes import UNCHANGED, Changes
from numoe.checkpoint.safetensors_file import read_weights
from numoe.checkpoint.scales import with_folder_scales
from numoe.checkpoint.settings import Settings, whole_numbers
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import F32, FLOATS, Q4_0, Q8_0, WeightType
from numoe.errors import InputError
from numoe.graph.weights import NGRAM_TABLE
from numoe.models.families.family import Family
from numoe.models.families.registry import find_family
from numoe.models.hyperparameters import FolderHyperparameters, read_folder_keys
from numoe.models.model import LanguageModel
from numoe.models.reading.assembly import assemble, check_tensors, checked_block, stays_float32
from numoe.models.reading.folder_names import with_gguf_names
from numoe.models.reading.overrides import overridden_config
from numoe.models.reading.predictor import with_predictor

_MAX_SCALE_BLOCK = 65536


def read_folder(folder: Path, quantize: str, changes: Changes) -> LanguageModel:
    if changes.adapters:
        raise InputError(f"{folder} is a folder, but an adapter in GGUF fits only a model in GGUF.")
    if not (folder / "config.json").exists():
        ggufs = sorted(folder.glob("*.gguf"))
        hint = f" Give a file in it, such as {ggufs[0].name}." if ggufs else ""
        raise InputError(f"{folder} has no config.json, so it is not a Hugging Face model folder.{hint}")
    family, settings = read_config(folder / "config.json", changes)
    stored = with_folder_scales(read_weights(folder), folder, _fp8_scale_block(settings.quantization_keys))
    checkpoint = with_gguf_names(stored, folder, family.folder_names, settings.layers)
    settings.has_extra_blocks |= any(".nextn." in name for name in checkpoint.tensors)
    model = assemble(family, settings, checkpoint)
    check_tensors(model)
    sections = settings.rope_keys.optional("mrope_section", list) or ()
    model = replace(model, rope_sections=whole_numbers(sections))
    return _quantized(with_predictor(model, family, settings, checkpoint), quantize)


def _quantized(model: LanguageModel, quantize: str) -> LanguageModel:
    predictor = model.predictor and _quantized(model.predictor, quantize)
    held = {
        name: replace(tensor, held_as=held_type(name, tensor, quantize))
        for name, tensor in model.checkpoint.tensors.items()
    }
    return replace(model, checkpoint=replace(model.checkpoint, tensors=held), predictor=predictor)


def read_config(path: Path, changes: Changes = UNCHANGED) -> tuple[Family, FolderHyperparameters]:
    """Reads a config.json. Building a first block refuses most models that cannot run, without their weights."""
    model_type, config = read_folder_keys(path)
    family = find_family(model_type, path)
    config |= family.usual_config(Settings(config, path))
    keys = Settings(overridden_config(config, changes.metadata, path), path)
    settings = FolderHyperparameters(keys, family.layer_types)
    checked_block(family, settings, layer=0, tensors={})
    return family, settings


def _fp8_scale_block(keys: Settings) -> tuple[int, int] | None:
    match keys.optional("weight_block_size", list):
        case [int(columns), int(inputs)] if 0 < columns <= _MAX_SCALE_BLOCK and 0 < inputs <= _MAX_SCALE_BLOCK:
            return columns, inputs
    return None


def held_type(name: str, tensor: Tensor, quantize: str) -> WeightType:
    if stays_float32(name, tensor):
        return F32
    if name.startswith(NGRAM_TABLE):
        return tensor.type
    if quantize == "none" or tensor.shape[-1] % Q8_0.block_weights or tensor.type not in FLOATS:
        return tensor.type
    # The output layer loses the most to rounding, and the embeddings may be tied to it.
    if quantize == "q4_0" and name.startswith("blk."):
        return Q4_0
    return Q8_0
