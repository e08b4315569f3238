"""The limits that a process sets for itself."""

import faulthandler
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from numoe.platform.windows.jobs import LIMIT_MEMORY, join_new_job
from numoe.platform.windows.memory import own_memory

OUT_OF_CPU_TIME = 1

_MOST_SOCKETS = 16384  # Windows itself has no such limit.


def limit_memory_growth(extra_bytes: int) -> None:
    join_new_job(LIMIT_MEMORY, own_memory().committed + extra_bytes)


def allow_most_open_files() -> None:
    """There is nothing to raise."""


def open_file_limit() -> int:
    return _MOST_SOCKETS


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """This counts the time on the clock."""
    end_within(seconds)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def end_within(seconds: float) -> None:
    """faulthandler has a thread of its own, which does not wait for Python's lock."""
    faulthandler.dump_traceback_later(seconds, file=_nowhere(), exit=True)


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)
