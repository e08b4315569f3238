"""Where a remote worker finds a checkpoint: in its model folder, or in its cache of what orchestrators have sent.

cache/FINGERPRINT/NAME...    sparse copies of the checkpoint's files
cache/FINGERPRINT/.pieces    a line for each piece that they have
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from numoe.checkpoint import open_checkpoint
from numoe.checkpoint.pieces import fingerprint
from numoe.errors import InputError
from numoe.v1 import worker_pb2 as pb

_MOST_FILE_BYTES = 1 << 42


class Store:
    def __init__(self, models: Path | None, cache: Path) -> None:
        self._models, self._cache = models, cache

    def path_of(self, manifest: pb.Manifest) -> Path:
        if own := self._own_copy(manifest):
            return own
        return self._folder(manifest) / ("" if manifest.is_folder else manifest.name)

    def missing(self, manifest: pb.Manifest) -> list[int]:
        """Which of its pieces the worker lacks."""
        if own := self._own_copy(manifest):
            if fingerprint(open_checkpoint(own)) != manifest.fingerprint:
                raise InputError(
                    f"Its {manifest.name} is another checkpoint than the orchestrator's. Replace or remove it."
                )
            return []
        folder = self._folder(manifest)
        held = set((folder / ".pieces").read_text().splitlines()) if _is_whole(folder, manifest) else set()
        return [index for index, piece in enumerate(manifest.pieces) if _line(piece) not in held]

    def receive(self, manifest: pb.Manifest, indices: Sequence[int], chunks: Iterator[bytes]) -> None:
        """The chunks are those pieces' bytes, in order. None spans two pieces."""
        if not all(0 <= index < len(manifest.pieces) for index in indices):
            raise InputError("The checkpoint's manifest has no such piece.")
        folder, wanted = self._folder(manifest), [manifest.pieces[index] for index in indices]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if (size := sum(piece.size for piece in wanted)) > shutil.disk_usage(folder).free:
                raise InputError(
                    f"Its cache, {self._cache}, has no room for {size >> 20} MiB. Give it another with --cache."
                )
            _make_files(folder, manifest)
            for piece in wanted:
                _write(folder, piece, chunks)
        except OSError as error:
            raise InputError(f"It cannot write to its cache, {self._cache}: {error.strerror}.") from None

    def _own_copy(self, manifest: pb.Manifest) -> Path | None:
        _check(manifest)
        return self._models / manifest.name if self._models and (self._models / manifest.name).exists() else None

    def _folder(self, manifest: pb.Manifest) -> Path:
        _check(manifest)
        return self._cache / manifest.fingerprint


def _is_whole(folder: Path, manifest: pb.Manifest) -> bool:
    """If a file has been deleted, the list of pieces is no longer true."""
    return all((folder / name).exists() for name in (".pieces", *manifest.files))


def _make_files(folder: Path, manifest: pb.Manifest) -> None:
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The workers of one machine share a cache.
        if not _is_whole(folder, manifest):
            (folder / ".pieces").write_text("")
        for name, size in manifest.files.items():
            with open(folder / name, "ab") as file:
                file.truncate(max(size, file.tell()))


def _write(folder: Path, piece: pb.Piece, chunks: Iterator[bytes]) -> None:
    with open(folder / piece.file, "r+b") as file:
        file.seek(piece.offset)
        while (left := piece.offset + piece.size - file.tell()) > 0:
            if not 0 < len(chunk := next(chunks, b"")) <= left:
                raise InputError("The checkpoint's pieces did not come as its manifest says.")
            file.write(chunk)
        file.flush()
        os.fdatasync(file.fileno())
    with open(folder / ".pieces", "a") as log:
        log.write(f"{_line(piece)}\n")


def _line(piece: pb.Piece) -> str:
    return f"{piece.offset} {piece.size} {piece.file}"


def _check(manifest: pb.Manifest) -> None:
    """No name may lead out of a folder."""
    names = (manifest.name, *manifest.files)
    names_hold = all(re.fullmatch(rb"[^./][^/]{0,254}", name.encode()) and name.isprintable() for name in names)
    pieces_hold = all(p.offset + p.size <= manifest.files.get(p.file, -1) for p in manifest.pieces)
    if max(manifest.files.values(), default=0) > _MOST_FILE_BYTES:
        raise InputError(f"The checkpoint's manifest has a file of more than {_MOST_FILE_BYTES >> 40} TiB.")
    if not (names_hold and pieces_hold and re.fullmatch(r"[0-9a-f]{64}", manifest.fingerprint)):
        raise InputError("The checkpoint's manifest has a name that is not a plain one, or a piece outside its file.")
