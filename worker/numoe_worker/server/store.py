"""Where a remote worker finds a checkpoint: in its model folder, or in its cache of what orchestrators have sent.

Either way, every byte that it will load is compared with the orchestrator's digests.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from numoe.checkpoint.pieces import Piece, digests_of
from numoe.errors import InputError
from numoe.v1 import worker_pb2 as pb
from numoe_worker.server.disk_cache import DiskCache

_MOST_FILE_BYTES = 1 << 42


class Store:
    def __init__(self, models: Path | None, cache: DiskCache) -> None:
        self._models, self._cache = models, cache
        self._verified: object = None  # This is the state of the last copy that was found whole.

    def missing(self, manifest: pb.Manifest) -> list[int]:
        """Reads the worker's copy, and says which pieces are absent or differ."""
        own = self._own_copy(manifest)
        folder = self._folder(manifest)
        state = _state_of(folder, manifest)
        lacking = _differing(folder, manifest)
        if own and lacking:
            piece = manifest.pieces[lacking[0]]
            raise InputError(
                f"Its {manifest.name} is damaged, or is another checkpoint than the orchestrator's: {piece.file} "
                f"differs within {piece.size} bytes from byte {piece.offset}. Replace or remove it."
            )
        self._verified = None if lacking else state
        if lacking and not self._cache.make_room(sum(manifest.pieces[index].size for index in lacking)):
            self._cache.start_again(sum(piece.size for piece in manifest.pieces))
            return list(range(len(manifest.pieces)))
        return lacking

    def verified_path(self, manifest: pb.Manifest) -> Path:
        """The copy is read again only if it has been touched since it was found whole."""
        folder = self._folder(manifest)
        if self._verified != _state_of(folder, manifest) and self.missing(manifest):
            raise InputError("This worker lacks pieces of the checkpoint.")
        return folder if manifest.is_folder else folder / manifest.name

    def receive(self, manifest: pb.Manifest, indices: Sequence[int], chunks: Iterator[bytes]) -> None:
        """The chunks are those pieces' bytes, in order. None spans two pieces."""
        _check(manifest)
        if not all(0 <= index < len(manifest.pieces) for index in indices):
            raise InputError("The checkpoint's manifest has no such piece.")
        folder = self._cache.folder_for(manifest.fingerprint)
        wanted = [manifest.pieces[index] for index in indices]
        with self._cache.writing(sum(piece.size for piece in wanted)):
            for name, size in manifest.files.items():
                (folder / name).touch(mode=0o600)
                with open(folder / name, "r+b") as file:
                    file.truncate(size)
            for piece in wanted:
                _write(folder, piece, chunks)

    def _own_copy(self, manifest: pb.Manifest) -> Path | None:
        _check(manifest)
        return self._models / manifest.name if self._models and (self._models / manifest.name).exists() else None

    def _folder(self, manifest: pb.Manifest) -> Path:
        """The one that has the manifest's files."""
        if own := self._own_copy(manifest):
            return own if manifest.is_folder else own.parent
        return self._cache.folder_for(manifest.fingerprint)


def _state_of(folder: Path, manifest: pb.Manifest) -> object:
    """It differs once a file has been written or replaced. No program can set a file's change time back."""
    statuses = [path.stat() for name in sorted(manifest.files) if (path := folder / name).exists()]
    return manifest.SerializeToString(deterministic=True), [(each.st_ino, each.st_ctime_ns) for each in statuses]


def _differing(folder: Path, manifest: pb.Manifest) -> list[int]:
    present = {
        name
        for name, size in manifest.files.items()
        if (folder / name).is_file() and (folder / name).stat().st_size == size
    }
    held = {
        index: Piece(folder / piece.file, piece.offset, piece.size)
        for index, piece in enumerate(manifest.pieces)
        if piece.file in present
    }
    digests = dict(zip(held, digests_of(held.values()), strict=True))
    return [index for index, piece in enumerate(manifest.pieces) if digests.get(index) != piece.digest]


def _write(folder: Path, piece: pb.Piece, chunks: Iterator[bytes]) -> None:
    digest = hashlib.sha256()
    with open(folder / piece.file, "r+b") as file:
        file.seek(piece.offset)
        while (left := piece.offset + piece.size - file.tell()) > 0:
            if not 0 < len(chunk := next(chunks, b"")) <= left:
                raise InputError("The checkpoint's pieces did not come as its manifest says.")
            file.write(chunk)
            digest.update(chunk)
    if digest.digest() != piece.digest:
        raise InputError(f"A piece of {piece.file} came damaged, or that file changed while it was sent.")


def _check(manifest: pb.Manifest) -> None:
    """No name may lead out of a folder."""
    names = (manifest.name, *manifest.files)
    names_hold = all(re.fullmatch(rb"[^./][^/]{0,254}", name.encode()) and name.isprintable() for name in names)
    pieces_hold = all(p.offset + p.size <= manifest.files.get(p.file, -1) for p in manifest.pieces)
    if max(manifest.files.values(), default=0) > _MOST_FILE_BYTES:
        raise InputError(f"The checkpoint's manifest has a file of more than {_MOST_FILE_BYTES >> 40} TiB.")
    if not (names_hold and pieces_hold and re.fullmatch(r"[0-9a-f]{64}", manifest.fingerprint)):
        raise InputError("The checkpoint's manifest has a name that is not a plain one, or a piece outside its file.")
