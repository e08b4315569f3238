"""Decides which experts a GPU's cache should hold, from how often the recent rows were routed to each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numoe.limits import EXPERT_MEMORY_ROWS

# A copy costs as much as many uses. So a newcomer must lead the expert that it replaces by this fraction of the rows.
_LEAD = 0.16


class Swap(NamedTuple):
    layer: int
    newcomer: int
    leaver: int


class CachePolicy:
    """Its arrays are [layer, expert]."""

    def __init__(
        self, is_cacheable: NDArray[np.bool_], top_k: int, memory_rows: float = EXPERT_MEMORY_ROWS, lead: float = _LEAD
    ) -> None:
        self._is_cacheable = is_cacheable
        self._top_k = top_k
        self._memory_rows = memory_rows
        self._lead = lead
        # This is the fraction of recent rows that were routed to each expert. At first all are taken to be alike.
        self._use = np.full(is_cacheable.shape, top_k / is_cacheable.shape[1])

    def note(self, routed_rows: NDArray[np.uint32]) -> None:
        rows = routed_rows.sum(axis=1, keepdims=True) / self._top_k
        kept = np.exp(-rows / self._memory_rows)
        self._use = kept * self._use + (1 - kept) * routed_rows / np.maximum(1, rows)

    def swaps(self, is_held: NDArray[np.bool_]) -> list[Swap]:
        """Returns at most one swap for each layer, the most useful first."""
        of_missing = np.where(self._is_cacheable & ~is_held, self._use, -np.inf)
        of_held = np.where(is_held, self._use, np.inf)
        leads = of_missing.max(axis=1) - of_held.min(axis=1)
        layers = np.argsort(-leads, kind="stable")[: np.count_nonzero(leads > self._lead)]
        newcomers = of_missing[layers].argmax(axis=1)
        leavers = of_held[layers].argmin(axis=1)
        return list(map(Swap, layers.tolist(), newcomers.tolist(), leavers.tolist()))
