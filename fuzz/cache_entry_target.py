"""An entry of the prefix cache on disk. However it is damaged, it gives either what was written, or nothing.

The damage is blind. A fuzzer that sees the comparisons could forge a checksum, as could anyone who may write the file.
"""

import random
from contextlib import suppress

from fuzz import edits
from fuzz.using import SCRATCH
from numoe.cache_entries import DamagedEntryError, lay_out, read_parts, write_parts

MAX_BYTES = edits.MAX_BYTES
_KEY = b"k" * 20
_SIZES = {"blk.0 keys": 24, "blk.0 values": 24, "blk.1 keys": 24, "blk.1 state": 1}
_OFFSETS = lay_out(_SIZES).offsets
_PARTS = {name: random.Random(name).randbytes(size) for name, size in _SIZES.items()}
_PATH = SCRATCH / "entry.kv"


def _entry(key: bytes, parts: dict[str, bytes]) -> bytes:
    _PATH.write_bytes(b"")
    write_parts(str(_PATH), key, _OFFSETS, parts)
    return _PATH.read_bytes()


# The second is a sound entry of another prefix.
_ENTRIES = [_entry(_KEY, _PARTS), _entry(b"o" * 20, {name: bytes(size) for name, size in _SIZES.items()})]


def seeds() -> list[bytes]:
    return edits.unedited(_ENTRIES)


def try_input(data: bytes) -> None:
    entry, rngs = edits.seed_and_edits(data, _ENTRIES)
    for rng in rngs:
        entry = edits.edit_bytes(entry, rng)
    _PATH.write_bytes(entry)
    for name, size in _SIZES.items():  # A worker may read only some of the parts.
        with suppress(DamagedEntryError):
            assert read_parts(str(_PATH), _KEY, _OFFSETS, {name: size}) == {name: _PARTS[name]}
