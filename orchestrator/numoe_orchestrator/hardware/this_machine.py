"""Describes the part of this machine that the process may use."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from numoe.platform import cgroups, topology
from numoe.platform.numa_node import NumaNode
from numoe.platform.processes import allowed_cpus
from numoe.platform.system_files import ROOT
from numoe_orchestrator.hardware.machine import Core, Hardware, Node

# The best comes first. This serves estimates only: a worker finds out for itself what it may use.
_ISA_OF_FLAG = {
    "amx_bf16": "amx",
    "avx512_vnni": "avx512-vnni",
    "avx512bw": "avx512",
    "avx_vnni": "avx-vnni",
    "avx2": "avx2",
    "sse4_1": "sse4",
    "asimddp": "neon",
}


def read_hardware(root: Path = ROOT, allowed: set[int] | None = None, obey_policy: bool = True) -> Hardware:
    """`allowed` defaults to the CPUs that the process inherited. The policy is that of `numactl -m`."""
    allowed = allowed or allowed_cpus()
    slow_cpus = topology.efficiency_cpus(allowed, root)
    isa = _best_isa(root)
    numa_nodes = _nodes_with_usable_memory(root, obey_policy)

    nodes = []
    memory_only_nodes = []
    for numa_node in numa_nodes:
        cpus = allowed & numa_node.cpus
        if cpus:
            nodes.append(Node(numa_node.number, _cores(cpus, slow_cpus, root), numa_node.memory, isa))
        elif numa_node.memory:
            memory_only_nodes.append(numa_node)
    for spill_node in memory_only_nodes:
        _attach_to_nearest(spill_node, nodes)
    if not nodes:  # The kernel has no NUMA.
        nodes.append(Node(number=0, cores=_cores(allowed, slow_cpus, root), memory=0, isa=isa))

    return Hardware(
        nodes=tuple(nodes),
        memory=_usable_memory(numa_nodes, root),
        cpu_quota=cgroups.cpu_quota(root),
        is_wsl=topology.is_wsl(root),
        slow_cpus=slow_cpus,
    )


def _best_isa(root: Path) -> str:
    flags = topology.cpu_flags(root)
    for flag, isa in _ISA_OF_FLAG.items():
        if flag in flags:
            return isa
    return "portable"


def _cores(cpus: Set[int], slow_cpus: Set[int], root: Path) -> tuple[Core, ...]:
    """Performance cores come first."""
    fast_then_slow = sorted(cpus - slow_cpus) + sorted(cpus & slow_cpus)
    return tuple(topology.physical_cores(fast_then_slow, root))


def _nodes_with_usable_memory(root: Path, obey_policy: bool) -> list[NumaNode]:
    """Returns every node. A node whose memory this process may not use is given none."""
    restrictions = [topology.cpuset_memory_nodes(root)]
    if obey_policy:
        restrictions.append(topology.policy_memory_nodes(root))

    nodes = []
    for node in topology.numa_nodes(root):
        is_usable = all(permitted is None or node.number in permitted for permitted in restrictions)
        nodes.append(node if is_usable else replace(node, memory=0))
    return nodes


def _attach_to_nearest(spill_node: NumaNode, nodes: list[Node]) -> None:
    """Lets the nearest node that has memory of its own overflow into `spill_node`."""
    candidates = [node for node in nodes if node.memory]
    if not candidates:
        return
    nearest = min(candidates, key=lambda node: spill_node.distances.get(node.number, 0))
    nodes[nodes.index(nearest)] = replace(
        nearest,
        spill_nodes=(*nearest.spill_nodes, spill_node.number),
        spill_memory=nearest.spill_memory + spill_node.memory,
    )


def _usable_memory(numa_nodes: list[NumaNode], root: Path) -> int:
    memory = topology.available_memory(root)
    memory_of_nodes = sum(node.memory for node in numa_nodes)
    if memory_of_nodes:
        memory = min(memory, memory_of_nodes)
    cgroup_limit = cgroups.memory_limit(root)
    if cgroup_limit is not None:
        memory = min(memory, cgroup_limit)
    return memory
