"""Which workers there are, and what each has to work with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from numoe.errors import InputError
from numoe.plan import WorkerPlan
from numoe_orchestrator.config.deployment import Deployment, Worker
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Host
from numoe_orchestrator.planner.cores import assign_cores, within_cpus
from numoe_orchestrator.planner.rates import Rates, assumed_cpu_rates, assumed_gpu_rates
from numoe_orchestrator.planner.usage import Usage


@dataclass(frozen=True)
class WorkerSet:
    """A worker has the same index in each of these fields."""

    hardware: Hardware
    listed: tuple[Worker, ...] = ()  # These are the workers as a deployment file would have them.
    plans: tuple[WorkerPlan, ...] = ()
    rates: tuple[Rates, ...] = ()
    gpus: dict[int, Gpu] = field(default_factory=dict)  # A GPU's `memory` is that worker's budget.
    hosts: dict[int, Host] = field(default_factory=dict)  # Only remote workers have one.

    @cached_property
    def cpus(self) -> tuple[int, ...]:
        """The CPU workers of the first host, which is this machine unless all workers are remote."""
        return tuple(
            index for index, plan in enumerate(self.plans) if not plan.is_gpu and index not in self.on_later_hosts
        )

    @cached_property
    def on_later_hosts(self) -> tuple[int, ...]:
        return tuple(index for index, plan in enumerate(self.plans) if plan.address != self.plans[0].address)

    def on_node(self, number: int) -> tuple[int, ...]:
        return tuple(index for index in self.cpus if self.plans[index].numa_node == number and index not in self.hosts)

    def with_spill_nodes(self, usage: Sequence[Usage], pages: int) -> tuple[WorkerPlan, ...]:
        """Spill nodes are added only where needed, because the kernel would use them rather than drop cached files."""
        plans = list(self.plans)
        for node in self.hardware.nodes:
            on_node = self.on_node(node.number)
            if sum(usage[index].need(pages) for index in on_node) > node.memory:
                for index in on_node:
                    plans[index] = replace(plans[index], memory_nodes=(node.number, *node.spill_nodes))
        return tuple(plans)


def gather_workers(deployment: Deployment, hardware: Hardware) -> WorkerSet:
    """Remote workers come last. Those that do not answer are left out."""
    answering = {host.worker.name: host for host in hardware.hosts}
    remote = [worker for worker in remote_workers(deployment) if worker.name in answering]
    local = [worker for worker in deployment.workers if not worker.is_remote]
    if deployment.workers and not local and not remote:
        raise InputError("None of the deployment's workers answers.")

    workers = WorkerSet(hardware)
    if local or not remote:
        workers = _local_workers(local, deployment, hardware)
    for worker in remote:
        host = answering[worker.name]
        workers = replace(
            workers,
            listed=(*workers.listed, worker),
            plans=(*workers.plans, replace(host.worker, isa=deployment.placement.isa)),
            rates=(*workers.rates, Rates(host.bandwidth, host.arithmetic, host.link, host.round_trip)),
            hosts={**workers.hosts, len(workers.plans): host},
        )
    return workers


def remote_workers(deployment: Deployment) -> list[Worker]:
    """A worker without a name goes by its address, or by its place in the list."""
    named = []
    for index, worker in enumerate(deployment.workers):
        if worker.is_remote:
            named.append(worker.changed(name=worker.name or str(worker.address or f"ray{index}")))
    return named


def default_gpu_workers(hardware: Hardware) -> list[Worker]:
    return [Worker(kind=gpu.kind, device=gpu.device) for gpu in hardware.gpus]


def _local_workers(stated: list[Worker], deployment: Deployment, hardware: Hardware) -> WorkerSet:
    """A list of workers is taken as it is, except that the embeddings always need a CPU worker."""
    hardware = within_cpus(hardware, deployment.placement.cpus)
    threads = deployment.placement.threads
    listed = stated or default_gpu_workers(hardware)
    if all(worker.kind != "cpu" for worker in listed):
        cpu_workers = min(len(hardware.nodes), threads or len(hardware.nodes))
        listed = [Worker()] * cpu_workers + listed
    listed = _with_devices(_with_names(listed))

    gpus = {index: _gpu_for(worker, listed, hardware) for index, worker in enumerate(listed) if worker.kind != "cpu"}
    plans = tuple(
        plan if plan.is_gpu else replace(plan, isa=deployment.placement.isa)
        for plan in assign_cores(listed, gpus, deployment.placement, hardware)
    )
    rates = tuple(
        assumed_gpu_rates(gpus[index]) if plan.is_gpu else assumed_cpu_rates(plan, plans, hardware)
        for index, plan in enumerate(plans)
    )
    return WorkerSet(hardware, tuple(listed), plans, rates, gpus)


def _with_names(listed: list[Worker]) -> list[Worker]:
    """The default is cpu0, gpu0 and so on, by a worker's place among those of its sort."""
    taken = {worker.name for worker in listed}
    counts = {"cpu": 0, "gpu": 0}
    named = []
    for worker in listed:
        prefix = "cpu" if worker.kind == "cpu" else "gpu"
        number = counts[prefix]
        counts[prefix] += 1
        while f"{prefix}{number}" in taken:
            number += 1
        named.append(worker.changed(name=worker.name or f"{prefix}{number}"))
        taken.add(named[-1].name)
    return named


def _with_devices(listed: list[Worker]) -> list[Worker]:
    """A GPU worker that names no device gets the first that no other worker of its kind has."""
    listed = list(listed)
    for index, worker in enumerate(listed):
        if worker.kind != "cpu" and worker.device is None:
            taken = {other.device for other in listed if other.kind == worker.kind}
            listed[index] = worker.changed(device=min(set(range(len(listed) + 1)) - taken))
    return listed


def _gpu_for(worker: Worker, listed: Sequence[Worker], hardware: Hardware) -> Gpu:
    """Workers on one GPU that state no memory divide what the others leave."""
    devices = {gpu.device: gpu for gpu in hardware.gpus if gpu.kind == worker.kind}
    if worker.device not in devices:
        others = f"only {', '.join(map(str, devices))}" if devices else "none"
        raise InputError(f"Worker {worker.name!r} asks for {worker.kind} device {worker.device}. There is {others}.")
    gpu = devices[worker.device]
    sizes = [other.memory for other in listed if (other.kind, other.device) == (worker.kind, worker.device)]
    stated = sum(size or 0 for size in sizes)
    if worker.memory:
        return replace(gpu, memory=worker.memory * min(stated, gpu.memory) // stated)
    return replace(gpu, memory=max(0, gpu.memory - stated) // sizes.count(None))
