"""A checkpoint's files as ranges of bytes, so that a worker on another host can be given just those that it reads."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from numoe.checkpoint.files import map_file
from numoe.checkpoint.gguf_splits import splits_of
from numoe.checkpoint.safetensors_file import weight_files
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.errors import InputError
from numoe.platform.processes import allowed_cpus

_SAMPLE_BYTES = 4096
_READ_BYTES = 1 << 20


class ByteRange(NamedTuple):
    file: Path
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return splits_of(path)
    settings = [path / "config.json", path / "model.safetensors.index.json"]
    return [file for file in settings if file.exists()] + weight_files(path)


def ranges_of(checkpoint: Checkpoint, names: Iterable[str]) -> list[ByteRange]:
    """Returns every file's header, and then the named tensors."""
    ranges = _header_ranges(checkpoint)
    for tensor in _stored(checkpoint.tensors[name] for name in names):
        ranges += _tensor_ranges(tensor)
    return ranges


def fingerprint(checkpoint: Checkpoint) -> str:
    """Names a checkpoint by its headers and the start of every tensor. Only its ranges' digests prove it whole."""
    samples = _header_ranges(checkpoint)
    for tensor in checkpoint.tensors.values():
        stored = next(tensor.stored())
        samples.append(ByteRange(*stored.extents[0], min(_SAMPLE_BYTES, stored.file_bytes)))
    digest = hashlib.sha256()
    for sample in samples:
        with map_file(sample.file) as data:
            digest.update(data[sample.offset : sample.end])
    return digest.hexdigest()


def digests_of(ranges: Iterable[ByteRange]) -> list[bytes]:
    """Returns each range's SHA-256. The ranges are read on all cores."""
    with ThreadPoolExecutor(len(allowed_cpus())) as pool:
        return list(pool.map(_digest_of, ranges))


def _header_ranges(checkpoint: Checkpoint) -> list[ByteRange]:
    """A file's header ends where its first tensor starts."""
    sizes = {file: file.stat().st_size for file in files_of(checkpoint.path)}
    for tensor in _stored([*checkpoint.tensors.values(), *checkpoint.skipped.values()]):
        for extent in tensor.extents:
            sizes[extent.path] = min(sizes[extent.path], extent.offset)
    return [ByteRange(file, 0, size) for file, size in sizes.items()]


def _tensor_ranges(tensor: Tensor) -> list[ByteRange]:
    """Matrices that follow one another make one range."""
    matrix_bytes = tensor.file_bytes // len(tensor.extents)
    ranges: list[ByteRange] = []
    for extent in tensor.extents:
        if ranges and ranges[-1].file == extent.path and ranges[-1].end == extent.offset:
            ranges[-1] = ranges[-1]._replace(size=ranges[-1].size + matrix_bytes)
        else:
            ranges.append(ByteRange(extent.path, extent.offset, matrix_bytes))
    return ranges


def _stored(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """Returns the tensors in files that these are read from, each once and in order."""
    stored: dict[Tensor, None] = {}
    for tensor in tensors:
        stored.update(dict.fromkeys(tensor.stored()))
    return stored


def _digest_of(byte_range: ByteRange) -> bytes:
    digest = hashlib.sha256()
    try:
        with open(byte_range.file, "rb", buffering=0) as file:
            for offset in range(byte_range.offset, byte_range.end, _READ_BYTES):
                file.seek(offset)
                digest.update(file.read(min(_READ_BYTES, byte_range.end - offset)))
    except OSError as error:
        raise InputError(f"Cannot read {byte_range.file}: {error.strerror}.") from None
    return digest.digest()
