"""A GGUF file: its header, its tokenizer, and then planning and running it."""

import marshal
import math
import random
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.tensors import Tensors, edit_tensors, resize
from fuzz.using import SCRATCH, is_new, use_checkpoint, use_tokenizer, write_sparse
from numoe.checkpoint.gguf_file import Array, read_header
from numoe.errors import InputError

MAX_BYTES = edits.MAX_BYTES
_WORDS = edits.words_in("numoe/checkpoint/*.py", "numoe/models/**/*.py")
_TEXT_WORDS = edits.words_in("orchestrator/*/text/**/gguf_vocabulary.py", "orchestrator/*/text/**/pre_tokenizers.py")
_KEYS = edits.words_in("numoe/models/hyperparameters.py", "numoe/models/rope.py", "numoe/models/families/*.py")
_TENSOR_TYPES = range(42)

# GGUF's numbers for the types of metadata values.
_BOOL = 7
_STRING = 8
_ARRAY = 9
_UINT64 = 10
_INT64 = 11
_FLOAT64 = 12

Metadata = dict[str, Any]


def _parse_file(path: Path) -> bytes:
    """Returns the model's metadata, the tokenizer's, and the tensors. Marshalling is the fastest way to a copy."""
    header = read_header(path)
    settings = {}
    tokenizer = {}
    for key, value in header.metadata.items():
        plain: Any = value
        if isinstance(value, Array):
            plain = value.strings() or list(value.numbers())
        if key.startswith("tokenizer."):
            tokenizer[key] = plain
        else:
            settings[key] = plain
    tensors = {}
    for name, tensor in header.tensors.items():
        tensors[name] = {"shape": list(tensor.shape), "dtype": tensor.type.number}
    return marshal.dumps((settings, tokenizer, tensors))


_MODELS = [_parse_file(path) for path in sorted(tiny_models().glob("*.gguf"))]


def seeds() -> list[bytes]:
    return edits.unedited(_MODELS)


def try_input(data: bytes) -> None:
    model, rngs = edits.seed_and_edits(data, _MODELS)
    settings, tokenizer, tensors = marshal.loads(model)
    byte_edits = _edit_header(settings, tokenizer, tensors, rngs)

    tokenizer_bytes = _encode_metadata(tokenizer)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings) + len(tokenizer))
    header += _encode_metadata(settings) + tokenizer_bytes
    header += b"".join(_encode_tensor(name, **tensor) for name, tensor in tensors.items())
    most_weights = max((math.prod(tensor["shape"]) for tensor in tensors.values()), default=0)
    file_size = len(header) + 32 + 4 * most_weights  # It has the padding, and the largest tensor as float32.
    for rng in byte_edits:
        header = edits.edit_bytes(header, rng)

    path = SCRATCH / "m.gguf"
    write_sparse(path, header, file_size)
    with suppress(InputError):
        use_checkpoint(path, "none")
    if byte_edits or is_new(tokenizer_bytes):
        use_tokenizer(path)


def _edit_header(
    settings: Metadata, tokenizer: Metadata, tensors: Tensors, rngs: list[random.Random]
) -> list[random.Random]:
    """Makes most edits, and returns those that are for the file's bytes."""
    architecture = settings["general.architecture"]
    byte_edits = []
    for rng in rngs:
        match rng.randrange(10):
            case 0 | 1:
                edits.edit_tree(settings, rng, _WORDS)
            case 2 | 3:
                settings[f"{architecture}.{rng.choice(_KEYS)}"] = edits.other_value(rng.choice([1, 1.0]), rng, _WORDS)
            case 4:
                edits.edit_tree(tokenizer, rng, _TEXT_WORDS)
            case 5:
                name = rng.choice(["bos_token_id", "eos_token_id", "eot_token_id", rng.choice(_TEXT_WORDS)])
                tokenizer[f"tokenizer.ggml.{name}"] = edits.other_value(None, rng, _TEXT_WORDS)
            case 6 | 7:
                edit_tensors(tensors, rng, _WORDS, _TENSOR_TYPES)
            case 8:
                resize(settings, tensors, rng)
            case _:
                byte_edits.append(rng)
    return byte_edits


def _encode_string(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _encode_value(value: Any) -> tuple[int, bytes]:
    """Returns the value's type and its bytes. An array keeps only the items that have its first item's type."""
    if isinstance(value, list):
        items = [_encode_value(item) for item in value]
        item_type = items[0][0] if items else _STRING
        kept = [data for kind, data in items if kind == item_type]
        return _ARRAY, struct.pack("<IQ", item_type, len(kept)) + b"".join(kept)
    if isinstance(value, bool):
        return _BOOL, bytes([value])
    if isinstance(value, int):
        kind = _INT64 if value < 1 << 63 else _UINT64
        return kind, struct.pack("<Q", value % 2**64)
    if isinstance(value, float):
        return _FLOAT64, struct.pack("<d", value)
    return _STRING, _encode_string(str(value))


def _encode_metadata(metadata: Metadata) -> bytes:
    entries = []
    for key, value in metadata.items():
        kind, data = _encode_value(value)
        entries.append(_encode_string(key) + struct.pack("<I", kind) + data)
    return b"".join(entries)


def _encode_tensor(name: str, shape: list[int], dtype: int) -> bytes:
    """Every tensor starts at the same zeros."""
    sizes = [size % 2**64 for size in reversed(shape)]
    return _encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, dtype, 0)
