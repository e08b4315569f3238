"""This machine's NUMA nodes, CPUs, caches and memory."""

import re
from collections.abc import Iterable
from pathlib import Path

from numoe.platform.numa_node import NumaNode
from numoe.platform.system_files import ROOT, read_value

_SLOW_CAPACITY = 0.75  # A CPU with less than this part of the highest capacity is an efficiency core's.


def numa_nodes(root: Path = ROOT) -> list[NumaNode]:
    """Returns the nodes in the order of their numbers, which may have gaps. A kernel without NUMA has none."""
    folders = {}
    for folder in root.glob("sys/devices/system/node/node[0-9]*"):
        folders[int(folder.name.removeprefix("node"))] = folder
    numbers = sorted(folders)

    nodes = []
    for number in numbers:
        folder = folders[number]
        cpus = _parse_ranges(read_value(folder / "cpulist"))
        distances = [int(word) for word in read_value(folder / "distance").split()]
        nodes.append(NumaNode(number, cpus, _node_memory(folder), dict(zip(numbers, distances, strict=False))))
    return nodes


def unused_memory_on(node: int, root: Path = ROOT) -> int:
    """Returns the bytes of a node that hold nothing, not even cached files."""
    return _meminfo_bytes(read_value(root / f"sys/devices/system/node/node{node}/meminfo"), "MemFree")


def cpuset_memory_nodes(root: Path = ROOT) -> frozenset[int] | None:
    """Returns the nodes whose memory this process's cpuset allows, or None if the kernel does not say."""
    match = re.search(r"Mems_allowed_list:\s*(\S+)", read_value(root / "proc/self/status"))
    return _parse_ranges(match[1]) if match else None


def policy_memory_nodes(root: Path = ROOT) -> frozenset[int] | None:
    """Returns the nodes that a policy, such as that of `numactl -m`, keeps memory on, or None without a policy."""
    mappings = read_value(root / "proc/self/numa_maps")
    match = re.match(r"\S+ (?:bind|(?:weighted )?interleave)[^:\s]*:([0-9,-]+)", mappings)
    return _parse_ranges(match[1]) if match else None


def available_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can be had now without swapping."""
    return _meminfo_bytes(read_value(root / "proc/meminfo"), "MemAvailable")


def physical_cores(cpus: Iterable[int], root: Path = ROOT) -> list[tuple[int, ...]]:
    """Groups logical CPUs by the core that they are hardware threads of. It keeps the order that they come in."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = read_value(_cpu_folder(cpu, root) / "topology/thread_siblings_list")
        cores.setdefault(siblings or f"only {cpu}", []).append(cpu)
    return [tuple(threads) for threads in cores.values()]


def efficiency_cpus(cpus: set[int], root: Path = ROOT) -> frozenset[int]:
    """Returns those of the CPUs that belong to efficiency cores. Intel lists them, and Arm gives each a capacity."""
    listed = _parse_ranges(read_value(root / "sys/devices/cpu_atom/cpus"))
    capacities = {cpu: int(read_value(_cpu_folder(cpu, root) / "cpu_capacity") or 0) for cpu in cpus}
    threshold = _SLOW_CAPACITY * max(capacities.values(), default=0)
    return frozenset(cpu for cpu in cpus if cpu in listed or capacities[cpu] < threshold)


def cpu_flags(root: Path = ROOT) -> frozenset[str]:
    """Returns the CPU's features, under Linux's names for them."""
    match = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", read_value(root / "proc/cpuinfo"))
    return frozenset(match[1].split()) if match else frozenset()


def last_level_cache_bytes(cpus: Iterable[int], root: Path = ROOT) -> int:
    """Returns how much cache these CPUs have between them. A cache that several of them share counts once."""
    sizes = {}
    for cpu in cpus:
        kibibytes = re.fullmatch(r"(\d+)K", _of_last_level_cache(cpu, "size", root))
        sizes[last_level_cache_of(cpu, root)] = int(kibibytes[1]) << 10 if kibibytes else 0
    return sum(sizes.values())


def last_level_cache_of(cpu: int, root: Path = ROOT) -> int:
    """Names a CPU's last-level cache by the lowest CPU that shares it. The result is 0 if the kernel does not say."""
    return min(_parse_ranges(_of_last_level_cache(cpu, "shared_cpu_list", root)), default=0)


def is_wsl(root: Path = ROOT) -> bool:
    return "microsoft" in read_value(root / "proc/version").lower()


def _cpu_folder(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _of_last_level_cache(cpu: int, name: str, root: Path) -> str:
    levels = sorted(_cpu_folder(cpu, root).glob("cache/index[0-9]"))
    return read_value(levels[-1] / name) if levels else ""


def _parse_ranges(text: str) -> frozenset[int]:
    """Reads a list that the kernel wrote, such as "0-3,8"."""
    numbers: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        numbers.update(range(int(first), int(last or first) + 1))
    return frozenset(numbers)


def _meminfo_bytes(meminfo: str, key: str) -> int:
    match = re.search(rf"\b{key}:\s*(\d+) kB", meminfo)
    return int(match[1]) << 10 if match else 0


def _node_memory(folder: Path) -> int:
    meminfo = read_value(folder / "meminfo")
    held = sum(_meminfo_bytes(meminfo, key) for key in ("AnonPages", "Shmem", "SUnreclaim"))
    # MemTotal counts reserved huge pages, but only hugetlbfs gets them.
    for pool in folder.glob("hugepages/hugepages-*kB"):
        page_bytes = int(re.sub(r"\D", "", pool.name)) << 10
        held += int(read_value(pool / "nr_hugepages") or 0) * page_bytes
    return max(0, _meminfo_bytes(meminfo, "MemTotal") - held)
