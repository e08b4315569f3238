"""What a model's plan takes on each worker."""

import math

from numoe.graph.costs import GraphCosts
from numoe.graph.rows import FLOAT_BYTES, RowsShape
from numoe.limits import PAGE_TOKENS, max_page_table_entries, staging_bytes
from numoe.plan import EMBEDDINGS, EXPERTS, OUTPUT, ModelPlan, Shard
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.scratch import cpu_rows_bytes, gpu_rows_bytes, gpu_scores_bytes
from numoe_orchestrator.planner.usage import Usage

MIB = 1 << 20
CPU_PROCESS_BYTES = 41 * MIB  # Python and its libraries take this much in a worker that a holder has forked.
_GPU_DRIVER_BYTES = {"cuda": 256 * MIB, "webgpu": 64 * MIB}  # These are in the GPU's memory.
_THREAD_SCRATCH_BYTES = 2 << 20  # A thread touches about this much of its scratch in a long step.
_MATRICES_PER_EXPERT = 3  # These are gate, up and down.
_STREAMING_SLOTS = 2  # A GPU holds the streamed experts of this many blocks.


def usage_of(problem: Problem, plan: ModelPlan) -> tuple[Usage, ...]:
    shards: list[list[Shard]] = [[] for _ in problem.workers.plans]
    for shard in plan.shards:
        shards[shard.worker].append(shard)
    return tuple(_worker_usage(problem, plan, worker, own) for worker, own in enumerate(shards))


def gpu_compute_bytes(problem: Problem, worker: int, streams: bool) -> int:
    """This does not depend on what the GPU is given, so it can be set aside before that is decided."""
    profiled = problem.profiled
    size = gpu_rows_bytes(profiled.all_costs, problem.step_rows)
    size += problem.model.residual_shape(0).buffer_bytes(problem.step_rows)  # It stays alive beside a shard's rows.
    size += 2 * FLOAT_BYTES * max_page_table_entries(problem.pages)
    size += gpu_scores_bytes(profiled.all_costs, problem.pages * PAGE_TOKENS)
    if streams:
        size += _streaming_bytes(problem)
    if not problem.is_draft:
        size += _GPU_DRIVER_BYTES[problem.workers.plans[worker].kind]
    return size


