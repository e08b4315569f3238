"""The limits that a process sets for itself."""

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


def allow_most_open_files() -> None:
    """The usual limit of 1,024 is there for programs that call select, and is less than the queue of requests."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Ends the process if the block takes longer. Nothing handles the signal, so it also ends a call into C."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def end_within(seconds: int) -> None:
    """Ends the process after so long, whatever its threads are doing."""
    signal.alarm(seconds)
