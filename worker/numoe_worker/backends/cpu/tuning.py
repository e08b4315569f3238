"""Chooses between ways of doing the same products, by timing them on a worker's own weights.

Every way gives the same bits, so no choice here changes a result.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from numoe.checkpoint.weight_types import CODED, FLOATS, NATIVE, Q8_0, WeightType
from numoe.v1.control_pb2 import Tuning
from numoe_native import lib
from numoe_worker.backends.cpu.timing import ProductTimer
from numoe_worker.backends.host.runtime import Runtime

NEVER = lib.NM_MAX_ROWS + 1  # No product has this many rows.

# No trial starts after these times. Together they leave room for the last trials within 0.3 s.
_READING_SECONDS = 0.12
_TILE_SECONDS = 0.1

# Each is a number of streams, and the bytes that each stream is prefetched beyond what is needed next.
_READINGS = ((1, 1024), (1, 3072), (2, 0), (2, 512), (2, 1536), (4, 0), (4, 512))
_LEAST_READ_BYTES = 64 << 20  # Fewer weights would stay in the caches, which says nothing about memory.
_READ_MATRIX_BYTES = 1 << 20
_LEAST_ROUNDS = 3
_LEAST_GAIN = 1.03  # A smaller gain is within the noise, and the instruction set's own default stays.

_TILE_ROWS = (64, 32, 16, 12, 8, 6, 4, 3, 2)
_TILE_ROUNDS = 3
_PANELS_PER_THREAD = 4


def tune(runtime: Runtime, matrices: Iterable[Any]) -> Tuning:
    """Sets the runtime's choices for these NmMatrix values, and says what they are."""
    started = time.perf_counter()
    groups = _groups_of(matrices)
    tuning = Tuning(is_reading_timed=_choose_reading(runtime, groups))
    reading = lib.nm_reading(runtime.handle)
    tuning.read_streams = reading.streams
    tuning.prefetch_bytes = reading.lead
    if runtime.isa == "amx":
        tuning.tile_rows.update(_choose_tile_rows(runtime, groups))
    tuning.seconds = time.perf_counter() - started
    return tuning


def has_choice_of_unit(kind: WeightType) -> bool:
    """Floats and Q8_0 have no choice, because only their single rows can leave the tiles with the same bits."""
    return kind not in FLOATS and kind != Q8_0


def _kind_of(group: Sequence[Any]) -> WeightType:
    return NATIVE[group[0].type]


def _bytes_of(group: Sequence[Any]) -> int:
    return _kind_of(group).bytes_for(group[0].depth * sum(matrix.columns for matrix in group))


def _groups_of(matrices: Iterable[Any]) -> list[list[Any]]:
    """The quantised matrices by type, depth and layout, with the largest group first."""
    groups = defaultdict(list)
    for matrix in matrices:
        groups[matrix.type, matrix.depth, bool(matrix.stride)].append(matrix)
    quantised = [group for group in groups.values() if _kind_of(group) not in FLOATS]
    return sorted(quantised, key=_bytes_of, reverse=True)


def _choose_reading(runtime: Runtime, groups: Sequence[Sequence[Any]]) -> bool:
    """Returns whether there were enough weights, and enough time, to time the candidates."""
    # Only these are read side by side.
    group = next((group for group in groups if _kind_of(group) not in CODED and not group[0].stride), None)
    if group is None:
        return False
    column_bytes = _kind_of(group).bytes_for(group[0].depth)
    panels = max(_READ_MATRIX_BYTES // (lib.NM_PANEL * column_bytes), runtime.threads)
    columns = panels * lib.NM_PANEL
    if column_bytes * sum(min(matrix.columns, columns) for matrix in group) < _LEAST_READ_BYTES:
        return False

    timer = ProductTimer(runtime, group, columns, most_rows=1)
    own = lib.nm_reading(runtime.handle)
    default = (own.streams, own.lead)
    rates: dict[tuple[int, int], list[float]] = {reading: [] for reading in (default, *_READINGS)}
    deadline = time.perf_counter() + _READING_SECONDS
    while time.perf_counter() < deadline:
        for reading, measured in rates.items():
            if time.perf_counter() < deadline:
                lib.nm_set_reading(runtime.handle, reading)
                measured.append(timer.rate(rows=1))

    is_timed = all(len(measured) >= _LEAST_ROUNDS for measured in rates.values())
    chosen = default
    if is_timed:
        medians = {reading: statistics.median(measured) for reading, measured in rates.items()}
        medians[default] *= _LEAST_GAIN
        chosen = max(medians, key=lambda reading: medians[reading])
    lib.nm_set_reading(runtime.handle, chosen)
    return is_timed


def _choose_tile_rows(runtime: Runtime, groups: Sequence[Sequence[Any]]) -> dict[str, int]:
    """For each type, the fewest rows that go to the tiles, or 0 if none do."""
    deadline = time.perf_counter() + _TILE_SECONDS
    chosen = {}
    for group in groups:
        kind = _kind_of(group)
        if kind.name in chosen or not has_choice_of_unit(kind):
            continue
        if not runtime.is_isa_forced and time.perf_counter() < deadline:
            lib.nm_set_tile_rows(runtime.handle, kind.number, _fewest_winning_rows(runtime, group, deadline))
        rows = lib.nm_tile_rows(runtime.handle, kind.number)
        chosen[kind.name] = 0 if rows == NEVER else rows
    return chosen


def _fewest_winning_rows(runtime: Runtime, group: Sequence[Any], deadline: float) -> int:
    """Goes down from many rows, until the tiles lose or the time is up."""
    columns = _PANELS_PER_THREAD * runtime.threads * lib.NM_PANEL
    timer = ProductTimer(runtime, group[:1], columns, most_rows=_TILE_ROWS[0])

    def best_rate(rows: int, tile_rows: int) -> float:
        """The best round leaves out the tile unit's waking up, and the first reading of a mapped file."""
        lib.nm_set_tile_rows(runtime.handle, group[0].type, tile_rows)
        return max(timer.rate(rows, matrix_count=1) for _ in range(_TILE_ROUNDS))

    fewest: int = NEVER
    for rows in _TILE_ROWS:
        if best_rate(rows, tile_rows=rows) <= best_rate(rows, tile_rows=NEVER):
            break
        fewest = rows
        if time.perf_counter() >= deadline:
            break
    return fewest
