"""Reads the part of this machine that the process may use."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from numoe_orchestrator.hardware.machine import Core, Hardware, Node
from numoe_orchestrator.hardware.number_lists import parse_list

# For estimates only: a worker finds out for itself what it may use.
_ISA_FLAGS = {
    "amx_bf16": "amx",
    "avx512_vnni": "avx512-vnni",
    "avx512bw": "avx512",
    "avx_vnni": "avx-vnni",
    "avx2": "avx2",
    "sse4_1": "sse4",
    "asimddp": "neon",
}


def read_hardware(root: Path = Path("/"), allowed: set[int] | None = None, obey_policy: bool = True) -> Hardware:
    """`allowed` defaults to the affinity that the process inherited. The policy is that of `numactl -m`."""
    allowed = allowed or os.sched_getaffinity(0)
    system, slow, isa = root / "sys/devices/system", _slow_cpus(root, allowed), _isa(root)
    folders = dict(sorted((int(f.name.removeprefix("node")), f) for f in system.glob("node/node[0-9]*")))
    usable = _usable_nodes(root, set(folders), obey_policy)
    memory = {number: _node_memory(folder) * (number in usable) for number, folder in folders.items()}
    nodes = [
        Node(number, _cores(system, cpus, slow), memory[number], isa)
        for number, folder in folders.items()
        if (cpus := allowed.intersection(parse_list(_read(folder / "cpulist"))))
    ]
    quotas, limits = zip(*_cgroup_limits(root), strict=True)
    available = _kibibytes(_read(root / "proc/meminfo"), "MemAvailable")
    return Hardware(
        nodes=_with_spill(nodes, memory, folders) or (Node(0, _cores(system, allowed, slow), 0, isa),),
        memory=min([available, *filter(None, (*limits, sum(memory.values())))]),
        cpu_quota=min(filter(None, quotas), default=None),
        is_wsl="microsoft" in _read(root / "proc/version").lower(),
        slow_cpus=slow,
    )


def largest_cache(cpus: tuple[int, ...], root: Path = Path("/")) -> int:
    """Bytes of last-level cache that these CPUs have between them."""
    caches = {}
    for cpu in cpus:
        for folder in sorted(root.glob(f"sys/devices/system/cpu/cpu{cpu}/cache/index[0-9]"))[-1:]:
            size = re.fullmatch(r"(\d+)K", _read(folder / "size"))
            caches[_read(folder / "shared_cpu_list")] = int(size[1]) << 10 if size else 0
    return sum(caches.values())


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _kibibytes(meminfo: str, key: str) -> int:
    match = re.search(rf"{key}:\s*(\d+) kB", meminfo)
    return int(match[1]) << 10 if match else 0


def _usable_nodes(root: Path, nodes: set[int], obey_policy: bool) -> set[int]:
    if cpuset := re.search(r"Mems_allowed_list:\s*(\S+)", _read(root / "proc/self/status")):
        nodes &= set(parse_list(cpuset[1]))
    policy = re.match(r"\S+ (?:bind|(?:weighted )?interleave)[^:\s]*:([0-9,-]+)", _read(root / "proc/self/numa_maps"))
    return nodes & set(parse_list(policy[1])) if policy and obey_policy else nodes


def _node_memory(folder: Path) -> int:
    """All but what others hold and the kernel cannot drop."""
    meminfo = _read(folder / "meminfo")
    held = sum(_kibibytes(meminfo, f" {key}") for key in ("AnonPages", "Shmem", "SUnreclaim"))
    for pool in folder.glob("hugepages/hugepages-*kB"):  # MemTotal counts these, but only hugetlbfs gets them.
        held += int(_read(pool / "nr_hugepages") or 0) * int(re.sub(r"\D", "", pool.name)) << 10
    return max(0, _kibibytes(meminfo, "MemTotal") - held)


def _with_spill(nodes: list[Node], memory: dict[int, int], folders: dict[int, Path]) -> tuple[Node, ...]:
    hosts = [index for index, node in enumerate(nodes) if node.memory]
    for number in sorted(memory.keys() - {node.number for node in nodes}) if hosts else ():
        distances = dict(zip(folders, map(int, _read(folders[number] / "distance").split()), strict=False))
        index = min(hosts, key=lambda host: distances.get(nodes[host].number, 0))
        if memory[number]:
            spill, size = (*nodes[index].spill_nodes, number), nodes[index].spill_memory + memory[number]
            nodes[index] = replace(nodes[index], spill_nodes=spill, spill_memory=size)
    return tuple(nodes)


def _isa(root: Path) -> str:
    flags = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", _read(root / "proc/cpuinfo"))
    return next((isa for flag, isa in _ISA_FLAGS.items() if flags and flag in flags[1].split()), "portable")


def _slow_cpus(root: Path, cpus: set[int]) -> frozenset[int]:
    """Intel lists its efficiency cores. Arm gives each CPU a capacity."""
    capacities = {cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus}
    small = {cpu for cpu, capacity in capacities.items() if capacity < 0.75 * max(capacities.values())}
    return frozenset(small | cpus.intersection(parse_list(_read(root / "sys/devices/cpu_atom/cpus"))))


def _cores(system: Path, cpus: set[int], slow: frozenset[int]) -> tuple[Core, ...]:
    """Performance cores first."""
    cores: dict[object, list[int]] = defaultdict(list)
    for cpu in sorted(cpus, key=lambda cpu: (cpu in slow, cpu)):
        cores[_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or cpu].append(cpu)
    return tuple(map(tuple, cores.values()))


def _cgroup_limits(root: Path) -> Iterator[tuple[float | None, int | None]]:
    """The CPU quota and memory limit of this process's cgroups and their ancestors, in version 1 or 2."""
    mount = root / "sys/fs/cgroup"
    folders = {mount}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(controllers, path.lstrip("/"))
        folders.update(mount / part for part in (own, *own.parents))
    for folder in folders:
        cpu = _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota = re.fullmatch(r"(\d+) (\d+)", cpu)
        # Above memory.high nothing is killed, but the kernel stalls whoever allocates.
        sizes = (_read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        memory = min((int(size) for size in sizes if size.isdigit()), default=None)
        yield int(quota[1]) / int(quota[2]) if quota else None, memory
