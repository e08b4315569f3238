"""Reads a checkpoint's header: its configuration, and where each tensor lies. Reads no weights."""

import os
from pathlib import Path

from numoe.checkpoint import gguf_model, huggingface
from numoe.checkpoint.config import Config
from numoe.checkpoint.model import Checkpoint, Extent, Tensor

__all__ = ["Checkpoint", "Config", "Extent", "Tensor", "open_checkpoint"]


def open_checkpoint(path: Path, quantize: str = "none") -> Checkpoint:
    """`path` is a GGUF file or a Hugging Face folder. `quantize` applies to the latter."""
    return huggingface.read(path, quantize) if os.path.isdir(path) else gguf_model.read(path)
