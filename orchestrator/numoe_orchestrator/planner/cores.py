"""The cores and the NUMA node of each worker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from numoe.errors import InputError
from numoe.plan import WorkerPlan, even_slice
from numoe_orchestrator.config.deployment import Placement, Worker
from numoe_orchestrator.hardware.machine import Core, Gpu, Hardware, Node
from numoe_orchestrator.hardware.number_lists import format_list

# With so many cores, one is worth more to a GPU's worker, or to Python, than to the kernels.
_CORES_TO_SPARE_ONE = 8
_CORES_TO_SPARE_ONE_FOR_PYTHON = 24


def within_cpus(hardware: Hardware, cpus: Sequence[int] | None) -> Hardware:
    """Keeps only these CPUs, and only the nodes that have some of them."""
    if not cpus:
        return hardware
    wanted = set(cpus)
    nodes = []
    for node in hardware.nodes:
        cores = _cores_within(node.cores, wanted)
        if cores:
            nodes.append(replace(node, cores=tuple(cores)))
    if not nodes:
        usable = format_list(cpu for core in _cores_of(hardware.nodes) for cpu in core)
        raise InputError(f"This process may use none of the CPUs {format_list(wanted)}. It may use {usable}.")
    return replace(hardware, nodes=tuple(nodes))


def assign_cores(
    listed: Sequence[Worker], gpus: Mapping[int, Gpu], placement: Placement, hardware: Hardware
) -> tuple[WorkerPlan, ...]:
    claimed = {cpu for worker in listed for cpu in worker.cpus or ()}
    plans = {}
    for index, gpu in gpus.items():
        worker = listed[index]
        cpus = _claim_for_gpu(worker, gpu, claimed, hardware)
        plans[index] = WorkerPlan(worker.name, cpus, 1, False, kind=worker.kind, device=worker.device or 0)
    cpu_indices = [index for index in range(len(listed)) if index not in gpus]
    cpu_plans = _cpu_workers([listed[index] for index in cpu_indices], claimed, placement, hardware)
    plans.update(zip(cpu_indices, cpu_plans, strict=True))
    return _with_exclusive([plans[index] for index in range(len(listed))], gpus, hardware)


def _claim_for_gpu(worker: Worker, gpu: Gpu, claimed: set[int], hardware: Hardware) -> tuple[int, ...]:
    """A GPU worker gets a core of its own where there are many. It can then wait for its calls by spinning."""
    if worker.cpus:
        return tuple(cpu for core in _named_cores(worker, hardware) for cpu in core)
    free_by_node = [[core for core in node.cores if claimed.isdisjoint(core)] for node in hardware.nodes]
    free = max(free_by_node, key=len)
    if len(free) < _CORES_TO_SPARE_ONE or gpu.is_software or _is_rationed(hardware):
        return ()
    claimed.update(free[-1])
    return free[-1][:1]


def _with_exclusive(plans: list[WorkerPlan], gpus: Mapping[int, Gpu], hardware: Hardware) -> tuple[WorkerPlan, ...]:
    """A worker may spin if nothing else needs its CPUs. A software GPU needs them all."""
    users = Counter(cpu for plan in plans for cpu in plan.cpus)
    threads = sum(plan.threads for plan in plans if plan.cpus)
    is_within_quota = hardware.cpu_quota is None or threads <= hardware.cpu_quota
    may_spin = is_within_quota and not any(gpu.is_software for gpu in gpus.values())

    def has_cpus_to_itself(plan: WorkerPlan) -> bool:
        return bool(plan.cpus) and all(users[cpu] == 1 for cpu in plan.cpus)

    return tuple(replace(plan, exclusive=may_spin and has_cpus_to_itself(plan)) for plan in plans)


def _cpu_workers(
    listed: Sequence[Worker], claimed: set[int], placement: Placement, hardware: Hardware
) -> list[WorkerPlan]:
    core_groups = _core_groups(listed, claimed, hardware)
    for_python = _take_core_for_python(core_groups, listed, placement, hardware)
    generation_counts = _thread_counts(core_groups, placement.threads, hardware.cpu_quota)
    batch_counts = _thread_counts(core_groups, placement.threads_batch or placement.threads, hardware.cpu_quota)
    plans = []
    for worker, cores, for_generation, for_batches in zip(
        listed, core_groups, generation_counts, batch_counts, strict=True
    ):
        threads = max(for_generation, for_batches)
        cpus = _first_threads_first(cores)
        # Under a quota, other containers may use the same cores, so the kernel chooses among them all.
        if not _is_rationed(hardware):
            cpus = cpus[:threads]
        plan = WorkerPlan(worker.name, tuple(cpus), threads, False, _memory_nodes(worker, cpus, hardware))
        if for_generation != for_batches:
            plan = replace(plan, generation_threads=for_generation, batch_threads=for_batches)
        plans.append(plan)
    plans[0] = replace(plans[0], spare_cpus=for_python)
    return plans


def _take_core_for_python(
    core_groups: list[list[Core]], listed: Sequence[Worker], placement: Placement, hardware: Hardware
) -> Core:
    """Takes a core from the first worker, where steps arrive, and returns it. It returns () if none can be spared.

    Without a core of its own, Python interrupts a thread of the kernels, and all other threads wait for that thread.
    """
    is_stated = placement.threads or placement.threads_batch or placement.cpus or listed[0].cpus
    has_many = sum(map(len, core_groups)) >= _CORES_TO_SPARE_ONE_FOR_PYTHON and len(core_groups[0]) > 2
    if is_stated or not has_many or _is_rationed(hardware):
        return ()
    return core_groups[0].pop()


def _first_threads_first(cores: Sequence[Core]) -> list[int]:
    """Every core's first hardware thread comes before any core's second."""
    cpus = []
    for sibling in range(max(map(len, cores))):
        cpus += [core[sibling] for core in cores if sibling < len(core)]
    return cpus


def _cores_of(nodes: Sequence[Node]) -> list[Core]:
    return [core for node in nodes for core in node.cores]


def _is_rationed(hardware: Hardware) -> bool:
    """Returns whether a cgroup's quota allows fewer CPUs than there are cores."""
    return hardware.cpu_quota is not None and hardware.cpu_quota < len(_cores_of(hardware.nodes))


