"""A GGUF checkpoint, which is one file or several splits."""

import os
import re
from pathlib import Path

from numoe.checkpoint.gguf_file import Header, read_header
from numoe.checkpoint.settings import Settings
from numoe.errors import InputError

_SPLIT_NAME = re.compile(
    r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)",
    re.IGNORECASE,
)


def splits_of(path: Path) -> list[Path]:
    """Returns all of a model's files, whichever of them the user named."""
    match = _SPLIT_NAME.fullmatch(path.name)
    count = int(match["count"]) if match else 0
    if not match or not count:
        return [path]
    names = [f"{match['stem']}-{number:05}-of-{count:05}{match['suffix']}" for number in range(1, count + 1)]
    splits = [path.with_name(name) for name in names]
    for split in splits:
        if not os.path.exists(split):
            raise InputError(f"{split} is missing. A split model needs all {count} files in one folder.")
    return splits


def read_splits(path: Path) -> Header:
    """Returns the first split's metadata, with the tensors of all the splits."""
    splits = splits_of(path)
    headers = [read_header(split) for split in splits]
    count = Settings(headers[0].metadata, path).get("split.count", int, 1)
    if count > len(splits):
        raise InputError(f"{path} is one of {count} splits. Keep their names, like NAME-00001-of-{count:05}.gguf.")

    tensors = {}
    for number, (split, header) in enumerate(zip(splits, headers, strict=True)):
        if Settings(header.metadata, split).get("split.no", int, number) != number:
            raise InputError(f"{split} is another split than its name says. Give the files their names back.")
        tensors.update(header.tensors)
    if len(tensors) < sum(len(header.tensors) for header in headers):
        raise InputError(f"{path}: two splits have the same tensor. They may come from different conversions.")
    return Header(headers[0].metadata, tensors)
