"""Divides things that come in whole units among takers of unequal weight."""

import itertools
from collections.abc import Iterable, Sequence


class Dealer:
    """Each deal is as near to the weights as units allow, and the odd units go to whoever has had too little."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._parts = [weight / sum(weights) for weight in weights]
        self._owed = [0.0] * len(weights)

    def deal(self, units: int, cost: float = 1) -> list[int]:
        dues = [units * part for part in self._parts]
        counts = [int(due + 1e-9) for due in dues]
        owed = self._owed = [o + cost * (due - n) for o, due, n in zip(self._owed, dues, counts, strict=True)]
        for taker in sorted(range(len(counts)), key=lambda i: -round(owed[i], 9))[: units - sum(counts)]:
            counts[taker] += 1
            owed[taker] -= cost
        return counts


def spans(counts: Iterable[int], unit: int, total: int) -> list[range]:
    """Consecutive parts of `total`, of so many units each. The last unit may be short."""
    ends = [min(total, unit * end) for end in itertools.accumulate(counts, initial=0)]
    return list(map(range, ends, ends[1:]))


def runs_within(costs: Sequence[float], capacities: Sequence[float]) -> list[int]:
    """For each item in turn, its taker. The fullest taker is as little full as can be."""

    def fill(fullness: float) -> list[int]:
        takers: list[int] = []
        for taker, capacity in enumerate(capacities):
            room = fullness * max(capacity, 1e-9)
            while len(takers) < len(costs) and (room := room - costs[len(takers)]) >= 0:
                takers.append(taker)
        return takers

    low, high = 0.0, 2 * (sum(costs) + 1) / max(1e-9, *capacities)
    for _ in range(20 if len(capacities) > 1 else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if len(fill(middle)) == len(costs) else (middle, high)
    return fill(high)


def runs_by_proportion(count: int, proportions: Sequence[float]) -> list[int]:
    """For each item in turn, its taker, as llama.cpp's -ts has it."""
    ends = list(itertools.accumulate(proportions))
    return [next(t for t, end in enumerate(ends) if end * count > item * ends[-1]) for item in range(count)]
