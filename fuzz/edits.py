"""Reads the fuzzer's bytes as edits to a sound input. Changing that input's own bytes would seldom pass its format."""

import ast
import math
import random
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).parent.parent
EDIT_BYTES = 4
MOST_BYTES = 1 + 8 * EDIT_BYTES

_BITS = (1, 3, 5, 6, 7, 8, 9, 10, 12, 16, 20, 24, 31, 32, 63, 64)
_EDGES = [(1 << bits) + step for bits in _BITS for step in (-1, 0, 1)]
_WHOLE = [0, 0, 0, 1, 1, -1, -1, 4, 6, 16, 96, -32, -(1 << 31), 10**400, *_EDGES]
_REAL = [
    0.0,
    -1.0,
    -10.0,
    0.5,
    1.0,
    1.0000001,
    1e-8,
    1e-40,
    5e-324,
    1e17,
    1e29,
    1e38,
    1e308,
    math.inf,
    -math.inf,
    math.nan,
]
_TEXT = ["", " ", "\0", "\ud800", "\n", "..", "a/b", "é" * 200, "9" * 5000, "a" * 5000, "(", "0-8191", "-1", "\u00b2"]
_OTHER: list[Any] = [None, True, False, [], {}, [[]], [0], [1, 1], [""], [None], {"": {}}]


def split(data: bytes, seeds: Sequence[T]) -> tuple[T, Iterator[random.Random]]:
    """The first byte chooses a seed. Each few of the others decide one edit."""
    edits = (random.Random(data[at : at + EDIT_BYTES]) for at in range(1, len(data), EDIT_BYTES))
    return seeds[sum(data[:1]) % len(seeds)], edits


def unedited(seeds: Sequence[object]) -> list[bytes]:
    return [bytes([index]) for index in range(len(seeds))]


def words_in(*patterns: str) -> list[str]:
    """The short strings in these source files, among which are the keys and values that they know."""
    trees = (ast.parse(file.read_text()) for pattern in patterns for file in ROOT.glob(pattern))
    values = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({value for value in values if isinstance(value, str) and re.fullmatch(r"\S{2,50}", value)})


def other_value(old: Any, dice: random.Random, words: Sequence[str]) -> Any:
    """Mostly of the same type."""
    kind = type(old) if dice.random() < 0.85 else None
    if kind is bool:
        return not old
    if kind is int:
        return dice.choice([old + 1, old - 1, old * 2, old // 2, old + 32, -old] if dice.random() < 0.5 else _WHOLE)
    if kind is float:
        return dice.choice(_REAL)
    if kind is str:
        at = dice.randint(0, len(old))
        spliced = old[:at] + dice.choice([*_TEXT, *"0123456789"]) + old[at + dice.randint(0, 1) :]
        return dice.choice([spliced, dice.choice(_TEXT), dice.choice(words), dice.choice(words)])
    pools: list[Sequence[Any]] = [_WHOLE, _WHOLE, _REAL, _TEXT, _OTHER, words]
    return deepcopy(dice.choice(dice.choice(pools)))


def edit_tree(tree: Any, dice: random.Random, words: Sequence[str]) -> None:
    """Changes, drops, moves, repeats or adds one value, somewhere in these lists and dicts."""
    while tree:
        key = dice.choice(keys := list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not isinstance(tree[key], dict | list) or dice.random() < 0.15:
            break
        tree = tree[key]
    action = dice.choice(["change"] * 6 + ["drop", "move", "copy", "add", "add"]) if tree else "add"
    if action == "change":
        tree[key] = other_value(tree[key], dice, words)
    elif action == "drop":
        del tree[key]
    elif isinstance(tree, list):
        value = tree.pop(key) if action == "move" else deepcopy(tree[key]) if tree else other_value(1, dice, words)
        at, count = dice.randint(0, len(tree)), dice.choice([1, 1, 2, 130]) if len(repr(value)) < 1000 else 1
        tree[at:at] = [deepcopy(value) for _ in range(count)]
    elif action == "add":
        tree[dice.choice(words)] = other_value(None, dice, words)
    elif action == "move":
        tree[str(other_value(key, dice, words))] = tree.pop(key)
    else:
        tree[key] = deepcopy(tree[dice.choice(keys)])


def edit_bytes(data: bytes, dice: random.Random) -> bytes:
    at = dice.randint(0, dice.choice([min(len(data), 64), min(len(data), 2000), len(data)]))
    new = dice.choice([dice.randbytes(1), dice.randbytes(1), b"", (dice.choice(_EDGES) % 2**64).to_bytes(8, "little")])
    return data[:at] + new + data[at + dice.choice([len(new)] * 5 + [0, 1, len(data)]) :]
