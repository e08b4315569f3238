"""Divides the blocks among hosts. Each takes a run of whole blocks, so that a token crosses each link only once."""

from dataclasses import dataclass

from numoe.errors import InputError
from numoe.limits import pages_for
from numoe.plan import EMBEDDINGS, OUTPUT
from numoe_orchestrator.planner.budgets import host_capacity
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem


@dataclass
class _HostLoad:
    worker: int  # This is the host's first worker.
    is_fixed: bool  # The deployment states its number of blocks.
    blocks: int
    capacity: int  # It has this many bytes for blocks.
    bandwidth: float
    extra_reading: float = 0  # This is what a token reads there besides blocks, counted in blocks.

    def burden_with_one_more(self, block_bytes: int) -> tuple[float, float]:
        """Returns by what factor the host would be too full, and then how long a token would take."""
        blocks = self.blocks + 1
        return max(1, blocks * block_bytes / max(1, self.capacity)), (blocks + self.extra_reading) / self.bandwidth


def layers_on_later_hosts(problem: Problem) -> dict[int, int]:
    """Returns the worker of each layer that leaves the first host. The output layer goes with the last block."""
    if not problem.workers.on_later_hosts or problem.is_draft:
        return {}
    hosts = _hosts(problem)
    blocks = problem.model.layers
    given = sum(host.blocks for host in hosts)
    if given > blocks:
        raise InputError(f"The {len(hosts)} hosts are to hold {given} blocks or more, but the model has {blocks}.")

    block_bytes = _largest_block_bytes(problem)
    takers = [host for host in hosts if not host.is_fixed] or hosts
    for _ in range(blocks - given):
        min(takers, key=lambda host: host.burden_with_one_more(block_bytes)).blocks += 1

    layer_workers = []
    for host in hosts[1:]:
        layer_workers += [host.worker] * host.blocks
    layer_workers.append(hosts[-1].worker)
    return dict(enumerate(layer_workers, start=hosts[0].blocks))


def _hosts(problem: Problem) -> list[_HostLoad]:
    """Each starts with the blocks that the deployment states, or with one."""
    workers = problem.workers
    profiled = problem.profiled
    groups = [(*workers.cpus, *workers.gpus), *((worker,) for worker in workers.on_later_hosts)]
    hosts = []
    for group in groups:
        stated = workers.listed[group[0]].blocks
        bandwidth = sum(workers.rates[worker].bandwidth for worker in group)
        hosts.append(_HostLoad(group[0], bool(stated), stated or 1, host_capacity(problem, group), bandwidth))

    last_block = problem.model.layers - 1
    routed_fraction = profiled.stage_work(last_block).top_k / max(1, problem.model.experts)
    read_of_a_block = profiled.unrouted_bytes(last_block) + routed_fraction * profiled.routed_bytes(last_block)
    output_bytes = profiled.module_costs(OUTPUT, problem.model.layers).weight_bytes
    hosts[0].capacity -= profiled.module_costs(EMBEDDINGS, 0).weight_bytes
    hosts[-1].capacity -= output_bytes
    hosts[-1].extra_reading = output_bytes / read_of_a_block
    return hosts


def _largest_block_bytes(problem: Problem) -> int:
    profiled = problem.profiled
    pages = problem.pages if problem.settings.context else min(problem.pages, pages_for(USEFUL_CONTEXT))
    sizes = []
    for layer in range(problem.model.layers):
        graphs = profiled.unrouted_costs(layer)
        cache_bytes = pages * problem.page_bytes(graphs) + problem.state_bytes(graphs)
        sizes.append(profiled.unrouted_bytes(layer) + profiled.routed_bytes(layer) + cache_bytes)
    return max(sizes)
