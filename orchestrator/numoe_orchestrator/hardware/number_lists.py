"""Sets of numbers in the form "0-3,8". CPUs, nodes, layers and experts are all written this way."""

import itertools
import re
from collections.abc import Iterable

LARGEST = 8191

_NUMBER_OR_RANGE = re.compile(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?")


def parse_list(text: str, what: str = "CPUs") -> tuple[int, ...]:
    """Returns the numbers in order, each once. `what` names them in the error."""
    # There is a byte for each number, because a set would take seconds over a file full of wide ranges.
    is_listed = bytearray()
    for entry in text.split(","):
        if not entry.strip():
            continue
        numbers = _parse_range(entry.strip())
        if not numbers or numbers[-1] > LARGEST:
            raise ValueError(f"{text!r:.60} is not a list of {what} up to {LARGEST}, like 0-7,16-23.")
        is_listed = is_listed.ljust(numbers.stop, b"\0")
        is_listed[numbers.start : numbers.stop] = b"\1" * len(numbers)
    return tuple(itertools.compress(itertools.count(), is_listed))


def format_list(numbers: Iterable[int]) -> str:
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    entries = []
    for first, last in zip(firsts, lasts, strict=True):
        entries.append(str(first) if first == last else f"{first}-{last}")
    return ",".join(entries)


def _parse_range(entry: str) -> range | None:
    match = _NUMBER_OR_RANGE.fullmatch(entry)
    if match is None:
        return None
    first = int(match[1])
    last = int(match[2]) if match[2] else first
    return range(first, last + 1)
