"""The header of one GGUF file.

The gguf package's reader takes seconds over a large vocabulary. This one skips over arrays, and
decodes one only when it is asked for.
"""

import math
import mmap
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numoe.checkpoint import weight_types
from numoe.checkpoint.files import check_matrices, foreign, map_file, truncated
from numoe.checkpoint.model import Extent, Tensor
from numoe.checkpoint.validity import unsupported
from numoe.errors import InputError

MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ARRAY_ITEMS = 1 << 22
MAX_STRING_BYTES = 1 << 26
MAX_HEADER_BYTES = 1 << 27  # A wrong length can point far into a large file, and still be inside it.

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True, repr=False)
class Array:
    kind: int
    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count} values"

    def numbers(self) -> tuple[Any, ...]:
        """Empty if the array holds strings."""
        return () if self.kind == _STRING else struct.unpack(f"<{self.count}{_SCALARS[self.kind]}", self.data)

    def strings(self) -> list[str]:
        """Empty if the array holds numbers."""
        data, at, strings = self.data, 0, []
        for _ in range(self.count if self.kind == _STRING else 0):
            start = at + 8
            at = start + _length_at(data, at)[0]
            strings.append(data[start:at].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data, self.path, self.at = data, path, 0

    def damaged(self, what: str) -> InputError:
        return InputError(f"{self.path} is damaged: {what}. Download it again.")

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise truncated(self.path)
        if self.at + size > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, limit: int, what: str, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def string(self) -> str:
        return self.take(self.count(MAX_STRING_BYTES, "bytes in a string")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        return self.array() if kind == _ARRAY else self.number(self.code_of(kind))

    def code_of(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return _SCALARS[kind]

    def array(self) -> Array:
        kind, count = self.number("I"), self.count(MAX_ARRAY_ITEMS, "items in a list")
        if kind == _ARRAY:
            raise unsupported(self.path, "a list of lists in its header")
        if kind != _STRING:
            return Array(kind, count, self.take(count * struct.calcsize(self.code_of(kind))))
        data, end = self.data, self.at
        try:
            for _ in range(count):
                end += 8 + _length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise truncated(self.path) from None
        return Array(kind, count, self.take(end - self.at))

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.string()
        sizes = [self.number("Q") for _ in range(self.count(4, "dimensions", "I"))]
        return name, tuple(reversed(sizes)), self.number("I"), self.number("Q")


def read_header(path: Path, with_tensors: bool = True) -> Header:
    with map_file(path) as data:
        cursor = _Cursor(data, path)
        if data[:4] != b"GGUF":
            raise foreign(path, data[:64], "a GGUF file")
        cursor.take(4)
        if (version := cursor.number("I")) not in (2, 3):
            kind = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
            raise InputError(f"{path} {kind}. numoe reads little-endian files of versions 2 and 3.")
        tensor_count, key_count = cursor.count(MAX_ENTRIES, "tensors"), cursor.count(MAX_ENTRIES, "keys")
        pairs = [(cursor.string(), cursor.value()) for _ in range(key_count)]
        entries = [cursor.tensor_entry() for _ in range(tensor_count if with_tensors else 0)]
        metadata = dict(pairs)
        alignment = metadata.get("general.alignment", 32)
        if (
            type(alignment) is not int
            or alignment < 1
            or alignment % 8
            or any(entry[3] % alignment for entry in entries)
        ):
            raise cursor.damaged(
                f"its alignment is {alignment!r:.40}, which must be a multiple of 8 that every tensor keeps"
            )
        start = -(-cursor.at // alignment) * alignment
        tensors, matrices = {}, 0
        for name, shape, number, at in entries:
            tensors[name] = _tensor(cursor, name, shape, number, start + at)
            check_matrices(matrices := matrices + tensors[name].matrices, path)
        for names in (Counter(pair[0] for pair in pairs), Counter(entry[0] for entry in entries)):
            if names.total() > len(names):
                raise cursor.damaged(f"it has {names.most_common(1)[0][0]!r:.80} twice")
    return Header(metadata, tensors)


def _tensor(cursor: _Cursor, name: str, shape: tuple[int, ...], number: int, offset: int) -> Tensor:
    kind = weight_types.find(number)
    if kind is None:
        raise InputError(f"{cursor.path}: {name!r} has weight type {number}, which numoe cannot decode.")
    if not shape or 0 in shape or shape[-1] % kind.block_weights:
        raise cursor.damaged(f"{name!r} has the shape {shape} and the type {kind.name}")
    if offset + kind.bytes_for(math.prod(shape)) > len(cursor.data):
        raise truncated(cursor.path)
    return Tensor.contiguous(shape, kind, Extent(cursor.path, offset))
