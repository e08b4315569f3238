"""A GGUF file: its header, its tokenizer, and then planning and running it."""

import marshal
import random
from contextlib import suppress
from pathlib import Path

from fuzz import edits
from fuzz.gguf_headers import TENSOR_TYPES, Metadata, read_plain_header, write_file
from fuzz.models import tiny_models
from fuzz.tensors import Tensors, edit_tensors, resize
from fuzz.using import SCRATCH, is_new, use_checkpoint, use_tokenizer
from numoe.errors import InputError

MAX_BYTES = edits.MAX_BYTES
_WORDS = edits.words_in("numoe/checkpoint/*.py", "numoe/models/**/*.py")
_TEXT_WORDS = edits.words_in("orchestrator/*/text/**/gguf_vocabulary.py", "orchestrator/*/text/**/pre_tokenizers.py")
_KEYS = edits.words_in("numoe/models/hyperparameters.py", "numoe/models/rope.py", "numoe/models/families/*.py")


def _parse_file(path: Path) -> bytes:
    """Returns the model's metadata, the tokenizer's, and the tensors. Marshalling is the fastest way to a copy."""
    metadata, tensors = read_plain_header(path)
    tokenizer = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    settings = {key: value for key, value in metadata.items() if key not in tokenizer}
    return marshal.dumps((settings, tokenizer, tensors))


_MODELS = [_parse_file(path) for path in sorted(tiny_models().glob("*.gguf"))]


def seeds() -> list[bytes]:
    return edits.unedited(_MODELS)


def try_input(data: bytes) -> None:
    model, rngs = edits.seed_and_edits(data, _MODELS)
    settings, tokenizer, tensors = marshal.loads(model)
    byte_edits = _edit_header(settings, tokenizer, tensors, rngs)
    path = SCRATCH / "m.gguf"
    write_file(path, settings | tokenizer, tensors, byte_edits)
    with suppress(InputError):
        use_checkpoint(path, "none")
    if byte_edits or is_new(marshal.dumps(tokenizer)):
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
                edit_tensors(tensors, rng, _WORDS, TENSOR_TYPES)
            case 8:
                resize(settings, tensors, rng)
            case _:
                byte_edits.append(rng)
    return byte_edits
