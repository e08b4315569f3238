"""Where a remote worker finds a checkpoint: in its model folder, or in its cache of what orchestrators have sent.

Either way, every byte that it will load is compared with the digests in the orchestrator's manifest. A range is a range
of one of the checkpoint's files, and has a digest of its own.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from numoe.checkpoint.byte_ranges import ByteRange, digests_of
from numoe.errors import InputError
from numoe.platform.files import grow_sparse
from numoe.v1 import worker_pb2 as pb
from numoe_worker.server.disk_cache import DiskCache

_MAX_FILE_BYTES = 1 << 42
_PLAIN_NAME = re.compile(rb"[^./][^/]{0,254}")
_FINGERPRINT = re.compile(r"[0-9a-f]{64}")


class _CopyVersion(NamedTuple):
    """Identifies a copy's contents. Any write changes it, because no program can set a file's change time back."""

    manifest: bytes
    files: list[tuple[int, int]]  # Each file's inode and change time.


class Store:
    def __init__(self, models: Path | None, cache: DiskCache) -> None:
        self._models = models
        self._cache = cache
        self._verified: _CopyVersion | None = None  # The last copy that was found whole.

    def missing(self, manifest: pb.Manifest) -> list[int]:
        """Reads the worker's copy, and returns the indices of the ranges that must be sent to it."""
        is_own_copy = self._own_copy(manifest) is not None
        folder = self._folder_of(manifest)
        version = _version_of(folder, manifest)
        missing = _absent_or_different(folder, manifest)
        if not missing:
            self._verified = version
            return []
        if is_own_copy:
            byte_range = manifest.ranges[missing[0]]
            raise InputError(
                f"Its {manifest.name} is damaged, or is another checkpoint than the orchestrator's: {byte_range.file} "
                f"differs within {byte_range.size} bytes from byte {byte_range.offset}. Replace or remove it."
            )
        self._verified = None
        if self._cache.make_room(sum(manifest.ranges[index].size for index in missing)):
            return missing
        self._cache.start_again(sum(byte_range.size for byte_range in manifest.ranges))
        return list(range(len(manifest.ranges)))

    def verified_path(self, manifest: pb.Manifest) -> Path:
        """Returns the checkpoint's path. The copy is read again only if it has changed since it was found whole."""
        folder = self._folder_of(manifest)
        is_verified = self._verified == _version_of(folder, manifest)
        if not is_verified and self.missing(manifest):
            raise InputError("This worker lacks ranges of the checkpoint.")
        return folder if manifest.is_folder else folder / manifest.name

    def receive(self, manifest: pb.Manifest, indices: Sequence[int], chunks: Iterator[bytes]) -> None:
        """Writes some ranges to the cache. The chunks are those ranges' bytes, in order, and none spans two ranges."""
        _check_manifest(manifest)
        if not all(0 <= index < len(manifest.ranges) for index in indices):
            raise InputError("The checkpoint's manifest has no such range.")
        folder = self._cache.folder_for(manifest.fingerprint)
        ranges = [manifest.ranges[index] for index in indices]
        with self._cache.writing(sum(byte_range.size for byte_range in ranges)):
            for name, size in manifest.files.items():
                _create_sparse_file(folder / name, size)
            for byte_range in ranges:
                _write_range(folder, byte_range, chunks)

    def _own_copy(self, manifest: pb.Manifest) -> Path | None:
        """Returns the checkpoint's path in the worker's model folder, if it is there."""
        _check_manifest(manifest)
        if self._models is None:
            return None
        path = self._models / manifest.name
        return path if path.exists() else None

    def _folder_of(self, manifest: pb.Manifest) -> Path:
        """Returns the folder that has the manifest's files."""
        own_copy = self._own_copy(manifest)
        if own_copy is None:
            return self._cache.folder_for(manifest.fingerprint)
        return own_copy if manifest.is_folder else own_copy.parent


def _version_of(folder: Path, manifest: pb.Manifest) -> _CopyVersion:
    files = []
    for name in sorted(manifest.files):
        path = folder / name
        if path.exists():
            status = path.stat()
            files.append((status.st_ino, status.st_ctime_ns))
    return _CopyVersion(manifest.SerializeToString(deterministic=True), files)


def _absent_or_different(folder: Path, manifest: pb.Manifest) -> list[int]:
    present_files = {name for name, size in manifest.files.items() if _is_file_of_size(folder / name, size)}
    present_ranges = {}
    for index, byte_range in enumerate(manifest.ranges):
        if byte_range.file in present_files:
            present_ranges[index] = ByteRange(folder / byte_range.file, byte_range.offset, byte_range.size)
    digests = dict(zip(present_ranges, digests_of(present_ranges.values()), strict=True))
    return [index for index, byte_range in enumerate(manifest.ranges) if digests.get(index) != byte_range.digest]


def _is_file_of_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _create_sparse_file(path: Path, size: int) -> None:
    """A file that is there already keeps its contents."""
    path.touch(mode=0o600)
    with open(path, "r+b") as file:
        grow_sparse(file, size)


def _write_range(folder: Path, byte_range: pb.ByteRange, chunks: Iterator[bytes]) -> None:
    digest = hashlib.sha256()
    remaining = byte_range.size
    with open(folder / byte_range.file, "r+b") as file:
        file.seek(byte_range.offset)
        while remaining > 0:
            chunk = next(chunks, b"")
            if not 0 < len(chunk) <= remaining:
                raise InputError("The checkpoint's ranges did not come as its manifest says.")
            file.write(chunk)
            digest.update(chunk)
            remaining -= len(chunk)
    if digest.digest() != byte_range.digest:
        raise InputError(f"A range of {byte_range.file} came damaged, or that file changed while it was sent.")


def _check_manifest(manifest: pb.Manifest) -> None:
    """Refuses a manifest that could lead out of a folder or out of a file."""
    if any(size > _MAX_FILE_BYTES for size in manifest.files.values()):
        raise InputError(f"The checkpoint's manifest has a file of more than {_MAX_FILE_BYTES >> 40} TiB.")
    names_are_plain = all(_is_plain_name(name) for name in (manifest.name, *manifest.files))
    ranges_fit = all(
        byte_range.offset + byte_range.size <= manifest.files.get(byte_range.file, -1) for byte_range in manifest.ranges
    )
    if not (names_are_plain and ranges_fit and _FINGERPRINT.fullmatch(manifest.fingerprint)):
        raise InputError("The checkpoint's manifest has a name that is not a plain one, or a range outside its file.")


def _is_plain_name(name: str) -> bool:
    if PureWindowsPath(name).name != name:  # On Windows, a backslash or a drive also leads out of a folder.
        return False
    return name.isprintable() and _PLAIN_NAME.fullmatch(name.encode()) is not None
