"""The other ways to use the GPUs that `auto` tries, beside filling them all in proportion to their memory."""

from collections.abc import Iterator

from numoe_orchestrator.config.deployment import Placement, Rule
from numoe_orchestrator.planner.memory import gpu_compute_bytes
from numoe_orchestrator.planner.problem import Problem


def other_uses_of_gpus(problem: Problem) -> Iterator[Placement]:
    """Software that stands in for a GPU was asked for, and is used however slow it is."""
    placement = problem.placement
    gpus = problem.workers.gpus
    if not gpus or placement.gpu_layers != "auto" or any(gpu.is_software for gpu in gpus.values()):
        return
    leaves_experts_open = placement.cpu_moe == "auto" and bool(problem.model.experts)
    may_cache = leaves_experts_open and placement.expert_cache is None and not problem.is_draft
    if may_cache:
        yield placement.changed(expert_cache="auto")
    if placement.tensor_split:
        return

    fastest_first = sorted(gpus, key=lambda gpu: (-problem.workers.rates[gpu].bandwidth, -gpus[gpu].memory))
    if may_cache and len(gpus) > 1:
        yield _divided_by_memory(problem, fastest_first).changed(expert_cache="auto")
    for count in range(1, len(gpus)):
        fewer = _divided_by_memory(problem, fastest_first[:count])
        choices = [fewer]
        if leaves_experts_open:
            choices.append(fewer.changed(rules=(*placement.rules, *_rules_for_experts(problem, fastest_first[count:]))))
        yield from choices
        if may_cache:
            yield from (choice.changed(expert_cache="auto") for choice in choices)
    if placement.cpu_moe == "auto" and placement.no_host is not False and not placement.expert_cache:
        yield placement.changed(gpu_layers=0)


def _divided_by_memory(problem: Problem, takers: list[int]) -> Placement:
    """Gives these GPUs numbers of layers that follow their memory, whatever the layers' sizes are."""
    gpus = problem.workers.gpus
    proportions = tuple(max(1, gpus[gpu].memory >> 30) if gpu in takers else 0 for gpu in gpus)
    return problem.placement.changed(tensor_split=proportions)


def _rules_for_experts(problem: Problem, helpers: list[int]) -> Iterator[Rule]:
    """The helpers take only experts, from the first block on, since the other GPUs fill up from the last block."""
    layers = list(problem.model.routed_layers)
    for gpu in helpers:
        free_bytes = problem.workers.gpus[gpu].memory - gpu_compute_bytes(problem, gpu, streams=False)
        free_bytes -= problem.taken_on(gpu).need(problem.pages)
        taken = []
        while layers and problem.profiled.routed_bytes(layers[0]) <= free_bytes:
            free_bytes -= problem.profiled.routed_bytes(layers[0])
            taken.append(layers.pop(0))
        if taken:
            yield Rule(layers=tuple(taken), experts="all", workers=(problem.workers.plans[gpu].name,))
