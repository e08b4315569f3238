"""The cores and the node of each worker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from numoe.errors import InputError
from numoe.plan import WorkerPlan, even_part
from numoe_orchestrator.config.deployment import Worker
from numoe_orchestrator.hardware.machine import Core, Gpu, Hardware, Node
from numoe_orchestrator.hardware.number_lists import format_list

_CORES_TO_SPARE_ONE = 8


def assign_cores(
    listed: Sequence[Worker], gpus: Mapping[int, Gpu], threads: int | None, hardware: Hardware
) -> tuple[WorkerPlan, ...]:
    """A GPU worker gets a core of its own where there are many. It can then wait for its calls by spinning."""
    drivers: dict[int, tuple[int, ...]] = {}
    claimed = {cpu for worker in listed for cpu in worker.cpus or ()}
    for index, gpu in gpus.items():
        node = max(hardware.nodes, key=lambda node: sum(map(claimed.isdisjoint, node.cores)))
        free = list(filter(claimed.isdisjoint, node.cores))
        if listed[index].cpus:
            drivers[index] = sum(_named_cores(listed[index], hardware), ())
        elif len(free) >= _CORES_TO_SPARE_ONE and not gpu.is_software and not _is_rationed(hardware):
            drivers[index] = free[-1][:1]
            claimed.update(free[-1])
    cpu_workers = _cpu_workers([worker for worker in listed if worker.kind == "cpu"], claimed, threads, hardware)
    workers = [
        WorkerPlan(w.name, drivers.get(index, ()), 1, False, kind=w.kind, device=w.device or 0)
        if index in gpus
        else cpu_workers.pop(0)
        for index, w in enumerate(listed)
    ]
    taken = Counter(cpu for worker in workers for cpu in worker.cpus)
    within_quota = hardware.cpu_quota is None or sum(w.threads for w in workers if w.cpus) <= hardware.cpu_quota
    may_spin = within_quota and not any(gpu.is_software for gpu in gpus.values())
    return tuple(replace(w, exclusive=may_spin and {taken[cpu] for cpu in w.cpus} == {1}) for w in workers)


def _cpu_workers(
    listed: Sequence[Worker], claimed: set[int], total: int | None, hardware: Hardware
) -> list[WorkerPlan]:
    homes = _homes(listed, claimed, hardware)
    counts = _thread_counts(homes, total, hardware.cpu_quota)
    workers = []
    for worker, cores, threads in zip(listed, homes, counts, strict=True):
        # Every core's first hardware thread comes before any core's second.
        cpus = [core[i] for i in range(max(map(len, cores))) for core in cores if i < len(core)]
        # Under a quota, other containers may use the same cores, so the kernel chooses among them.
        cpus = cpus if _is_rationed(hardware) else cpus[:threads]
        node = _node_for(worker, cpus, hardware)
        workers.append(WorkerPlan(worker.name, tuple(cpus), threads, False, () if node is None else (node,)))
    return workers


def _cores_of(nodes: Sequence[Node]) -> list[Core]:
    return [core for node in nodes for core in node.cores]


def _is_rationed(hardware: Hardware) -> bool:
    return hardware.cpu_quota is not None and hardware.cpu_quota < len(_cores_of(hardware.nodes))


def _divide(cores: Sequence[Core], count: int) -> list[list[Core]]:
    """With more workers than cores, some share one."""
    parts = (even_part(len(cores), count, index) for index in range(count))
    return [list(cores[part.start : max(part.stop, part.start + 1)]) for part in parts]


def _homes(workers: Sequence[Worker], claimed: set[int], hardware: Hardware) -> list[list[Core]]:
    """Workers that name no CPUs divide what is left of their node, and those that name no node are dealt one."""
    homes = {index: _named_cores(worker, hardware) for index, worker in enumerate(workers) if worker.cpus}
    named = {worker.numa_node for worker in workers if not worker.cpus}
    open_nodes = [node for node in hardware.nodes if node.number not in named] or list(hardware.nodes)
    open_nodes = [node for node in open_nodes if not claimed.issuperset(core[0] for core in node.cores)] or open_nodes
    loose = [index for index, worker in enumerate(workers) if not worker.cpus and worker.numa_node is None]

    tenants: dict[tuple[Node, ...], list[int]] = {}
    for index, worker in enumerate(workers):
        if index in loose:
            part = even_part(len(open_nodes), len(loose), loose.index(index))
            stop = part.stop if len(loose) < len(open_nodes) else part.start + 1
            tenants.setdefault(tuple(open_nodes[part.start : stop]), []).append(index)
        elif not worker.cpus:
            tenants.setdefault((_named_node(worker, hardware),), []).append(index)
    for nodes, indices in tenants.items():
        cores = [core for core in _cores_of(nodes) if claimed.isdisjoint(core)] or _cores_of(nodes)
        homes.update(zip(indices, _divide(cores, len(indices)), strict=True))
    return [homes[index] for index in range(len(workers))]


def _named_cores(worker: Worker, hardware: Hardware) -> list[Core]:
    wanted, usable = set(worker.cpus or ()), [cpu for core in _cores_of(hardware.nodes) for cpu in core]
    if missing := sorted(wanted.difference(usable)):
        raise InputError(
            f"Worker {worker.name!r} asks for CPUs {format_list(missing)}, "
            f"but this process may use only {format_list(usable)}."
        )
    return [own for core in _cores_of(hardware.nodes) if (own := tuple(cpu for cpu in core if cpu in wanted))]


def _named_node(worker: Worker, hardware: Hardware) -> Node:
    for node in hardware.nodes:
        if node.number == worker.numa_node:
            return node
    numbers = format_list([node.number for node in hardware.nodes])
    raise InputError(
        f"Worker {worker.name!r} asks for NUMA node {worker.numa_node}. The nodes with usable CPUs are {numbers}."
    )


def _node_for(worker: Worker, cpus: Sequence[int], hardware: Hardware) -> int | None:
    if worker.numa_node is not None:
        return worker.numa_node if _named_node(worker, hardware).memory else None
    nodes = [node for node in hardware.nodes if any(cpu in core for core in node.cores for cpu in cpus)]
    return nodes[0].number if len(nodes) == 1 and nodes[0].memory else None


def _thread_counts(homes: Sequence[Sequence[Core]], threads: int | None, quota: float | None) -> list[int]:
    """One thread a core, unless more are asked for. Never more than there are CPUs, or than the quota."""
    most = [sum(map(len, cores)) if threads else len(cores) for cores in homes]
    total = min(threads or sum(most), sum(most), int(quota) if quota else sum(most))
    counts = [1] * len(homes)
    for _ in range(total - len(homes)):
        counts[min(range(len(homes)), key=lambda index: counts[index] / most[index])] += 1
    return counts
