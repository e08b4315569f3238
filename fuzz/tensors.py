"""Edits to a checkpoint's tensors, each of which is described by its shape and dtype."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

from fuzz.edits import other_value

Tensors = dict[str, dict[str, Any]]


def edit_tensors(tensors: Tensors, dice: random.Random, words: Sequence[str], dtypes: Sequence[object]) -> None:
    """One tensor, or it and its like in every block and expert, since a lone change is soon refused."""
    if not tensors:
        return
    chosen, seed = dice.choice(list(tensors)), dice.random()
    pattern = re.compile(re.sub(r"\d+", r"\\d+", re.escape(chosen)))
    for name in list(filter(pattern.fullmatch, tensors)) if dice.random() < 0.5 else [chosen]:
        _edit_tensor(tensors, name, random.Random(seed), words, dtypes)


def _edit_tensor(
    tensors: Tensors, name: str, dice: random.Random, words: Sequence[str], dtypes: Sequence[object]
) -> None:
    tensor = tensors[name]
    shape, at = tensor["shape"], dice.randint(0, max(0, len(tensor["shape"]) - 1))
    match dice.randrange(8):
        case 0:
            del tensors[name]
        case 1 | 2:
            parts, word = name.split("."), dice.choice(words)
            start = dice.randrange(len(parts))
            parts[start : start + dice.choice([1, 1, 9])] = [dice.choice([word, word, str(dice.randrange(5))])]
            tensors[".".join(parts)] = tensors.pop(name) if dice.random() < 0.5 else tensor | {"shape": [*shape]}
        case 3 | 4:
            tensor["dtype"] = dice.choice(dtypes)
        case 5 if shape:
            shape[at] = size if type(size := other_value(shape[at], dice, words)) is int else 1
        case _:
            split = [*shape[:at], 2, *(size // 2 for size in shape[at : at + 1]), *shape[at + 1 :]]
            others = [[*shape[:at], 1, *shape[at:]], [*shape, 1], shape[1:], shape[::-1], [math.prod(shape)], []]
            tensor["shape"] = dice.choice([split, *others])


def resize(keys: dict[str, Any], tensors: Tensors, dice: random.Random) -> None:
    """Changes a size wherever it is, so that a model of odd sizes may come out whole."""
    sizes = sorted({size for tensor in tensors.values() for size in tensor["shape"]})
    old, new = dice.choice(sizes or [1]), dice.choice([1, 2, 3, 8, 31, 33, 48, 64, 65, 256, 257, 512, 4096, 65536])
    keys |= {key: new for key, value in keys.items() if type(value) is int and value == old}
    for tensor in tensors.values():
        tensor["shape"] = [new if size == old else size for size in tensor["shape"]]
