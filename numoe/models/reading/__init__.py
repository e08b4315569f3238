"""Opens a model from its checkpoint. It reads settings and the places of tensors, but no weights."""

import os
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.byte_ranges import files_of
from numoe.checkpoint.changes import UNCHANGED, Changes
from numoe.checkpoint.stamps import Stamp, stamp_of
from numoe.models.model import LanguageModel
from numoe.models.reading.folder import read_folder
from numoe.models.reading.gguf import read_gguf


def open_model(path: Path, quantize: str = "none", changes: Changes = UNCHANGED) -> LanguageModel:
    """`path` is a GGUF file or a Hugging Face folder. `quantize` applies to the latter."""
    model = read_folder(path, quantize, changes) if os.path.isdir(path) else read_gguf(path, changes)
    files = files_of(path) + [Path(adapter.path) for adapter in changes.adapters]
    stamps = tuple(stamp_of(file) for file in files)
    return _stamped(model, stamps)


def _stamped(model: LanguageModel, stamps: tuple[Stamp, ...]) -> LanguageModel:
    predictor = model.predictor and _stamped(model.predictor, stamps)
    return replace(model, checkpoint=replace(model.checkpoint, stamps=stamps), predictor=predictor)
