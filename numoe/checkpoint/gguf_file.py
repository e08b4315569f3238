"""The header of one GGUF file.

The gguf package's reader takes seconds over a large vocabulary. This reader skips over arrays, and decodes an array
only when it is asked for.
"""

import math
import mmap
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numoe.checkpoint import weight_types
from numoe.checkpoint.files import check_matrices, foreign, map_file, truncated
from numoe.checkpoint.settings import unsupported
from numoe.checkpoint.tensor import Extent, Tensor
from numoe.errors import InputError
from numoe.limits import round_up

MAX_ENTRIES = 1 << 16  # This limits the keys, and also the tensors.
MAX_ARRAY_ITEMS = 1 << 22
MAX_STRING_BYTES = 1 << 26
MAX_HEADER_BYTES = 1 << 27  # A wrong length can point far into a large file, and still be inside it.

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True, repr=False)
class Array:
    kind: int
    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count} values"

    def numbers(self) -> tuple[Any, ...]:
        """The result is empty if the array holds strings."""
        if self.kind == _STRING:
            return ()
        return struct.unpack(f"<{self.count}{_SCALARS[self.kind]}", self.data)

    def strings(self) -> list[str]:
        """The result is empty if the array holds numbers."""
        if self.kind != _STRING:
            return []
        data = self.data
        strings = []
        end = 0
        for _ in range(self.count):
            start = end + 8
            end = start + _length_at(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int  # It counts from the end of the header.


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data = data
        self.path = path
        self.at = 0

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
        if kind == _ARRAY:
            return self.array()
        return self.number(self.code_of(kind))

    def code_of(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return _SCALARS[kind]

    def array(self) -> Array:
        kind = self.number("I")
        count = self.count(MAX_ARRAY_ITEMS, "items in a list")
        if kind == _ARRAY:
            raise unsupported(self.path, "a list of lists in its header")
        if kind != _STRING:
            return Array(kind, count, self.take(count * struct.calcsize(self.code_of(kind))))
        data = self.data
        end = self.at
        try:
            for _ in range(count):
                end += 8 + _length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise truncated(self.path) from None
        return Array(kind, count, self.take(end - self.at))

    def tensor_entry(self) -> _TensorEntry:
        name = self.string()
        sizes = [self.number("Q") for _ in range(self.count(4, "dimensions", "I"))]
        type_number = self.number("I")
        offset = self.number("Q")
        return _TensorEntry(name, tuple(reversed(sizes)), type_number, offset)


def read_header(path: Path, with_tensors: bool = True) -> Header:
    with map_file(path) as data:
        cursor = _Cursor(data, path)
        _check_version(cursor)
        tensor_count = cursor.count(MAX_ENTRIES, "tensors")
        key_count = cursor.count(MAX_ENTRIES, "keys")
        pairs = [(cursor.string(), cursor.value()) for _ in range(key_count)]
        entries = [cursor.tensor_entry() for _ in range(tensor_count)] if with_tensors else []
        metadata = dict(pairs)
        data_start = round_up(cursor.at, _alignment(cursor, metadata, entries))

        tensors = {}
        matrices = 0
        for entry in entries:
            tensors[entry.name] = _tensor(cursor, entry, data_start)
            matrices += tensors[entry.name].matrices
            check_matrices(matrices, path)
        _refuse_repeats(cursor, (key for key, _ in pairs))
        _refuse_repeats(cursor, (entry.name for entry in entries))
    return Header(metadata, tensors)


def _check_version(cursor: _Cursor) -> None:
    if cursor.data[:4] != b"GGUF":
        raise foreign(cursor.path, cursor.data[:64], "a GGUF file")
    cursor.take(4)
    version = cursor.number("I")
    if version in (2, 3):
        return
    is_big_endian = version and not version & 0xFFFF
    problem = "is big-endian" if is_big_endian else f"has GGUF version {version}"
    raise InputError(f"{cursor.path} {problem}. numoe reads little-endian files of versions 2 and 3.")


def _alignment(cursor: _Cursor, metadata: dict[str, Any], entries: list[_TensorEntry]) -> int:
    alignment = metadata.get("general.alignment", 32)
    is_possible = type(alignment) is int and alignment > 0 and alignment % 8 == 0
    if not is_possible or any(entry.offset % alignment for entry in entries):
        raise cursor.damaged(
            f"its alignment is {alignment!r:.40}, which must be a multiple of 8 that every tensor keeps"
        )
    return int(alignment)


def _refuse_repeats(cursor: _Cursor, names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise cursor.damaged(f"it has {name!r:.80} twice")


def _tensor(cursor: _Cursor, entry: _TensorEntry, data_start: int) -> Tensor:
    name, shape, type_number, offset = entry
    kind = weight_types.find(type_number)
    if kind is None and type_number in weight_types.IK_TYPE_NAMES:
        raise InputError(
            f"{cursor.path}: {name!r} is {weight_types.IK_TYPE_NAMES[type_number]}, which only ik_llama.cpp reads. "
            "Download the model in one of llama.cpp's types, such as Q4_K_M or IQ4_XS."
        )
    if kind is None:
        raise InputError(f"{cursor.path}: {name!r} has weight type {type_number}, which numoe cannot decode.")
    if not shape or 0 in shape or shape[-1] % kind.block_weights:
        raise cursor.damaged(f"{name!r} has the shape {shape} and the type {kind.name}")
    if data_start + offset + kind.bytes_for(math.prod(shape)) > len(cursor.data):
        raise truncated(cursor.path)
    return Tensor.contiguous(shape, kind, Extent(cursor.path, data_start + offset))
