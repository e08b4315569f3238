"""The part of this machine that the process may use, read once into a value."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_CPU = 8191

Core = tuple[int, ...]  # its hardware threads


@dataclass(frozen=True)
class Node:
    number: int
    cores: tuple[Core, ...]
    memory: int  # bytes; 0 if it has none, or none that we may use


@dataclass(frozen=True)
class Hardware:
    nodes: tuple[Node, ...]  # those with a CPU that we may use
    memory: int  # bytes that can be had now, within any cgroup's limit
    cpu_quota: float | None = None  # in CPUs
    is_wsl: bool = False


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Linux's list format: "0-3,8"."""
    cpus: set[int] = set()
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_CPU:
            raise ValueError(f"{text!r:.60} is not a list of CPUs up to {MAX_CPU}, like 0-7,16-23.")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cpus))


def format_cpu_list(cpus: list[int]) -> str:
    firsts = [cpu for cpu in sorted(cpus) if cpu - 1 not in cpus]
    lasts = [cpu for cpu in sorted(cpus) if cpu + 1 not in cpus]
    return ",".join(
        f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )


def read_hardware(root: Path = Path("/"), allowed: set[int] | None = None) -> Hardware:
    """`allowed` defaults to the affinity that the process inherited."""
    allowed = allowed or os.sched_getaffinity(0)
    system = root / "sys/devices/system"
    available = _kibibytes(_read(root / "proc/meminfo"), "MemAvailable")
    usable = re.search(r"Mems_allowed_list:\s*(\S+)", _read(root / "proc/self/status"))
    nodes = []
    for folder in system.glob("node/node[0-9]*"):
        number = int(folder.name.removeprefix("node"))
        has_memory = not usable or number in parse_cpu_list(usable[1])
        if cpus := allowed.intersection(parse_cpu_list(_read(folder / "cpulist"))):
            nodes.append(
                Node(number, _cores(system, cpus), _kibibytes(_read(folder / "meminfo"), "MemTotal") * has_memory)
            )
    quotas, limits = zip(*_cgroup_limits(root), strict=True)
    return Hardware(
        nodes=tuple(sorted(nodes, key=lambda node: node.number)) or (Node(0, _cores(system, allowed), 0),),
        memory=min([available, *filter(None, limits)]),
        cpu_quota=min(filter(None, quotas), default=None),
        is_wsl="microsoft" in _read(root / "proc/version").lower(),
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _kibibytes(meminfo: str, key: str) -> int:
    match = re.search(rf"{key}:\s*(\d+) kB", meminfo)
    return int(match[1]) << 10 if match else 0


def _cores(system: Path, cpus: set[int]) -> tuple[Core, ...]:
    cores: dict[object, list[int]] = defaultdict(list)
    for cpu in sorted(cpus):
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
        memory = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        yield int(quota[1]) / int(quota[2]) if quota else None, int(memory) if memory.isdigit() else None
