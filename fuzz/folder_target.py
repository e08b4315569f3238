"""A Hugging Face folder: its settings, safetensors header and tokenizer, and then planning and running it."""

import itertools
import json
import marshal
import math
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.tensors import Tensors, edit_tensors, resize
from fuzz.using import SCRATCH, is_new, use_checkpoint, use_tokenizer, write_sparse
from numoe.errors import InputError

MAX_BYTES = edits.MAX_BYTES
_WORDS = edits.words_in("numoe/checkpoint/*.py", "numoe/models/**/*.py")
_KEYS = edits.words_in("numoe/models/hyperparameters.py", "numoe/models/rope.py", "numoe/models/families/*.py")
_TEXT_WORDS = edits.words_in("orchestrator/*/text/**/folder_vocabulary.py", "orchestrator/*/text/**/loading.py")
_DTYPE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "I32": 4, "I64": 8}
_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
_RANKS = "tiktoken.model"


def _parse_folder(folder: Path) -> bytes:
    """Returns each file's parsed contents, by name. They are marshalled, since that is the fastest way to a copy."""
    files = {file.name: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    if (folder / _RANKS).exists():
        files[_RANKS] = (folder / _RANKS).read_text().splitlines()
    with open(folder / _WEIGHTS, "rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        files[_WEIGHTS] = json.loads(file.read(header_size))
    files[_WEIGHTS].pop("__metadata__", None)
    return marshal.dumps(files)


_FOLDERS = [_parse_folder(path.parent) for path in sorted(tiny_models().glob(f"*/{_CONFIG}"))]
_CASES = list(itertools.product(_FOLDERS, ("none", "q4_0")))


def seeds() -> list[bytes]:
    return edits.unedited(_CASES)


def try_input(data: bytes) -> None:
    (folder, quantize), rngs = edits.seed_and_edits(data, _CASES)
    files = marshal.loads(folder)
    late_edits = _edit_files(files, rngs)
    data_size = _set_offsets(files[_WEIGHTS])
    for rng in late_edits[::2]:
        edits.edit_tree(files[_WEIGHTS], rng, _WORDS)
    contents = {name: _serialise(name, value) for name, value in files.items()}
    for rng in late_edits[1::2]:
        name = rng.choice(list(contents))
        contents[name] = edits.edit_bytes(contents[name], rng)

    for file in SCRATCH.iterdir():
        file.unlink()
    for name, content in contents.items():
        hole = data_size if name == _WEIGHTS else 0
        write_sparse(SCRATCH / name, content, len(content) + hole)
    with suppress(InputError):
        use_checkpoint(SCRATCH, quantize)
    tokenizer_files = [content for name, content in contents.items() if name not in (_WEIGHTS, _CONFIG)]
    if is_new(*tokenizer_files, repr(files[_CONFIG].get("eos_token_id"))):
        use_tokenizer(SCRATCH)


def _edit_files(files: dict[str, Any], rngs: list[random.Random]) -> list[random.Random]:
    """Makes most edits, and returns those that are to come after the tensors' offsets are set."""
    config = files[_CONFIG]
    late_edits = []
    for rng in rngs:
        match rng.randrange(11):
            case 0 | 1:
                edits.edit_tree(config, rng, _KEYS)
            case 2:
                nested = [value for value in config.values() if isinstance(value, dict)]
                section = rng.choice([config, *nested])
                section[rng.choice(_KEYS)] = edits.other_value(rng.choice([1, 1.0]), rng, _KEYS)
            case 3 | 4 | 5:
                name = rng.choice(sorted(files.keys() - {_WEIGHTS, _CONFIG}))
                edits.edit_tree(files[name], rng, _TEXT_WORDS)
            case 6 | 7:
                edit_tensors(files[_WEIGHTS], rng, _WORDS, list(_DTYPE_BYTES))
            case 8:
                resize(config, files[_WEIGHTS], rng)
            case _:
                late_edits.append(rng)
    return late_edits


def _set_offsets(tensors: Tensors) -> int:
    """Makes every tensor start at the same zeros, and returns the largest tensor's size."""
    largest = 0
    for tensor in tensors.values():
        size = min(math.prod(tensor["shape"]) * _DTYPE_BYTES[tensor["dtype"]], 1 << 70)
        tensor["data_offsets"] = [0, size]
        largest = max(largest, size)
    return largest


def _serialise(name: str, value: Any) -> bytes:
    text = "\n".join(map(str, value)) if name == _RANKS else json.dumps(value)
    data = text.encode(errors="surrogatepass")
    if name == _WEIGHTS:
        return len(data).to_bytes(8, "little") + data
    return data
