"""Bounds the number of requests that the service has taken on, and tells when it has none."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from numoe.errors import BusyError
from numoe_orchestrator.requests.keyring import ApiKey

STALL_SECONDS = 60  # A client that reads nothing of its stream for this long loses the stream, and its place.


class Capacity:
    """A request holds a place for each of its sequences, from its arrival until its client has the whole reply."""

    def __init__(self, places: int) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._places = places
        self._taken = 0
        self._requests_by_secret: Counter[str] = Counter()

    @contextmanager
    def holding_for(self, key: ApiKey, count: int = 1) -> Iterator[None]:
        """Holds places as `holding` does, and also counts the request against its key's own limit."""
        if key.max_requests and self._requests_by_secret[key.secret] >= key.max_requests:
            raise BusyError(f"This API key may have {key.max_requests} requests at once. Try again later.")
        self._requests_by_secret[key.secret] += 1
        try:
            with self.holding(count):
                yield
        finally:
            self._requests_by_secret[key.secret] -= 1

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
