"""The memory of a CPU worker's matrices. It outlasts a plan, so that the next plan loads only what is new."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from numoe_native import ffi
from numoe_worker.backends.host.memory import Arena, address_of


class Place(NamedTuple):
    data: Any  # This is a uint8_t *.
    is_filled: bool


class WeightMemory:
    """For each plan, call `start_plan`, then `place` for every weight, then `free_the_rest`, and then `note_filled`."""

    def __init__(self) -> None:
        self._arena = Arena(will_be_filled=True)
        self._filled: dict[Hashable, range] = {}  # The values are addresses.
        self._placed: dict[Hashable, range] = {}

    @property
    def filled_bytes(self) -> int:
        return sum(map(len, self._filled.values()))

    def start_plan(self) -> None:
        self._placed = {}

    def place(self, contents: Hashable, size: int) -> Place:
        """Equal values of `contents` must stand for the same bytes."""
        if contents in self._filled:
            self._placed[contents] = self._filled[contents]
        elif contents not in self._placed:
            start = address_of(self._arena.allocate(size))
            self._placed[contents] = range(start, start + size)
        return Place(ffi.cast("uint8_t *", self._placed[contents].start), contents in self._filled)

    def free_the_rest(self) -> None:
        self._filled = {contents: place for contents, place in self._filled.items() if contents in self._placed}
        self._arena.keep_only(self._placed.values())

    def note_filled(self) -> None:
        self._filled = dict(self._placed)
