"""Reads the fuzzer's bytes as edits to a sound input. Changing that input's own bytes would seldom pass its format.

An edit is a random number generator that a few of the fuzzer's bytes have seeded.
"""

import ast
import itertools
import math
import random
import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).parent.parent
EDIT_BYTES = 4
MAX_BYTES = 1 + 8 * EDIT_BYTES

_BITS = (1, 3, 5, 6, 7, 8, 9, 10, 12, 16, 20, 24, 31, 32, 63, 64)
_EDGES = [(1 << bits) + step for bits, step in itertools.product(_BITS, (-1, 0, 1))]
_INTS = [0, 0, 0, 1, 1, -1, -1, 4, 6, 16, 96, -32, -(1 << 31), 10**400, *_EDGES]
_FLOATS = [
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
_ACTIONS = ["change"] * 6 + ["drop", "move", "copy", "add", "add"]  # Repeats make an action more likely.


def seed_and_edits(data: bytes, seeds: Sequence[T]) -> tuple[T, list[random.Random]]:
    """The first byte chooses a seed. Each EDIT_BYTES of the other bytes make one edit."""
    choice = data[0] if data else 0
    edits = [random.Random(data[start : start + EDIT_BYTES]) for start in range(1, len(data), EDIT_BYTES)]
    return seeds[choice % len(seeds)], edits


def unedited(seeds: Sequence[object]) -> list[bytes]:
    """Returns an input for each seed, which leaves that seed as it is."""
    return [bytes([index]) for index in range(len(seeds))]


def words_in(*patterns: str) -> list[str]:
    """Returns the short strings in these source files. Among them are the keys and values that the files know."""
    words = set()
    for pattern in patterns:
        files = list(ROOT.glob(pattern))
        if not files:
            raise FileNotFoundError(f"No source file matches {pattern}. Has it moved?")
        for file in files:
            words |= _short_strings(file)
    return sorted(words)


def _short_strings(file: Path) -> set[str]:
    constants = [node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
    return {value for value in constants if isinstance(value, str) and re.fullmatch(r"\S{2,50}", value)}


def other_value(old: Any, rng: random.Random, words: Sequence[str]) -> Any:
    """Returns a replacement for a value, which is mostly of the same type."""
    kind = type(old) if rng.random() < 0.85 else None
    if kind is bool:
        return not old
    if kind is int:
        nearby = [old + 1, old - 1, old * 2, old // 2, old + 32, -old]
        return rng.choice(nearby if rng.random() < 0.5 else _INTS)
    if kind is float:
        return rng.choice(_FLOATS)
    if kind is str:
        start = rng.randint(0, len(old))
        inserted = rng.choice([*_TEXT, *"0123456789"])
        end = start + rng.randint(0, 1)
        return rng.choice([old[:start] + inserted + old[end:], rng.choice(_TEXT), rng.choice(words), rng.choice(words)])
    pools: list[Sequence[Any]] = [_INTS, _INTS, _FLOATS, _TEXT, _OTHER, words]
    return deepcopy(rng.choice(rng.choice(pools)))


def edit_tree(tree: Any, rng: random.Random, words: Sequence[str]) -> None:
    """Changes, drops, moves, copies or adds one value, somewhere in a tree of lists and dicts."""
    node, key = _choose_entry(tree, rng)
    action = rng.choice(_ACTIONS) if node else "add"
    if action == "change":
        node[key] = other_value(node[key], rng, words)
    elif action == "drop":
        del node[key]
    elif isinstance(node, list):
        _insert_into_list(node, key, action, rng, words)
    elif action == "add":
        value = other_value(None, rng, words)
        node[rng.choice(words)] = value
    elif action == "move":
        value = node.pop(key)
        node[str(other_value(key, rng, words))] = value
    else:
        node[key] = deepcopy(node[rng.choice(list(node))])


def _choose_entry(node: Any, rng: random.Random) -> tuple[Any, Any]:
    """Returns a list or a dict within the tree, and one of its keys. The key is None if the list or dict is empty."""
    while node:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        is_leaf = not isinstance(node[key], dict | list)
        if is_leaf or rng.random() < 0.15:
            return node, key
        node = node[key]
    return node, None


def _insert_into_list(items: list[Any], index: int, action: str, rng: random.Random, words: Sequence[str]) -> None:
    if action == "move":
        value = items.pop(index)
    elif items:
        value = items[index]
    else:
        value = other_value(1, rng, words)
    position = rng.randint(0, len(items))
    count = rng.choice([1, 1, 2, 130]) if len(repr(value)) < 1000 else 1
    items[position:position] = [deepcopy(value) for _ in range(count)]


def edit_bytes(data: bytes, rng: random.Random) -> bytes:
    """Overwrites, inserts or removes a few bytes, or cuts off the rest. It favours the start, where headers are."""
    reach = rng.choice([min(len(data), 64), min(len(data), 2000), len(data)])
    start = rng.randint(0, reach)
    new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", (rng.choice(_EDGES) % 2**64).to_bytes(8, "little")])
    removed = rng.choice([len(new)] * 5 + [0, 1, len(data)])
    return data[:start] + new + data[start + removed :]
