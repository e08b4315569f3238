"""Opens an encoder, from an mmproj file or from the folder of its language model. It reads no weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import read_json
from numoe.checkpoint.gguf_file import Array, read_header
from numoe.checkpoint.settings import Settings, unsupported
from numoe.checkpoint.stamps import stamp_of
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import NATIVE
from numoe.errors import InputError
from numoe.limits import MAX_STEP_ROWS
from numoe.models.model import LanguageModel
from numoe.models.reading.folder import held_type
from numoe.models.vision import gemma4v, idefics3, qwen3vl
from numoe.models.vision.encoder import COLOURS, PATCH_KERNEL, POSITIONS, Encoder, Sizes

_KINDS: tuple[type[Encoder], ...] = (idefics3.ENCODER, qwen3vl.ENCODER, gemma4v.ENCODER)
_AUDIO_PREFIXES = ("a.", "mm.a.")
_NUMBER = re.compile(r"(?<=\.)\d{1,4}(?=\.)")
_BOUNDS = {"hidden": 8192, "blocks": 256, "heads": 128, "patch": 64, "merge": 8}
_MAX_HEAD_SIZE = 256
_MAX_SIDE = 4096
_MAX_FEED_FORWARD = 1 << 16


def has_own_encoder(model: LanguageModel) -> bool:
    path = model.checkpoint.path
    return path.is_dir() and bool(model.checkpoint.skipped) and "vision_config" in read_json(path / "config.json")


def open_encoder(path: Path, model: LanguageModel, quantize: str, most_rows: int) -> Encoder:
    """A picture gets at most `most_rows` rows, if the encoder takes pictures of any size."""
    if path.is_dir() and path.resolve() != model.checkpoint.path.resolve():
        raise InputError(f"{path} is a folder. An image encoder is an mmproj file, or lies in its own model's folder.")
    kind, sizes, checkpoint = _read_folder(model.checkpoint) if path.is_dir() else _read_mmproj(path)
    if model.architecture not in kind.architectures:
        raise InputError(
            f"{path} encodes images for {' or '.join(kind.architectures)}, and not for {model.architecture}."
        )
    if kind.has_axes and len(model.rope_sections) < 3:
        raise InputError(f"{model.checkpoint.path} does not say the sections of its rope, which images need.")
    _check_sizes(sizes, model, path)

    tensors = dict(checkpoint.tensors)
    kind.arrange(sizes, tensors)
    held = {name: _as_held(name, tensor, quantize) for name, tensor in tensors.items()}
    sizes = replace(sizes, most_rows=min(sizes.most_rows, most_rows, MAX_STEP_ROWS // sizes.merge**2))
    encoder = kind(replace(checkpoint, tensors=held), sizes, model.embedding.hidden)
    _check_tensors(encoder)
    return encoder


def _read_folder(stored: Checkpoint) -> tuple[type[Encoder], Sizes, Checkpoint]:
    folder = stored.path
    config = Settings(read_json(folder / "config.json"), folder / "config.json")
    model_type = config.get("model_type", str)
    kind = next((kind for kind in _KINDS if model_type in kind.model_types), None)
    if kind is None:
        raise unsupported(folder, f"the image encoder of {model_type!r:.60}")
    processor = _processor_of(folder)
    sizes = _with_colours(kind.from_config(config, processor), processor)
    tensors = {}
    for name, tensor in stored.skipped.items():
        if re.search("vision|visual|connector", name):
            tensors[_gguf_name(name.removeprefix("model."), kind.folder_names)] = tensor
    return kind, sizes, Checkpoint(folder, tensors, stamps=stored.stamps)


def _processor_of(folder: Path) -> Settings:
    values: dict[str, Any] = {}
    source = folder / "preprocessor_config.json"  # Errors name this file.
    if source.exists():
        values |= read_json(source)
    newer = folder / "processor_config.json"
    section = Settings(read_json(newer), newer).get("image_processor", dict, {}) if newer.exists() else {}
    if section:
        values |= section
        source = newer
    return Settings(values, source)


def _gguf_name(name: str, names: Mapping[str, str]) -> str:
    """A name with no counterpart stays as it is, for the check of shapes to report."""
    if name in names:
        return names[name]
    stem, _, ending = name.rpartition(".")
    gguf_stem = names.get(_NUMBER.sub("{}", stem))
    return f"{gguf_stem.format(*_NUMBER.findall(stem))}.{ending}" if gguf_stem else name


def _read_mmproj(path: Path) -> tuple[type[Encoder], Sizes, Checkpoint]:
    header = read_header(path)
    keys = Settings(header.metadata, path, "clip.vision.")
    name = keys.optional("projector_type", str) or keys.unprefixed().optional("clip.projector_type", str)
    if name is None:
        raise InputError(f"{path} is not an image encoder. The name of such a file usually starts with mmproj.")
    kind = next((kind for kind in _KINDS if kind.name == name), None)
    if kind is None:
        known = ", ".join(kind.name for kind in _KINDS)
        raise InputError(f"{path} has the projector {name!r:.60}, which numoe does not run. It runs {known}.")
    usual = Sizes(
        hidden=keys.get("embedding_length", int),
        blocks=keys.get("block_count", int),
        heads=keys.get("attention.head_count", int),
        patch=keys.get("patch_size", int),
        merge=1,
        epsilon=keys.get("attention.layer_norm_epsilon", float),
    )
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(_AUDIO_PREFIXES)}
    return (
        kind,
        _with_colours(kind.from_metadata(keys, usual), keys),
        Checkpoint(path, tensors, stamps=(stamp_of(path),)),
    )


def _with_colours(sizes: Sizes, keys: Settings) -> Sizes:
    def of_each_colour(key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        given = keys.unchecked(key) or default
        if isinstance(given, Array):
            given = list(given.numbers())
        values = tuple(given) if isinstance(given, list | tuple) else ()
        if len(values) != COLOURS or not all(type(value) in (int, float) and 0 <= value <= 255 for value in values):
            raise InputError(f"{keys.where}: {key} should be three numbers from 0 to 255.")
        return values

    return replace(
        sizes, mean=of_each_colour("image_mean", sizes.mean), deviation=of_each_colour("image_std", sizes.deviation)
    )


def _check_sizes(sizes: Sizes, model: LanguageModel, path: Path) -> None:
    for name, bound in _BOUNDS.items():
        if not 1 <= getattr(sizes, name) <= bound:
            raise InputError(f"{path}: the encoder's {name} is {getattr(sizes, name)}, but must be from 1 to {bound}.")
    head_size, rest = divmod(sizes.hidden, sizes.heads)
    are_sound = (
        not rest and head_size % 4 == 0 and head_size <= _MAX_HEAD_SIZE,
        0 <= sizes.longest_side <= _MAX_SIDE and sizes.least_rows >= 0 and sizes.most_rows >= 0,
        0 < sizes.epsilon < 1 and all(sizes.deviation),
        list(sizes.deepstack) == sorted(set(sizes.deepstack).intersection(range(sizes.blocks))),
        len(sizes.deepstack) <= model.layers,
    )
    if not all(are_sound):
        raise InputError(f"{path}: the image encoder's settings do not fit together. Download the file again.")


def _as_held(name: str, tensor: Tensor, quantize: str) -> Tensor:
    """Rounding the pixels, or the tables that are not multiplied, would gain nothing."""
    rounding = "none" if quantize == "none" or name in (PATCH_KERNEL, POSITIONS) else "q8_0"
    return replace(tensor, held_as=held_type(name, tensor, rounding))


def _check_tensors(encoder: Encoder) -> None:
    path = encoder.checkpoint.path
    tensors = encoder.checkpoint.tensors
    expected = encoder.shapes()
    for name in expected.keys() - tensors.keys():
        raise InputError(f"{path} lacks the image encoder's tensor {name}. Download or convert it again.")
    for name, tensor in tensors.items():
        if name not in expected or tensor.type.number not in NATIVE:
            raise unsupported(path, f"the tensor {name!r:.200} of type {tensor.type.name}")
        if tensor.shape != expected[name] or not math.prod(tensor.shape) > 0 or tensor.columns > _MAX_FEED_FORWARD:
            raise InputError(
                f"{path}: {name} has the shape {tensor.shape}, but needs {expected[name]}. Is it this model's encoder?"
            )
    if not 1 <= encoder.most_patches <= MAX_STEP_ROWS:
        raise InputError(f"{path}: a picture has {encoder.most_patches} patches, and the limit is {MAX_STEP_ROWS}.")
