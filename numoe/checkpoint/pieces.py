"""A checkpoint's files in pieces, so that a worker on another host can be given just those that it reads."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from numoe.checkpoint.files import map_file
from numoe.checkpoint.gguf_model import splits_of
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.safetensors_file import weight_files
from numoe.errors import InputError

_SAMPLE_BYTES = 4096
_READ_BYTES = 1 << 20


class Piece(NamedTuple):
    file: Path
    offset: int
    size: int


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return splits_of(path)
    settings = (path / name for name in ("config.json", "model.safetensors.index.json"))
    return [*filter(Path.exists, settings), *weight_files(path)]


def pieces_of(checkpoint: Checkpoint, names: Iterable[str]) -> list[Piece]:
    """Every file's header, and then the tensors."""
    headers = {file: file.stat().st_size for file in files_of(checkpoint.path)}
    every = (*checkpoint.tensors.values(), *checkpoint.skipped.values())
    for extent in (extent for tensor in _stored(every) for extent in tensor.extents):
        headers[extent.path] = min(headers[extent.path], extent.offset)
    pieces = [Piece(file, 0, size) for file, size in headers.items()]
    for tensor in _stored(checkpoint.tensors[name] for name in names):
        size, first = tensor.file_bytes // len(tensor.extents), len(pieces)
        for extent in tensor.extents:
            if len(pieces) > first and (pieces[-1].file, sum(pieces[-1][1:])) == (extent.path, extent.offset):
                pieces[-1] = pieces[-1]._replace(size=pieces[-1].size + size)
            else:
                pieces.append(Piece(extent.path, extent.offset, size))
    return pieces


def _stored(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return dict.fromkeys(stored for tensor in tensors for stored in tensor.stored())


def fingerprint(checkpoint: Checkpoint) -> str:
    """Names a checkpoint by its headers and the start of every tensor. Only its pieces' digests prove it whole."""
    starts = [
        Piece(t.extents[0].path, t.extents[0].offset, min(_SAMPLE_BYTES, t.file_bytes))
        for t in (next(tensor.stored()) for tensor in checkpoint.tensors.values())
    ]
    digest = hashlib.sha256()
    for piece in (*pieces_of(checkpoint, ()), *starts):
        with map_file(piece.file) as data:
            digest.update(data[piece.offset : piece.offset + piece.size])
    return digest.hexdigest()


def digests_of(pieces: Iterable[Piece]) -> list[bytes]:
    """Each piece's SHA-256. They are read on all cores."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as readers:
        return list(readers.map(_digest_of, pieces))


def _digest_of(piece: Piece) -> bytes:
    digest = hashlib.sha256()
    try:
        with open(piece.file, "rb", buffering=0) as file:
            for done in range(0, piece.size, _READ_BYTES):
                digest.update(os.pread(file.fileno(), min(_READ_BYTES, piece.size - done), piece.offset + done))
    except OSError as error:
        raise InputError(f"Cannot read {piece.file}: {error.strerror}.") from None
    return digest.digest()
