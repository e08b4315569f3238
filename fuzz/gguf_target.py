"""A GGUF file: its header, its tokenizer, and then planning and running it."""

import marshal
import math
import random
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.tensors import edit_tensors, resize
from fuzz.using import SCRATCH, is_new, use_checkpoint, use_tokenizer, write_sparse
from numoe.checkpoint.gguf_file import Array, read_header
from numoe.errors import InputError

MOST_BYTES = edits.MOST_BYTES
_WORDS = edits.words_in("numoe/checkpoint/**/*.py")
_TEXT_WORDS = edits.words_in("orchestrator/*/text/gguf_vocabulary.py", "orchestrator/*/text/pre_tokenizers.py")
_KEYS = edits.words_in("numoe/checkpoint/gguf_model.py", "numoe/checkpoint/rope.py", "numoe/checkpoint/families/*.py")


def _described(path: Path) -> bytes:
    header = read_header(path)
    keys = {k: v.strings() or list(v.numbers()) if isinstance(v, Array) else v for k, v in header.metadata.items()}
    text = {key: keys.pop(key) for key in list(keys) if key.startswith("tokenizer.")}
    tensors = {name: {"shape": list(t.shape), "dtype": t.type.number} for name, t in header.tensors.items()}
    return marshal.dumps((keys, text, tensors))


_MODELS = [_described(path) for path in sorted(tiny_models().glob("*.gguf"))]


def seeds() -> list[bytes]:
    return edits.unedited(_MODELS)


def try_input(data: bytes) -> None:
    model, rolls = edits.split(data, _MODELS)
    (keys, text, tensors), path = marshal.loads(model), SCRATCH / "m.gguf"
    damage = list(_edit(keys, text, tensors, rolls))
    vocabulary = _pairs(text)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys) + len(text)) + _pairs(keys) + vocabulary
    header += b"".join(_entry(name, **tensor) for name, tensor in tensors.items())
    size = len(header) + 32 + 4 * max((math.prod(tensor["shape"]) for tensor in tensors.values()), default=0)
    for dice in damage:
        header = edits.edit_bytes(header, dice)
    write_sparse(path, header, size)
    with suppress(InputError):
        use_checkpoint(path, "none")
    if damage or is_new(vocabulary):
        use_tokenizer(path)


def _edit(keys: Any, text: Any, tensors: Any, rolls: Iterator[random.Random]) -> Iterator[random.Random]:
    """Yields the edits that are for the file's bytes."""
    prefix = keys["general.architecture"]
    for dice in rolls:
        match dice.randrange(10):
            case 0 | 1:
                edits.edit_tree(keys, dice, _WORDS)
            case 2 | 3:
                keys[f"{prefix}.{dice.choice(_KEYS)}"] = edits.other_value(dice.choice([1, 1.0]), dice, _WORDS)
            case 4:
                edits.edit_tree(text, dice, _TEXT_WORDS)
            case 5:
                name = dice.choice([*(f"{n}_token_id" for n in ("bos", "eos", "eot")), dice.choice(_TEXT_WORDS)])
                text[f"tokenizer.ggml.{name}"] = edits.other_value(None, dice, _TEXT_WORDS)
            case 6 | 7:
                edit_tensors(tensors, dice, _WORDS, range(42))
            case 8:
                resize(keys, tensors, dice)
            case _:
                yield dice


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, list):
        items = [_value(item) for item in value]
        kind = items[0][0] if items else 8
        alike = [data for own, data in items if own == kind]
        return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, int):
        return 11 if value < 1 << 63 else 10, struct.pack("<Q", value % 2**64)
    return (12, struct.pack("<d", value)) if isinstance(value, float) else (8, _string(str(value)))


def _pairs(keys: dict[str, Any]) -> bytes:
    values = zip(keys, map(_value, keys.values()), strict=True)
    return b"".join(_string(key) + struct.pack("<I", kind) + data for key, (kind, data) in values)


def _entry(name: str, shape: list[int], dtype: int) -> bytes:
    """Every tensor starts at the same zeros."""
    sizes = [size % 2**64 for size in reversed(shape)]
    return _string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, dtype, 0)
