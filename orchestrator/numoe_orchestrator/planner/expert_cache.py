"""Divides a GPU's cache of experts among its blocks."""

from collections.abc import Mapping, Sequence

from numoe.limits import GPU_WORD_BYTES, divide_up
from numoe.plan import EXPERTS
from numoe_orchestrator.planner.pins import WorkerGroup
from numoe_orchestrator.planner.problem import Problem


def first_cached_experts(
    problem: Problem,
    layer_groups: Sequence[WorkerGroup],
    expert_groups: Sequence[Sequence[WorkerGroup]],
    cache_bytes: Mapping[int, int],
) -> tuple[tuple[int, ...], ...]:
    """Returns the experts that each block's cache starts with. The blocks of a GPU get places in turn."""
    profiled = problem.profiled
    cached: list[tuple[int, ...]] = [()] * problem.model.layers
    for gpu, free_bytes in cache_bytes.items():
        layers = [layer for layer in problem.model.routed_layers if layer_groups[layer] == (gpu,)]
        waiting = {layer: _cacheable(problem, layer, gpu, expert_groups[layer]) for layer in layers}
        for place in range(problem.model.experts):
            for layer, experts in waiting.items():
                size = divide_up(profiled.routed_bytes(layer), problem.model.experts)
                if place < len(experts) and size <= free_bytes:
                    cached[layer] += (experts[place],)
                    free_bytes -= size
    return tuple(cached) if any(cached) else ()


def _cacheable(problem: Problem, layer: int, gpu: int, groups: Sequence[WorkerGroup]) -> list[int]:
    """Returns a block's experts that are on the CPU, the most used first. If another GPU has some, it returns none."""
    model = problem.model
    tensors = [model.checkpoint.tensors[name] for name in model.module_shapes(EXPERTS, layer)]
    has_whole_words = all(tensor.held_bytes // model.experts % GPU_WORD_BYTES == 0 for tensor in tensors)
    others = {worker for group in groups if group != (gpu,) for worker in group}
    if not has_whole_words or not others.issubset(problem.workers.cpus):
        return []
    experts = [expert for expert, group in enumerate(groups) if group != (gpu,)]
    return sorted(experts, key=lambda expert: -problem.profiled.chance(layer, expert))
