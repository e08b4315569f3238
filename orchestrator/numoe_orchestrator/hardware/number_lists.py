"""Linux's format for a set of numbers, "0-3,8". CPUs, nodes, layers and experts all use it."""

import itertools
import re
from collections.abc import Iterable

LARGEST = 8191


def parse_list(text: str, what: str = "CPUs") -> tuple[int, ...]:
    is_named = bytearray()
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= LARGEST:
            raise ValueError(f"{text!r:.60} is not a list of {what} up to {LARGEST}, like 0-7,16-23.")
        first, end = int(match[1]), int(match[2] or match[1]) + 1
        is_named = is_named.ljust(end, b"\0")
        is_named[first:end] = b"\1" * (end - first)  # A set would take seconds over a file full of wide ranges.
    return tuple(itertools.compress(itertools.count(), is_named))


def format_list(numbers: Iterable[int]) -> str:
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(firsts, lasts, strict=True))
