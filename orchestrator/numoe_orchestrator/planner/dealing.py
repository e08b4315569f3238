"""Divides things that come in whole units among takers of unequal weight."""

import itertools
from collections.abc import Iterable, Sequence

_BISECTIONS = 20


class Dealer:
    """Each deal is as near to the proportions as units allow, and the odd units go to whoever has had too little."""

    def __init__(self, proportions: Sequence[float]) -> None:
        total = sum(proportions)
        self._fractions = [proportion / total for proportion in proportions]
        self._owed = [0.0] * len(proportions)

    def deal(self, units: int, unit_cost: float = 1) -> list[int]:
        """Returns the number of units for each taker."""
        counts = []
        for taker, fraction in enumerate(self._fractions):
            due = units * fraction
            counts.append(int(due + 1e-9))
            self._owed[taker] += unit_cost * (due - counts[taker])
        most_owed_first = sorted(range(len(counts)), key=lambda taker: -round(self._owed[taker], 9))
        for taker in most_owed_first[: units - sum(counts)]:
            counts[taker] += 1
            self._owed[taker] -= unit_cost
        return counts


def spans(counts: Iterable[int], unit: int, total: int) -> list[range]:
    """Returns consecutive slices of `range(total)`, of so many units each. The last unit may be short."""
    ends = [min(total, unit * end) for end in itertools.accumulate(counts, initial=0)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def runs_within(costs: Sequence[float], capacities: Sequence[float]) -> list[int]:
    """Returns each item's taker. Each taker gets a run of items, so that the fullest taker is least full."""
    if len(capacities) == 1:
        return [0] * len(costs)

    def fill(fullness: float) -> list[int]:
        """Fills each taker to this fraction of its capacity. The list is short if some items are left over."""
        takers: list[int] = []
        for taker, capacity in enumerate(capacities):
            left = fullness * max(capacity, 1e-9)
            while len(takers) < len(costs) and costs[len(takers)] <= left:
                left -= costs[len(takers)]
                takers.append(taker)
        return takers

    too_low = 0.0
    enough = 2 * (sum(costs) + 1) / max(1e-9, *capacities)
    for _ in range(_BISECTIONS):
        middle = (too_low + enough) / 2
        if len(fill(middle)) == len(costs):
            enough = middle
        else:
            too_low = middle
    return fill(enough)


def runs_by_proportion(count: int, proportions: Sequence[float]) -> list[int]:
    """Returns each item's taker, as llama.cpp's -ts has it."""
    ends = list(itertools.accumulate(proportions))
    takers = []
    for item in range(count):
        takers.append(next(taker for taker, end in enumerate(ends) if end * count > item * ends[-1]))
    return takers
