"""Where a process may run, how it starts others, and how they reach it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from numoe.platform.windows.api import THIS_PROCESS, THIS_THREAD, attempt, call, last_error, quads
from numoe.platform.windows.jobs import KILL_ON_CLOSE, join_new_job
from numoe.platform.windows.processor_records import GROUP_CPUS, cpus_in, masks_of
from numoe.platform.windows.topology import processors

CAN_FORK = False

_LINE_VARIABLE = "NUMOE_LINE_HANDLE"
_ALREADY_EXISTS = 183
_MAY_DUPLICATE = 0x40
_MAY_SET_INFORMATION = 0x200
_SAME_ACCESS = 2


def allowed_cpus() -> set[int]:
    """A process's mask speaks of one group only. So on a machine that has several, all CPUs count as allowed."""
    every_cpu = processors().cpus
    if max(every_cpu) >= GROUP_CPUS:
        return every_cpu
    mask = quads(1)
    call("GetProcessAffinityMask", THIS_PROCESS, mask, quads(1))
    return set(cpus_in(mask[0], group=0))


def allow_cpus(cpus: Iterable[int], pid: int = 0) -> None:
    """A thread gets the group that has most of the CPUs. With several groups, another process is left as it is."""
    masks = masks_of(allowed_cpus().intersection(cpus))
    if not masks:
        return
    group = max(masks, key=lambda each: masks[each].bit_count())
    if not pid:
        attempt("SetThreadGroupAffinity", THIS_THREAD, quads(2, masks[group], group), None)
    elif max(processors().cpus) < GROUP_CPUS:
        with suppress(OSError), _opened(pid, _MAY_SET_INFORMATION) as process:
            call("SetProcessAffinityMask", process, masks[group])


def new_local_address() -> str:
    """Other users of the machine can connect to such a port, so only the worker's random token keeps them out."""
    return "127.0.0.1:0"


def hold_name(name: str) -> Callable[[], None] | None:
    release = partial(attempt, "CloseHandle", call("CreateMutexW", None, False, f"Local\\{name}"))
    if last_error() == _ALREADY_EXISTS:
        release()
        return None
    return release


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    adopt_orphans()
    return subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)


def start_with_line(command: Sequence[str], line: socket.socket, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    line.set_inheritable(True)
    return start_child(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env={**env, _LINE_VARIABLE: str(line.fileno())},
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [line.fileno()]}),
    )


def inherited_line() -> Connection:
    """Duplicating the handle makes it known to this process's Winsock."""
    return Connection(socket.dup(int(os.environ[_LINE_VARIABLE])))


def send_descriptor(line: Connection, descriptor: int, pid: int) -> None:
    theirs = quads(1)
    with _opened(pid, _MAY_DUPLICATE) as process:
        call("DuplicateHandle", THIS_PROCESS, descriptor, process, theirs, 0, False, _SAME_ACCESS)
    line.send_bytes(bytes(theirs))


def receive_descriptor(line: Connection) -> int:
    return int.from_bytes(line.recv_bytes(), "little")


def kill_process(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGTERM)  # Here this ends a process at once.


def become(command: Sequence[str]) -> NoReturn:
    """The program runs as a child, which shares the console and so gets Ctrl-C itself."""
    adopt_orphans()
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def fork_orphan(name: str) -> bool:
    raise OSError("Windows cannot fork")


@cache
def adopt_orphans() -> None:
    """From now on, every descendant ends with this process."""
    join_new_job(KILL_ON_CLOSE)


def name_process(name: str) -> None:
    """A process has its program's name."""


@contextmanager
def _opened(pid: int, access: int) -> Iterator[int]:
    handle = call("OpenProcess", access, False, pid)
    try:
        yield handle
    finally:
        call("CloseHandle", handle)
