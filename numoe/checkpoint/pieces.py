"""A checkpoint's files in pieces, so that a worker on another host can be given just those that it reads."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from numoe.checkpoint.files import map_file
from numoe.checkpoint.gguf_model import shards_of
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.safetensors_file import weight_files

_SAMPLE_BYTES = 4096


class Piece(NamedTuple):
    file: Path
    offset: int
    size: int


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return shards_of(path)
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
    """Of the headers, and of the start of every tensor. Reading all the weights would take as long as loading."""
    starts = [
        Piece(t.extents[0].path, t.extents[0].offset, min(_SAMPLE_BYTES, t.file_bytes))
        for t in (next(tensor.stored()) for tensor in checkpoint.tensors.values())
    ]
    digest = hashlib.sha256()
    for piece in (*pieces_of(checkpoint, ()), *starts):
        with map_file(piece.file) as data:
            digest.update(data[piece.offset : piece.offset + piece.size])
    return digest.hexdigest()
