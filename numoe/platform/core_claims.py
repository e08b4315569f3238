"""Tells the numoe processes of one machine which CPUs another is spinning on."""

import errno
import os
import socket
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

# A claim is the name of an abstract socket, so even SIGKILL gives it up. A process may claim a CPU many times.
_sockets: dict[int, socket.socket] = {}
_counts: Counter[int] = Counter()


@contextmanager
def claiming(cpus: Iterable[int]) -> Iterator[list[int]]:
    """Gives those of the CPUs that another process has claimed. If there are any, this claims none."""
    taken = []
    with ExitStack() as claims:
        for cpu in cpus:
            try:
                claims.enter_context(_claim(cpu))
            except OSError as error:  # Any other error says nothing about the CPU.
                if error.errno == errno.EADDRINUSE:
                    taken.append(cpu)
        if taken:
            claims.close()
        yield taken


@contextmanager
def _claim(cpu: int) -> Iterator[None]:
    if not _counts[cpu]:
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0numoe-cpu-{os.environ.get('NUMOE_CORE_GROUP', '')}-{cpu}")
            _sockets[cpu] = claim.dup()
    _counts[cpu] += 1
    try:
        yield
    finally:
        _counts[cpu] -= 1
        if not _counts[cpu]:
            _sockets.pop(cpu).close()
