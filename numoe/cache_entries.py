"""An entry of the prefix cache on disk, which is a file that holds one page or one recurrent state:

    header | part | its CRC-32 | part | its CRC-32 | ...

A part is what one head of one layer has of the page or the state. So any placement can read what another has written,
and each worker reads and writes only its own parts. A part's name says how its numbers are encoded too.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

HEADER = b"numoe cache 2\n"  # Raise the number when a part's bytes change their meaning.
_CHECKSUM_BYTES = 4


class DamagedEntryError(Exception):
    pass


class Layout(NamedTuple):
    offsets: dict[str, int]  # The keys are the parts' names.
    entry_bytes: int


def lay_out(sizes: Mapping[str, int]) -> Layout:
    offsets = {}
    end = len(HEADER)
    for name in sorted(sizes):
        offsets[name] = end
        end += sizes[name] + _CHECKSUM_BYTES
    return Layout(offsets, end)


def write_parts(path: str, key: bytes, offsets: Mapping[str, int], parts: Mapping[str, bytes]) -> None:
    """The file must exist."""
    with open(path, "r+b") as file:
        file.write(HEADER)
        for name, data in parts.items():
            file.seek(offsets[name])
            file.write(data + _checksum(key, name, data))


def read_parts(path: str, key: bytes, offsets: Mapping[str, int], sizes: Mapping[str, int]) -> dict[str, bytes]:
    parts = {}
    with open(path, "rb", buffering=0) as file:
        if file.read(len(HEADER)) != HEADER:
            raise DamagedEntryError
        for name, size in sizes.items():
            file.seek(offsets[name])
            stored = file.read(size + _CHECKSUM_BYTES)
            parts[name] = stored[:size]
            if stored[size:] != _checksum(key, name, parts[name]):
                raise DamagedEntryError
    return parts


def failure_text(error: OSError | DamagedEntryError) -> str:
    """It is empty for an entry that is gone, since eviction does that."""
    if isinstance(error, FileNotFoundError):
        return ""
    return str(error.strerror) if isinstance(error, OSError) else "An entry is damaged"


def _checksum(key: bytes, name: str, data: bytes) -> bytes:
    """It covers the key and the name, so that whole parts in a wrong place do not pass."""
    return zlib.crc32(data, zlib.crc32(key + name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
