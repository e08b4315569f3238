"""Linux's format for a set of numbers, "0-3,8". CPUs, nodes, layers and experts all use it."""

import re
from collections.abc import Iterable

LARGEST = 8191


def parse_list(text: str, what: str = "CPUs") -> tuple[int, ...]:
    numbers: set[int] = set()
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= LARGEST:
            raise ValueError(f"{text!r:.60} is not a list of {what} up to {LARGEST}, like 0-7,16-23.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(numbers))


def format_list(numbers: Iterable[int]) -> str:
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(firsts, lasts, strict=True))
