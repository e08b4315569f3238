"""Shows a plan, as tables or as JSON."""

import itertools
from typing import Any

from numoe.limits import PAGE_TOKENS
from numoe.plan import BUFFERS, ModelPlan, Shard
from numoe_orchestrator.cli import display
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.planner.description import holders_by_part


def as_json(planned: Planned) -> dict[str, Any]:
    plan = planned.plan
    names = [worker.name for worker in plan.workers]
    report: dict[str, Any] = {"workers": _workers_json(planned)}
    report.update(holders_by_part(plan.models[0], names))
    if len(plan.models) > 1:
        report["draft"] = holders_by_part(plan.models[1], names)
    report["settings"] = _settings(planned)
    return report


def print_tables(planned: Planned) -> None:
    plan = planned.plan
    names = [worker.name for worker in plan.workers]
    _print_placement("Placement", plan.models[0], names)
    if len(plan.models) > 1:
        _print_placement("The draft's placement", plan.models[1], names)
    _print_memory(planned)
    settings = ", ".join(f"{key} {str(value).lower()}" for key, value in _settings(planned).items())
    print(f"\nSettings: {settings}.")


def _settings(planned: Planned) -> dict[str, Any]:
    """Returns those of the chosen settings that make a difference to this plan."""
    model = planned.plan.models[0]
    worker_set = planned.problem.workers
    placement = planned.settings.placement
    settings: dict[str, Any] = {"context": model.pages * PAGE_TOKENS, "step_rows": model.step_rows}
    if model.slots:
        settings["states"] = model.slots
    if len(worker_set.cpus) > 1:
        settings["split"] = placement.split
    if worker_set.gpus:
        settings.update(gpu_layers=placement.gpu_layers, cpu_moe=placement.cpu_moe, no_host=placement.no_host)
    if model.cached_experts:
        settings["cached_experts"] = sum(map(len, model.cached_experts))
    if model.resident_fraction < 1:
        settings["resident_fraction"] = round(model.resident_fraction, 2)
    if model.offload_rows:
        settings["offload_rows"] = placement.offload_rows
    return settings


def _workers_json(planned: Planned) -> list[dict[str, Any]]:
    pages = planned.plan.models[0].pages
    return [
        {
            "name": worker.name,
            "kind": worker.kind,
            "cpus": list(worker.cpus),
            "numa_node": worker.numa_node,
            "weights": usage.buffers.total(),
            "context": usage.context(pages),
            "compute": usage.compute,
            "buffers": {buffer: usage.buffers[buffer] for buffer in BUFFERS},
        }
        for worker, usage in zip(planned.plan.workers, planned.usage, strict=True)
    ]


def _print_placement(title: str, model: ModelPlan, names: list[str]) -> None:
    """Consecutive blocks whose sublayers are on the same workers make one row."""

    def row(label: str, shards: list[Shard]) -> list[str]:
        return [label, *(_holdings_text(shards, worker) for worker in range(len(names)))]

    def layout(layer: int) -> list[tuple[int, str, bool]]:
        return [(shard.worker, shard.kind, shard.streamed) for shard in _shards_of_blocks(model, [layer])]

    block_count = model.block_count
    rows = [row("input", model.shards_of("embeddings", 0))]
    for _, group in itertools.groupby(range(block_count), layout):
        layers = list(group)
        rows.append(row(format_list(layers), _shards_of_blocks(model, layers)))
    rows.append(row("output", model.shards_of("output", block_count)))
    display.print_table(title, ("layers", *names), rows, numbers_from=1 + len(names))


def _shards_of_blocks(model: ModelPlan, layers: list[int]) -> list[Shard]:
    shards = []
    for layer in layers:
        for kind in ("attention", "dense", "experts"):
            shards += model.shards_of(kind, layer)
    return shards


def _holdings_text(shards: list[Shard], worker: int) -> str:
    """Names the kinds of shard that the worker holds, each with its percentage unless the worker holds it all."""
    holdings = []
    for kind, streamed in dict.fromkeys((shard.kind, shard.streamed) for shard in shards):
        of_kind = [shard for shard in shards if shard.kind == kind]
        held = sum(shard.size for shard in of_kind if shard.worker == worker and shard.streamed == streamed)
        if not held:
            continue
        whole = sum(shard.size for shard in of_kind if not shard.streamed)
        text = f"streamed {kind}" if streamed else kind
        if held < whole:
            text += f" {held / whole:.0%}"
        holdings.append(text)
    return ", ".join(holdings)


def _print_memory(planned: Planned) -> None:
    pages = planned.plan.models[0].pages
    buffers = [buffer for buffer in BUFFERS if any(usage.buffers[buffer] for usage in planned.usage)]
    rows = []
    for worker, usage in zip(planned.plan.workers, planned.usage, strict=True):
        sizes = [usage.buffers[buffer] for buffer in buffers]
        sizes += [usage.context(pages), usage.compute]
        sizes.append(sum(sizes))
        row = [worker.name, worker.kind, format_list(worker.cpus), format_list(worker.memory_nodes)]
        rows.append(row + [size_text(size) for size in sizes])
    columns = ("worker", "kind", "cpus", "node", *buffers, "context", "compute", "total")
    display.print_table("Memory", columns, rows, numbers_from=4)
