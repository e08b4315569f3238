"""Keeps a remote worker to one service, so that two services do not take it from each other in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from numoe.errors import UnavailableError


class Claims:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._services: list[str] = []  # A service whose link was cut may claim again before its old claim has ended.

    def is_free_for(self, service: str) -> bool:
        return all(holder == service for holder in tuple(self._services))

    @contextmanager
    def held_by(self, service: str) -> Iterator[None]:
        with self._lock:
            if not self.is_free_for(service):
                raise UnavailableError("It serves another service.")
            self._services.append(service)
        try:
            yield
        finally:
            with self._lock:
                self._services.remove(service)
