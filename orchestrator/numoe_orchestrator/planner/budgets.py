"""The memory budgets that a plan must stay within."""

from collections.abc import Sequence
from dataclasses import dataclass

from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.planner.memory import CPU_PROCESS_BYTES, MIB, gpu_compute_bytes
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.scratch import cpu_rows_bytes
from numoe_orchestrator.planner.usage import Usage

_ORCHESTRATOR_BYTES = 150 * MIB  # Python, its libraries and the tokenizer take this much.
_HOLDER_BYTES = 16 * MIB  # A holder has this much that it does not share with its worker.
_GPU_PROCESS_BYTES = {"cuda": 1024 * MIB, "webgpu": 256 * MIB}  # These are in the host's memory.
_HANDED_BUFFERS = 3  # A stage keeps about this many copies of the residual stream beside its graphs' buffers.


@dataclass(frozen=True)
class MemoryBudget:
    """Memory that some workers draw on together."""

    place: str  # This names it in messages.
    size: int
    workers: tuple[int, ...]
    is_gpu: bool = False

    def need(self, usage: Sequence[Usage], pages: int) -> int:
        return sum(usage[worker].need(pages) for worker in self.workers)

    def pages(self, usage: Sequence[Usage], most: int) -> int:
        """Returns how many pages fit beside everything else, up to `most`."""
        free = self.size - self.need(usage, 0)
        page_bytes = sum(usage[worker].page for worker in self.workers)
        if free < 0:
            return 0
        return min(most, free // page_bytes) if page_bytes else most


class Shortfall(Exception):
    """A budget is too small. The message lacks its subject, which is "The model" or "The draft model"."""

    def __init__(self, budget: MemoryBudget, need: int) -> None:
        available = size_text(max(0, budget.size))
        missing = size_text(need - budget.size)
        super().__init__(f"needs {size_text(need)} on {budget.place}, which has {available}: {missing} too little.")
        self.budget = budget
        self.need = need


def budgets_of(problem: Problem, may_spill: bool) -> list[MemoryBudget]:
    """With `may_spill`, a node may also use the memory of nodes that have no CPUs."""
    workers = problem.workers
    names = [plan.name for plan in workers.plans]
    budgets = []
    for index, gpu in workers.gpus.items():
        budgets.append(MemoryBudget(f"GPU worker {names[index]!r}", gpu.memory, (index,), is_gpu=True))

    integrated_gpus = [index for index, gpu in workers.gpus.items() if gpu.shares_memory]
    on_this_machine = tuple(index for index in (*workers.cpus, *integrated_gpus) if index not in workers.hosts)
    if on_this_machine:
        budgets.append(MemoryBudget("this machine", _free_on_this_machine(problem), on_this_machine))
    for index, host in workers.hosts.items():
        budgets.append(MemoryBudget(f"the host of {names[index]!r}", host.memory, (index,)))

    for node in workers.hardware.nodes:
        if node.memory:
            size = node.memory + node.spill_memory if may_spill else node.memory
            budgets.append(MemoryBudget(f"NUMA node {node.number}", size, workers.on_node(node.number)))
    for index in (*workers.cpus, *workers.on_later_hosts):
        stated = workers.listed[index].memory
        if stated:
            budgets.append(MemoryBudget(f"worker {names[index]!r}", stated, (index,)))
    return budgets


def host_capacity(problem: Problem, host_workers: Sequence[int]) -> int:
    """Estimates what the workers of one host have for weights and the KV cache."""
    workers = problem.workers
    cpus = [index for index in host_workers if index not in workers.gpus]
    remote = workers.hosts.get(host_workers[0])
    free = remote.memory if remote else _free_on_this_machine(problem)
    capacity = min(free, sum(workers.listed[index].memory or free for index in cpus))

    rows_bytes = cpu_rows_bytes(problem.profiled.all_costs, problem.step_rows)
    rows_bytes += _HANDED_BUFFERS * problem.model.residual_shape(0).buffer_bytes(problem.step_rows)
    capacity -= len(cpus) * (CPU_PROCESS_BYTES + rows_bytes)
    for index in host_workers:
        if index in workers.gpus:
            capacity += max(0, workers.gpus[index].memory - gpu_compute_bytes(problem, index, streams=False))
    return capacity


def _free_on_this_machine(problem: Problem) -> int:
    gpu_processes = sum(_GPU_PROCESS_BYTES[gpu.kind] for gpu in problem.workers.gpus.values())
    holders = _HOLDER_BYTES * sum(not worker.address for worker in problem.workers.plans)
    return problem.workers.hardware.memory - _ORCHESTRATOR_BYTES - gpu_processes - holders
