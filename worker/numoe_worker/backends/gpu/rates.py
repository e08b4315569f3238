"""Times a GPU's copies, for the planner."""

import math
import time
from collections.abc import Callable

TRIAL_BYTES = 128 << 20  # This is more than a GPU's caches hold.
_TRIALS = 3


def bytes_per_second(copy: Callable[[], None], size: int) -> float:
    """Returns the best trial's rate, rounded to a power of the root of 2 so that plans seldom move with noise."""
    seconds = []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        copy()
        seconds.append(time.perf_counter() - started)
    return float(2 ** (round(2 * math.log2(size / min(seconds))) / 2))
