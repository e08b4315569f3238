"""A Hugging Face folder: its settings, safetensors header and tokenizer, and then planning and running it."""

import json
import marshal
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.tensors import edit_tensors, resize
from fuzz.using import SCRATCH, is_new, use_checkpoint, use_tokenizer, write_sparse
from numoe.errors import InputError

MOST_BYTES = edits.MOST_BYTES
_WORDS = edits.words_in("numoe/checkpoint/**/*.py")
_KEYS = edits.words_in("numoe/checkpoint/huggingface.py", "numoe/checkpoint/rope.py", "numoe/checkpoint/families/*.py")
_TEXT_WORDS = edits.words_in("orchestrator/*/text/folder_vocabulary.py", "orchestrator/*/text/loading.py")
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "I32": 4}
_WEIGHTS, _CONFIG, _RANKS = "model.safetensors", "config.json", "tiktoken.model"


def _described(folder: Path) -> bytes:
    files = {file.name: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    if (folder / _RANKS).exists():
        files[_RANKS] = (folder / _RANKS).read_text().splitlines()
    with open(folder / _WEIGHTS, "rb") as file:
        files[_WEIGHTS] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    files[_WEIGHTS].pop("__metadata__", None)
    return marshal.dumps(files)


_FOLDERS = [_described(path.parent) for path in sorted(tiny_models().glob(f"*/{_CONFIG}"))]
_MODELS = [(files, quantize) for files in _FOLDERS for quantize in ("none", "q4_0")]


def seeds() -> list[bytes]:
    return edits.unedited(_MODELS)


def try_input(data: bytes) -> None:
    (model, quantize), rolls = edits.split(data, _MODELS)
    files = marshal.loads(model)
    damage, size = list(_edit(files, rolls)), 0
    for tensor in files[_WEIGHTS].values():  # Every tensor starts at the same zeros.
        tensor["data_offsets"] = [0, min(math.prod(tensor["shape"]) * _BYTES[tensor["dtype"]], 1 << 70)]
        size = max(size, tensor["data_offsets"][1])
    for dice in damage[::2]:
        edits.edit_tree(files[_WEIGHTS], dice, _WORDS)
    contents = {name: _content(name, value) for name, value in files.items()}
    for dice in damage[1::2]:
        name = dice.choice(list(contents))
        contents[name] = edits.edit_bytes(contents[name], dice)
    for file in SCRATCH.iterdir():
        file.unlink()
    for name, content in contents.items():
        write_sparse(SCRATCH / name, content, len(content) + size * (name == _WEIGHTS))
    with suppress(InputError):
        use_checkpoint(SCRATCH, quantize)
    text = (content for name, content in contents.items() if name not in (_WEIGHTS, _CONFIG))
    if is_new(*text, repr(files[_CONFIG].get("eos_token_id"))):
        use_tokenizer(SCRATCH)


def _edit(files: dict[str, Any], rolls: Iterator[random.Random]) -> Iterator[random.Random]:
    """Yields the edits that come after the offsets are set."""
    config = files[_CONFIG]
    for dice in rolls:
        match dice.randrange(11):
            case 0 | 1:
                edits.edit_tree(config, dice, _KEYS)
            case 2:
                home = dice.choice([config, *(value for value in config.values() if isinstance(value, dict))])
                home[dice.choice(_KEYS)] = edits.other_value(dice.choice([1, 1.0]), dice, _KEYS)
            case 3 | 4 | 5:
                edits.edit_tree(files[dice.choice(sorted(files.keys() - {_WEIGHTS, _CONFIG}))], dice, _TEXT_WORDS)
            case 6 | 7:
                edit_tensors(files[_WEIGHTS], dice, _WORDS, list(_BYTES))
            case 8:
                resize(config, files[_WEIGHTS], dice)
            case _:
                yield dice


def _content(name: str, value: Any) -> bytes:
    data = ("\n".join(map(str, value)) if name == _RANKS else json.dumps(value)).encode(errors="surrogatepass")
    return len(data).to_bytes(8, "little") + data if name == _WEIGHTS else data
