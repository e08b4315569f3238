"""The C library's threads and kernels, set up as a worker's plan says."""

import operator
import os
from pathlib import Path

import numoe_native
from numoe.errors import InputError, NumoeError, UnavailableError
from numoe.plan import WorkerPlan
from numoe.platform.processes import allow_cpus, allowed_cpus
from numoe.platform.system_files import ROOT
from numoe.platform.topology import last_level_cache_of
from numoe_native import ffi, lib

_FAILURES: dict[int, tuple[type[NumoeError], str]] = {
    lib.NM_STOPPED: (UnavailableError, "The worker is stopping."),
    lib.NM_TIMED_OUT: (UnavailableError, "Another worker did not answer a call in time."),
    lib.NM_STALE: (UnavailableError, "Another worker holds a different plan."),
    lib.NM_NO_MEMORY: (NumoeError, "The worker ran out of memory. Lower -ub."),
    lib.NM_DEVICE_FAILED: (UnavailableError, "A GPU was lost, or ran out of memory. The log has its driver's words."),
    lib.NM_READ_FAILED: (InputError, "The model file could not be read to its end. It may have changed while loading."),
}


def check(status: int) -> None:
    """Raises the error that an NmStatus stands for."""
    if status != lib.NM_OK:
        kind, message = _FAILURES[status]
        raise kind(message)


class Runtime:
    """The thread that makes this becomes the first compute thread, and only that thread may run anything."""

    def __init__(self, plan: WorkerPlan) -> None:
        self.notices: list[str] = []
        self.threads = plan.threads
        self.cpus = plan.cpus
        self.numa_node = plan.numa_node
        self.isa = plan.isa or numoe_native.default_isa()
        self.is_isa_forced = plan.isa is not None
        _check_usable(self.isa)
        if plan.memory_nodes:
            self._bind_memory(plan)

        is_pinned = plan.exclusive and len(plan.cpus) == plan.threads
        self._pinned_cpus = cpus_by_cache(plan) if is_pinned else ffi.NULL
        self._cpus_before_pinning = allowed_cpus()
        handle = lib.nm_runtime_new(numoe_native.ISAS[self.isa], plan.threads, self._pinned_cpus, plan.exclusive)
        if not handle:
            raise self._no_threads()
        self.handle = ffi.gc(handle, lib.nm_runtime_free)
        if not self.is_isa_forced and not plan.is_gpu:
            self._explain_fallback(plan.name)

    @property
    def vector_isa(self) -> str:
        return "avx512-vnni" if self.isa == "amx" else self.isa

    def stop(self) -> None:
        """Any thread may call this."""
        lib.nm_runtime_stop(self.handle)

    def end_threads(self) -> None:
        """Ends all threads but the caller, and unpins the caller, so that the process can fork."""
        lib.nm_runtime_end_threads(self.handle)
        allow_cpus(self._cpus_before_pinning)

    def resume(self) -> None:
        """Undoes `stop` and `end_threads`. After the latter, the calling thread becomes the first compute thread."""
        if not lib.nm_runtime_start_threads(self.handle, self._pinned_cpus):
            raise self._no_threads()
        lib.nm_runtime_resume(self.handle)

    def _no_threads(self) -> NumoeError:
        return NumoeError(f"The system refused to start {self.threads} threads. Lower -t.")

    def _bind_memory(self, plan: WorkerPlan) -> None:
        error = lib.nm_bind_memory(plan.memory_nodes, len(plan.memory_nodes))
        if error:
            self.notices.append(f"{plan.name} cannot bind its memory to node {plan.numa_node}: {os.strerror(error)}.")

    def _explain_fallback(self, name: str) -> None:
        reason = numoe_native.obstacle("amx")
        if reason and not reason.startswith(("the CPU has no AMX", "this is not")):
            self.notices.append(f"{name} falls back from AMX to {self.isa}: {reason}.")


def cpus_by_cache(plan: WorkerPlan, root: Path = ROOT) -> list[tuple[int, int]]:
    """Returns each thread's CPU with its cache, so that threads which share a cache are neighbours.

    The threads that take part in every step come first, and keep the plan's first CPUs.
    """
    always_used = min(plan.generation_threads or plan.threads, plan.batch_threads or plan.threads)
    cpus = [(cpu, last_level_cache_of(cpu, root)) for cpu in plan.cpus]
    by_cache = operator.itemgetter(1)
    return sorted(cpus[:always_used], key=by_cache) + sorted(cpus[always_used:], key=by_cache)


def _check_usable(isa: str) -> None:
    reason = numoe_native.obstacle(isa) if isa in numoe_native.ISAS else "there is no such thing"
    if reason:
        usable = ", ".join(numoe_native.usable_isas())
        raise InputError(f"Cannot use --isa {isa}: {reason}. This machine runs {usable}.")
