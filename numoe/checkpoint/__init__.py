"""Reads a checkpoint's header: its configuration, and where each tensor lies. Reads no weights."""

import os
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import gguf_model, huggingface
from numoe.checkpoint.config import Config
from numoe.checkpoint.model import Checkpoint, Extent, Tensor
from numoe.checkpoint.pieces import files_of
from numoe.checkpoint.stamps import stamp_of

__all__ = ["Checkpoint", "Config", "Extent", "Tensor", "open_checkpoint"]


def open_checkpoint(path: Path, quantize: str = "none") -> Checkpoint:
    """`path` is a GGUF file or a Hugging Face folder. `quantize` applies to the latter."""
    checkpoint = huggingface.read(path, quantize) if os.path.isdir(path) else gguf_model.read(path)
    return replace(checkpoint, stamps=tuple(map(stamp_of, files_of(path))))
