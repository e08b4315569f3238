"""Where a process may run, how it is copied, and how another process on this host reaches it."""

import ctypes
import errno
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

CAN_FORK = True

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


def hold_name(name: str) -> Callable[[], None] | None:
    """Takes a name until the result is called or the process ends. Returns None if another process has it."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0{name}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        return claim.dup().close


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that Ctrl-C does not reach. The options are Popen's."""
    return subprocess.Popen(command, process_group=0, **options)


def start_with_line(command: Sequence[str], line: socket.socket, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Starts a child, which finds the socket with `inherited_line`."""
    return start_child(command, stdin=line.fileno(), stdout=subprocess.DEVNULL, env=env)


def inherited_line() -> Connection:
    """Returns the socket that came as standard input. It is moved from there, so that a fork can close it."""
    line = Connection(os.dup(sys.stdin.fileno()))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return line


def send_descriptor(line: Connection, descriptor: int, pid: int) -> None:
    """Gives the process at the line's other end a descriptor of its own for the same thing."""
    send_handle(line, descriptor, pid)


def receive_descriptor(line: Connection) -> int:
    return recv_handle(line)


def kill_process(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def become(command: Sequence[str]) -> NoReturn:
    """Runs another program in this process's place."""
    os.execv(command[0], list(command))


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
