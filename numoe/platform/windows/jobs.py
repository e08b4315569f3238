"""Job objects, which set limits on a process and on all that it starts."""

import ctypes

from numoe.platform.windows.api import THIS_PROCESS, call, quads

KILL_ON_CLOSE = 0x2000
LIMIT_MEMORY = 0x100

_EXTENDED_LIMITS = 9
_FLAGS_AT = 2
_PROCESS_MEMORY_AT = 14


def join_new_job(flags: int, memory_limit: int = 0) -> None:
    """Only this process has the job's handle, which closes when it ends, however it does."""
    limits = quads(18)
    limits[_FLAGS_AT] = flags
    limits[_PROCESS_MEMORY_AT] = memory_limit
    job = call("CreateJobObjectW", None, None)
    call("SetInformationJobObject", job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
    call("AssignProcessToJobObject", job, THIS_PROCESS)
