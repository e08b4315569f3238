"""An expert profile: how many rows each block has sent to each of its experts.

{"version": 1, "counts": [[block 0's experts], [block 1's], ...]}
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import parse_json
from numoe.errors import InputError
from numoe.models.model import LanguageModel
from numoe_orchestrator.config.text_files import read_text

VERSION = 1
MAX_BYTES = 64 << 20

Profile = tuple[tuple[int, ...], ...]  # The shape is [block][expert].


def load_profile(path: Path, model: LanguageModel) -> Profile:
    counts = _read(path)
    if len(counts) != model.layers or any(len(layer) != model.experts for layer in counts):
        raise InputError(
            f"{path} is the profile of another model. This one has {model.layers} blocks of {model.experts} experts."
        )
    return counts


def check_destination(path: Path) -> None:
    """Refuses a path that holds anything but an empty file or an earlier profile, which may be replaced."""
    if not os.path.isdir(path.parent):
        raise InputError(f"Cannot write {path}: its folder does not exist.")
    if not os.path.exists(path):
        return
    if path.is_file() and path.stat().st_size == 0:
        return
    try:
        _read(path)
    except InputError:
        raise InputError(f"{path} exists, and is not an expert profile. Give another name.") from None


def save_profile(counts: Sequence[Sequence[int]], path: Path) -> None:
    check_destination(path)
    rows = ",\n".join(json.dumps(list(layer)) for layer in counts)
    # A reader never sees half of a profile, since the finished file takes the place of the old one.
    partial = path.with_name(f".numoe-{os.getpid()}.partial")
    try:
        partial.write_text(f'{{"version": {VERSION}, "counts": [\n{rows}\n]}}\n')
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _read(path: Path) -> Profile:
    text = read_text(path, MAX_BYTES)
    match parse_json(text.encode(), path, "an expert profile"):
        case {"version": int(version), "counts": _} if version > VERSION:
            raise InputError(f"{path} is a profile of version {version}, which needs a later numoe.")
        case {"version": 1, "counts": list(layers)} if all(_is_list_of_counts(layer) for layer in layers):
            return tuple(tuple(layer) for layer in layers)
    raise InputError(f"{path} is not an expert profile. Make one with --save-profile.")


def _is_list_of_counts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(count) is int and 0 <= count < 1 << 64 for count in value)