def _worker_usage(problem: Problem, plan: ModelPlan, worker: int, shards: list[Shard]) -> Usage:
    profiled = problem.profiled
    is_gpu = worker in problem.workers.gpus
    layers = _layers_run_by(problem, plan, worker)
    stage_graphs = [profiled.stage_work(layer).costs for layer in layers]
    shard_graphs = [profiled.shard_costs(shard) for shard in shards]
    graphs = stage_graphs + shard_graphs
    usage = Usage(page=problem.page_bytes(graphs, is_gpu), states=problem.state_bytes(graphs, is_gpu))

    buffer = _buffer_of(problem, plan, worker)
    for costs in stage_graphs:
        _hold(usage, costs, buffer)
    for shard, costs in zip(shards, shard_graphs, strict=True):
        if shard.kind == EXPERTS and plan.resident_fraction < 1 and not is_gpu:
            usage.buffers[buffer] += math.ceil(plan.resident_fraction * costs.weight_bytes)
        elif not shard.streamed and not _uses_the_embeddings(problem, plan, shard):
            _hold(usage, costs, buffer)
    for layer, cache in plan.cache_shards.items():
        if cache.worker == worker:
            usage.buffers[buffer] += len(cache.cached) * profiled.routed_bytes(layer) // problem.model.experts

    if not is_gpu:
        usage.compute = cpu_rows_bytes(_distinct(graphs), plan.step_rows)
        usage.compute += _handed_bytes(problem, plan, worker, layers, shards)
        if plan.resident_fraction < 1:
            largest_matrix = max(tensor.file_bytes // tensor.matrices for tensor in problem.model.expert_tensors)
            usage.compute += staging_bytes(_MATRICES_PER_EXPERT * largest_matrix)
        if not problem.is_draft:
            usage.compute += CPU_PROCESS_BYTES + _THREAD_SCRATCH_BYTES * problem.workers.plans[worker].threads
    elif shards:
        usage.compute = gpu_compute_bytes(problem, worker, streams=any(shard.streamed for shard in shards))
    return usage


def _layers_run_by(problem: Problem, plan: ModelPlan, worker: int) -> list[int]:
    """Returns the layers of the worker's own stages, and the blocks that it runs as a member of a team."""
    layers: list[int] = []
    for stage in plan.stages:
        if stage.worker == worker:
            layers += stage.layers
        elif worker in plan.team_of(stage, set(problem.workers.gpus)):
            layers += stage.blocks(problem.model.layers)
    return layers


def _buffer_of(problem: Problem, plan: ModelPlan, worker: int) -> str:
    if worker in problem.workers.gpus:
        return "device"
    if worker in problem.workers.on_later_hosts and plan.buffer == "host":
        return "packed"
    return plan.buffer


def _hold(usage: Usage, costs: GraphCosts, buffer: str) -> None:
    """Weights that cannot be mapped are packed instead."""
    size = costs.mappable_bytes if buffer == "mapped" else costs.weight_bytes
    usage.buffers[buffer] += size
    usage.buffers["packed"] += costs.weight_bytes - size


def _uses_the_embeddings(problem: Problem, plan: ModelPlan, shard: Shard) -> bool:
    """A worker holds a slice of a tied table once, for both its uses."""
    if shard.kind != OUTPUT or not problem.model.output.projection.is_tied:
        return False
    return any((other.worker, other.slices) == (shard.worker, shard.slices) for other in plan.shards_of(EMBEDDINGS, 0))


def _distinct(graphs: list[GraphCosts]) -> list[GraphCosts]:
    return list({id(costs): costs for costs in graphs}.values())


def _handed_bytes(problem: Problem, plan: ModelPlan, worker: int, layers: list[int], shards: list[Shard]) -> int:
    """Returns the bytes of the rows that a CPU worker keeps between its graphs, or writes for other workers."""
    model = problem.model
    shapes: list[RowsShape] = []
    if layers:
        residual = model.residual_shape(0)
        shapes += [residual, residual]  # The stream and its normed copy stay alive while the worker's own shards run.
        if len(problem.workers.plans) > 1 and any(stage.worker == worker for stage in plan.stages):
            shapes.append(residual)  # This is the input of a call.
    if model.layers in layers:
        shapes.append(RowsShape(model.embedding.hidden, model.most_outputs))  # These are the states that are returned.
        if len(plan.shards_of(OUTPUT, model.layers)) > 1:
            shapes.append(RowsShape(model.vocabulary, model.most_outputs))  # The shards' logits are joined here.

    gpus = set(problem.workers.gpus)
    if any(worker in plan.team_of(stage, gpus) for stage in plan.stages):
        shapes.append(model.residual_shape(0))  # Its partial results take turns between two buffers.

    results = set()
    for shard in shards:
        if plan.caller_of(shard).worker != worker:
            width = model.module(shard.kind, shard.layer).result_width(shard)
            results.add(RowsShape(width, model.most_outputs if shard.kind == OUTPUT else 0))
    return sum(shape.buffer_bytes(plan.step_rows) for shape in (*shapes, *results))


def _streaming_bytes(problem: Problem) -> int:
    """The biases of streamed experts stay on the GPU."""
    model = problem.model
    largest_block = max(map(problem.profiled.routed_bytes, model.routed_layers), default=0)
    biases = 0
    for layer in model.routed_layers:
        names = [name for name in model.module_shapes(EXPERTS, layer) if name.endswith(".bias")]
        biases += sum(model.checkpoint.tensors[name].held_bytes for name in names)
    return _STREAMING_SLOTS * largest_block + biases