def _core_groups(workers: Sequence[Worker], claimed: set[int], hardware: Hardware) -> list[list[Core]]:
    """Workers that name no CPUs divide what is left of their nodes."""
    groups = {index: _named_cores(worker, hardware) for index, worker in enumerate(workers) if worker.cpus}
    for nodes, indices in _workers_by_nodes(workers, claimed, hardware).items():
        cores = [core for core in _cores_of(nodes) if claimed.isdisjoint(core)] or _cores_of(nodes)
        for position, index in enumerate(indices):
            own = even_slice(len(cores), len(indices), position)
            groups[index] = cores[own.start : max(own.stop, own.start + 1)]  # With too few cores, workers share.
    return [groups[index] for index in range(len(workers))]


def _workers_by_nodes(
    workers: Sequence[Worker], claimed: set[int], hardware: Hardware
) -> dict[tuple[Node, ...], list[int]]:
    """Groups the workers that name no CPUs. Those that name no node are dealt the nodes that nobody else has."""
    named_nodes = {worker.numa_node for worker in workers if not worker.cpus}
    unnamed = [node for node in hardware.nodes if node.number not in named_nodes]
    candidates = unnamed or list(hardware.nodes)
    with_free_cores = [node for node in candidates if not claimed.issuperset(core[0] for core in node.cores)]
    open_nodes = with_free_cores or candidates
    unplaced = [index for index, worker in enumerate(workers) if not worker.cpus and worker.numa_node is None]

    by_nodes: dict[tuple[Node, ...], list[int]] = {}
    for index, worker in enumerate(workers):
        if index in unplaced:
            own = even_slice(len(open_nodes), len(unplaced), unplaced.index(index))
            stop = own.stop if len(unplaced) < len(open_nodes) else own.start + 1
            by_nodes.setdefault(tuple(open_nodes[own.start : stop]), []).append(index)
        elif not worker.cpus:
            by_nodes.setdefault((_named_node(worker, hardware),), []).append(index)
    return by_nodes


def _named_cores(worker: Worker, hardware: Hardware) -> list[Core]:
    wanted = set(worker.cpus or ())
    all_cores = _cores_of(hardware.nodes)
    usable = {cpu for core in all_cores for cpu in core}
    if not wanted <= usable:
        raise InputError(
            f"Worker {worker.name!r} asks for CPUs {format_list(wanted - usable)}, "
            f"but this process may use only {format_list(usable)}."
        )
    return _cores_within(all_cores, wanted)


def _cores_within(cores: Sequence[Core], wanted: set[int]) -> list[Core]:
    return [tuple(cpu for cpu in core if cpu in wanted) for core in cores if not wanted.isdisjoint(core)]


def _named_node(worker: Worker, hardware: Hardware) -> Node:
    for node in hardware.nodes:
        if node.number == worker.numa_node:
            return node
    numbers = format_list([node.number for node in hardware.nodes])
    raise InputError(
        f"Worker {worker.name!r} asks for NUMA node {worker.numa_node}. The nodes with usable CPUs are {numbers}."
    )


def _memory_nodes(worker: Worker, cpus: Sequence[int], hardware: Hardware) -> tuple[int, ...]:
    """Memory is bound only to a single node, and only if that node has some."""
    if worker.numa_node is not None:
        nodes = [_named_node(worker, hardware)]
    else:
        own = set(cpus)
        nodes = [node for node in hardware.nodes if any(not own.isdisjoint(core) for core in node.cores)]
    return (nodes[0].number,) if len(nodes) == 1 and nodes[0].memory else ()


def _thread_counts(core_groups: Sequence[Sequence[Core]], asked: int | None, quota: float | None) -> list[int]:
    """There is a thread for each core, unless more are asked for. There are never more than CPUs, or than the quota."""
    limits = [sum(map(len, cores)) if asked else len(cores) for cores in core_groups]
    total = sum(limits)
    if asked:
        total = min(total, asked)
    if quota:
        total = min(total, int(quota))
    counts = [1] * len(core_groups)
    for _ in range(total - len(counts)):
        emptiest = min(range(len(counts)), key=lambda index: counts[index] / limits[index])
        counts[emptiest] += 1
    return counts
