"""Bounds the number of requests that the service has taken on, and tells when it has none."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from numoe.errors import BusyError

STALL_SECONDS = 60  # A client that reads nothing of its stream for this long loses the stream, and its place.


class Capacity:
    """A request holds a place for each of its sequences, from its arrival until its client has the whole reply."""

    def __init__(self, places: int) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._places = places
        self._taken = 0

    @contextmanager
    def holding(self, count: int = 1) -> Iterator[None]:
        """An idle service takes any request, even one that needs more places than there are."""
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
