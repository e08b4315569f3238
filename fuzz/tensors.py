"""Edits to a checkpoint's tensors, each of which is described by its shape and dtype."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

from fuzz.edits import other_value

Tensors = dict[str, dict[str, Any]]

_NEW_SIZES = [1, 2, 3, 8, 31, 33, 48, 64, 65, 256, 257, 512, 4096, 65536]


def edit_tensors(tensors: Tensors, rng: random.Random, words: Sequence[str], dtypes: Sequence[object]) -> None:
    """Edits one tensor. Since a lone change is soon refused, it may edit its like in every block and expert too."""
    if not tensors:
        return
    chosen = rng.choice(list(tensors))
    seed = rng.random()
    names = [chosen]
    if rng.random() < 0.5:
        with_any_numbers = re.compile(re.sub(r"\d+", r"\\d+", re.escape(chosen)))
        names = [name for name in tensors if with_any_numbers.fullmatch(name)]
    for name in names:
        _edit_tensor(tensors, name, random.Random(seed), words, dtypes)


def resize(settings: dict[str, Any], tensors: Tensors, rng: random.Random) -> None:
    """Changes a size wherever it is, so that a model of odd sizes may come out whole."""
    sizes = set()
    for tensor in tensors.values():
        sizes.update(tensor["shape"])
    old = rng.choice(sorted(sizes) or [1])
    new = rng.choice(_NEW_SIZES)
    for key, value in settings.items():
        if type(value) is int and value == old:
            settings[key] = new
    for tensor in tensors.values():
        tensor["shape"] = [new if size == old else size for size in tensor["shape"]]


def _edit_tensor(
    tensors: Tensors, name: str, rng: random.Random, words: Sequence[str], dtypes: Sequence[object]
) -> None:
    tensor = tensors[name]
    shape = tensor["shape"]
    axis = rng.randint(0, max(0, len(shape) - 1))
    match rng.randrange(8):
        case 0:
            del tensors[name]
        case 1 | 2:
            new_name = _other_name(name, rng, words)
            if rng.random() < 0.5:
                del tensors[name]
            tensors[new_name] = {**tensor, "shape": list(shape)}
        case 3 | 4:
            tensor["dtype"] = rng.choice(dtypes)
        case 5 if shape:
            size = other_value(shape[axis], rng, words)
            shape[axis] = size if type(size) is int else 1
        case _:
            tensor["shape"] = rng.choice(_other_shapes(shape, axis))


def _other_name(name: str, rng: random.Random, words: Sequence[str]) -> str:
    """Replaces one of the name's components, or all from one on, by a word or a number."""
    components = name.split(".")
    word = rng.choice(words)
    start = rng.randrange(len(components))
    replacement = rng.choice([word, word, str(rng.randrange(5))])
    end = start + rng.choice([1, 1, 9])
    components[start:end] = [replacement]
    return ".".join(components)


def _other_shapes(shape: list[int], axis: int) -> list[list[int]]:
    halved = [size // 2 for size in shape[axis : axis + 1]]  # A scalar has no axis to halve.
    return [
        [*shape[:axis], 2, *halved, *shape[axis + 1 :]],
        [*shape[:axis], 1, *shape[axis:]],
        [*shape, 1],
        shape[1:],
        shape[::-1],
        [math.prod(shape)],
        [],
    ]
