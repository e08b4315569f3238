"""Where a process may run, and how another on this host reaches it."""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress


def allowed_cpus() -> set[int]:
    """Returns the logical CPUs that this thread may use."""
    return os.sched_getaffinity(0)


def allow_cpus(cpus: Iterable[int], pid: int = 0) -> None:
    """Moves a process, or by default this thread, to those of the CPUs that the system permits. It may permit none."""
    with suppress(OSError):
        os.sched_setaffinity(pid, cpus)


def new_local_address() -> str:
    """Returns a gRPC address that only this host can reach. It is no file, so even SIGKILL leaves nothing behind."""
    return f"unix-abstract:numoe-{secrets.token_hex(8)}"
