"""Where a process may run, how it is copied, and how another on this host reaches it."""

import ctypes
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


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


def fork_orphan(name: str) -> bool:
    """Copies this process, and returns True in the copy. The copy's parent is the process that adopts orphans."""
    middle = os.fork()
    if middle:
        os.waitpid(middle, 0)
        return False
    if os.fork():
        os._exit(0)
    name_process(name)
    return True


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent has ended. An emulator may refuse."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def name_process(name: str) -> None:
    """Sets the name that top shows, of at most 15 characters."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)
