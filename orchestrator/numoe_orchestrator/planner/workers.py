"""Which workers there are, and what each has to work with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from numoe.errors import InputError
from numoe.plan import WorkerPlan
from numoe_orchestrator.config.deployment import Deployment, Worker
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Host
from numoe_orchestrator.planner.cores import assign_cores
from numoe_orchestrator.planner.rates import Rates, assumed_cpu_rates, assumed_gpu_rates
from numoe_orchestrator.planner.usage import Usage


@dataclass(frozen=True)
class Crew:
    hardware: Hardware
    listed: tuple[Worker, ...]  # as a deployment file would have them
    workers: tuple[WorkerPlan, ...]
    gpus: dict[int, Gpu]  # by worker. Its memory is that worker's budget.
    rates: tuple[Rates, ...]
    hosts: dict[int, Host]  # by worker

    @cached_property
    def cpus(self) -> tuple[int, ...]:
        """The CPU workers of the first host: this one, unless all workers are remote."""
        own = self.workers[0].address
        return tuple(i for i, worker in enumerate(self.workers) if not worker.is_gpu and worker.address == own)

    @cached_property
    def far(self) -> tuple[int, ...]:
        """The workers of the later hosts."""
        return tuple(i for i, worker in enumerate(self.workers) if worker.address != self.workers[0].address)

    def on_node(self, number: int) -> tuple[int, ...]:
        return tuple(
            index for index in self.cpus if self.workers[index].numa_node == number and index not in self.hosts
        )

    def bound_for(self, usage: Sequence[Usage], pages: int) -> tuple[WorkerPlan, ...]:
        """Spill nodes are added only where needed: the kernel would use them rather than drop cached files."""
        workers = list(self.workers)
        for node in self.hardware.nodes:
            if sum(usage[index].need(pages) for index in self.on_node(node.number)) > node.memory:
                for index in self.on_node(node.number):
                    workers[index] = replace(workers[index], memory_nodes=(node.number, *node.spill_nodes))
        return tuple(workers)


def gather_crew(deployment: Deployment, hardware: Hardware) -> Crew:
    """Remote workers come last. One that does not answer is left out."""
    named = {host.worker.name: host for host in hardware.hosts}
    remote = [worker for worker in remote_workers(deployment) if worker.name in named]
    own = [worker for worker in deployment.workers if not worker.is_remote]
    if deployment.workers and not own and not remote:
        raise InputError("None of the deployment's workers answers.")
    crew = (
        _own_crew(deployment.changed(workers=own), hardware)
        if own or not remote
        else Crew(hardware, (), (), {}, (), {})
    )
    hosts = {len(crew.workers) + index: named[worker.name] for index, worker in enumerate(remote)}
    workers = [replace(host.worker, isa=deployment.placement.isa) for host in hosts.values()]
    rates = [Rates(host.bandwidth, host.arithmetic, host.link, host.round_trip) for host in hosts.values()]
    return Crew(hardware, (*crew.listed, *remote), (*crew.workers, *workers), crew.gpus, (*crew.rates, *rates), hosts)


def remote_workers(deployment: Deployment) -> list[Worker]:
    """One without a name goes by its address, or by its place in the list."""
    listed = enumerate(deployment.workers)
    return [w.changed(name=w.name or str(w.address or f"ray{i}")) for i, w in listed if w.is_remote]


def _own_crew(deployment: Deployment, hardware: Hardware) -> Crew:
    """A list of workers is taken as it is, except that the embeddings always need a CPU worker."""
    listed, threads = list(deployment.workers) or default_gpu_workers(hardware), deployment.placement.threads
    if all(worker.kind != "cpu" for worker in listed):
        listed = [Worker()] * min(len(hardware.nodes), threads or len(hardware.nodes)) + listed
    listed = _with_devices(_named(listed))
    gpus = {index: _gpu_for(worker, listed, hardware) for index, worker in enumerate(listed) if worker.kind != "cpu"}
    workers = assign_cores(listed, gpus, threads, hardware)
    workers = tuple(worker if worker.is_gpu else replace(worker, isa=deployment.placement.isa) for worker in workers)
    rates = [
        assumed_gpu_rates(gpus[index]) if worker.is_gpu else assumed_cpu_rates(worker, workers, hardware)
        for index, worker in enumerate(workers)
    ]
    return Crew(hardware, tuple(listed), workers, gpus, tuple(rates), {})


def default_gpu_workers(hardware: Hardware) -> list[Worker]:
    return [Worker(kind=gpu.kind, device=gpu.device) for gpu in hardware.gpus]


def _named(listed: list[Worker]) -> list[Worker]:
    named: list[Worker] = []
    for worker in listed:
        prefix, taken = "cpu" if worker.kind == "cpu" else "gpu", {other.name for other in (*listed, *named)}
        number = sum((other.kind == "cpu") == (prefix == "cpu") for other in named)
        while f"{prefix}{number}" in taken:
            number += 1
        named.append(worker.changed(name=worker.name or f"{prefix}{number}"))
    return named


def _with_devices(listed: list[Worker]) -> list[Worker]:
    for index, worker in enumerate(listed):
        if worker.kind != "cpu" and worker.device is None:
            taken = {other.device for other in listed if other.kind == worker.kind}
            listed[index] = worker.changed(device=min(set(range(len(listed) + 1)) - taken))
    return listed


def _gpu_for(worker: Worker, listed: Sequence[Worker], hardware: Hardware) -> Gpu:
    """Workers on one GPU that name no memory divide what the others leave."""
    found = [gpu for gpu in hardware.gpus if gpu.kind == worker.kind]
    gpu = next((gpu for gpu in found if gpu.device == worker.device), None)
    if gpu is None:
        others = f"only {', '.join(str(gpu.device) for gpu in found)}" if found else "none"
        raise InputError(f"Worker {worker.name!r} asks for {worker.kind} device {worker.device}. There is {others}.")
    budgets = [other.memory for other in listed if (other.kind, other.device) == (worker.kind, worker.device)]
    named = sum(filter(None, budgets))
    if worker.memory:
        return replace(gpu, memory=worker.memory * min(named, gpu.memory) // named)
    return replace(gpu, memory=max(0, gpu.memory - named) // budgets.count(None))
