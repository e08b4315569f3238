"""An expert profile: how many rows each block has sent to each of its experts.

{"version": 1, "counts": [[block 0's experts], [block 1's], ...]}
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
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
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _read(path: Path) -> Profile:
    text = read_text(path, MAX_BYTES)
    match parse_json(text.encode(), path, "an expert profile"):
        case {"version": int(version), "counts": _} if version > VERSION:
            raise InputError(f"{path} is a profile of version {version}, which needs a later numoe.")
        case {"version": 1, "counts": list(layers)}:
            return tuple(_counts_of(layer, path, block) for block, layer in enumerate(layers))
        case {"version": 1}:
            reason = 'its "counts" must be a list, with a list for each block'
        case {"version": version}:
            reason = f'its "version" is {json.dumps(version):.40}, and must be the number {VERSION}'
        case _:
            reason = 'it has no "version"'
    raise InputError(f"{path} is not an expert profile: {reason}. Make one with --save-profile.")


def _counts_of(layer: Any, path: Path, block: int) -> tuple[int, ...]:
    if not isinstance(layer, list):
        raise InputError(f"{path} is not an expert profile: block {block} is not a list of counts.")
    for expert, count in enumerate(layer):
        is_whole = type(count) is int or (type(count) is float and count.is_integer())
        if not is_whole or not 0 <= count < 1 << 64:
            raise InputError(
                f"{path} is not an expert profile: expert {expert} of block {block} has {json.dumps(count):.40}. "
                "A count is a whole number of at least 0, with no quotes."
            )
    return tuple(map(int, layer))
