"""Limits that a process puts on itself before it runs a program that it does not trust."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OUT_OF_CPU_TIME = -signal.SIGPROF  # This is the exit status that a parent sees when `cpu_time_limit` ends its child.


def limit_memory_growth(extra_bytes: int) -> None:
    """Makes allocations fail once the address space has grown by so much. A tighter limit stays in force."""
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = mapped_pages * resource.getpagesize() + extra_bytes
    current_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if current_limit == resource.RLIM_INFINITY or current_limit >= limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Ends the process if the block takes longer. Nothing handles the signal, so it also ends a call into C."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
