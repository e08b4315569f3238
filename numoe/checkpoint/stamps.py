"""Tells whether a checkpoint's files are still those that were read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from numoe.errors import InputError, UnavailableError


class ModelChangedError(InputError):
    """Loading again cannot help, because the tokenizer and the plan belong to the earlier files."""

    @classmethod
    def for_file(cls, path: Path) -> Self:
        return cls(f"{path} has changed since the model was opened. To run the new file, start the service again.")


class Stamp(NamedTuple):
    """Writing to a file changes this, and so does putting another file in its place."""

    path: Path
    inode: int
    size: int
    modified_ns: int


def stamp_of(path: Path, descriptor: int | None = None) -> Stamp:
    """With a descriptor, the stamp is of the file that is open, wherever that has been moved."""
    try:
        status = os.stat(path if descriptor is None else descriptor)
    except OSError as error:
        raise UnavailableError(f"Cannot read {path}: {error.strerror}.") from None
    return Stamp(path, status.st_ino, status.st_size, status.st_mtime_ns)


def check_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        if stamp_of(stamp.path) != stamp:
            raise ModelChangedError.for_file(stamp.path)


class OpenFiles:
    """Watches files that are mapped. A new file under the old name leaves a mapping as it was, but a write does not."""

    def __init__(self, stamps: Iterable[Stamp]) -> None:
        self._files = {stamp: stamp.path.open("rb", buffering=0) for stamp in stamps}

    def check_unwritten(self) -> None:
        for stamp, file in self._files.items():
            if stamp_of(stamp.path, file.fileno()) != stamp:
                raise ModelChangedError.for_file(stamp.path)
