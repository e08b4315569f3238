"""This machine's NUMA nodes, CPUs, caches and memory."""

import ctypes
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from numoe.platform.numa_node import NumaNode
from numoe.platform.system_files import ROOT
from numoe.platform.windows.api import attempt, call, quads
from numoe.platform.windows.memory import system_memory
from numoe.platform.windows.processor_records import Cache, Processors, read_records

_ALL_RELATIONS = 0xFFFF
_FEATURES = {"sse4_1": 37, "avx2": 40, "avx512bw": 41}  # Windows does not tell of VNNI.
_TILE_DATA = 1 << 18


@cache
def processors() -> Processors:
    size = ctypes.c_uint32()
    attempt("GetLogicalProcessorInformationEx", _ALL_RELATIONS, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    call("GetLogicalProcessorInformationEx", _ALL_RELATIONS, records, ctypes.byref(size))
    return read_records(records.raw[: size.value])


def numa_nodes(root: Path = ROOT) -> list[NumaNode]:
    nodes = processors().nodes
    return [NumaNode(number, nodes[number], unused_memory_on(number), distances={}) for number in sorted(nodes)]


def unused_memory_on(node: int, root: Path = ROOT) -> int:
    """Windows counts cached files as free."""
    available = quads(1)
    if len(processors().nodes) > 1 and attempt("GetNumaAvailableMemoryNodeEx", node, available):
        return int(available[0])
    return available_memory() // len(processors().nodes)


def cpuset_memory_nodes(root: Path = ROOT) -> frozenset[int] | None:
    return None


def policy_memory_nodes(root: Path = ROOT) -> frozenset[int] | None:
    return None


def available_memory(root: Path = ROOT) -> int:
    return system_memory().available


def physical_cores(cpus: Iterable[int], root: Path = ROOT) -> list[tuple[int, ...]]:
    core_of = {cpu: core.cpus for core in processors().cores for cpu in core.cpus}
    cores: dict[frozenset[int], list[int]] = {}
    for cpu in cpus:
        cores.setdefault(core_of[cpu], []).append(cpu)
    return [tuple(threads) for threads in cores.values()]


def efficiency_cpus(cpus: set[int], root: Path = ROOT) -> frozenset[int]:
    cores = processors().cores
    fastest = max(core.performance_class for core in cores)
    return frozenset(cpu for core in cores if core.performance_class < fastest for cpu in core.cpus & cpus)


def cpu_flags(root: Path = ROOT) -> frozenset[str]:
    flags = {name for name, number in _FEATURES.items() if attempt("IsProcessorFeaturePresent", number)}
    if attempt("GetEnabledXStateFeatures") & _TILE_DATA:
        flags.add("amx_bf16")
    return frozenset(flags)


def last_level_cache_bytes(cpus: Iterable[int], root: Path = ROOT) -> int:
    return sum(cache.size for cache in set(map(_last_level_cache, cpus)))


def last_level_cache_of(cpu: int, root: Path = ROOT) -> int:
    return min(_last_level_cache(cpu).cpus, default=0)


def is_wsl(root: Path = ROOT) -> bool:
    return False


def _last_level_cache(cpu: int) -> Cache:
    caches = (each for each in processors().caches if cpu in each.cpus)
    return max(caches, key=lambda each: each.level, default=Cache(frozenset(), 0, 0))
