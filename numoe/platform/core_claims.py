"""Tells the numoe processes of one machine which CPUs another is spinning on."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from numoe.platform.processes import hold_name

# A claim is a name that the system keeps, so even SIGKILL gives it up. A process may claim a CPU many times.
_releases: dict[int, Callable[[], None]] = {}
_counts: Counter[int] = Counter()


@contextmanager
def claiming(cpus: Iterable[int]) -> Iterator[list[int]]:
    """Gives those of the CPUs that another process has claimed. If there are any, this claims none."""
    taken = []
    with ExitStack() as claims:
        for cpu in cpus:
            with suppress(OSError):  # An error says nothing about the CPU.
                if _claim(cpu):
                    claims.callback(_release, cpu)
                else:
                    taken.append(cpu)
        if taken:
            claims.close()
        yield taken


def _claim(cpu: int) -> bool:
    if not _counts[cpu]:
        release = hold_name(f"numoe-cpu-{os.environ.get('NUMOE_CORE_GROUP', '')}-{cpu}")
        if release is None:
            return False
        _releases[cpu] = release
    _counts[cpu] += 1
    return True


def _release(cpu: int) -> None:
    _counts[cpu] -= 1
    if not _counts[cpu]:
        _releases.pop(cpu)()
