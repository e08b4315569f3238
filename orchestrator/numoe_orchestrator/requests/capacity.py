"""Bounds the work that the service has taken on, and lets it run out."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from numoe.errors import BusyError

STALL_SECONDS = 60  # A client that takes nothing of its stream for this long loses it, and its place.


class Admission:
    """A request has a place for each answer, from its arrival until its client has the last piece."""

    def __init__(self, places: int) -> None:
        self.idle = asyncio.Event()
        self._places, self._taken = places, 0
        self.idle.set()

    @contextmanager
    def holding(self, count: int = 1) -> Iterator[None]:
        if self._taken and self._taken + count > self._places:
            raise BusyError(f"The queue is full: the service has {self._taken} requests. Try again later.")
        self._taken += count
        self.idle.clear()
        try:
            yield
        finally:
            self._taken -= count
            if not self._taken:
                self.idle.set()
