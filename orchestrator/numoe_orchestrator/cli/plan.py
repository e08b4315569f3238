"""numoe plan"""

import itertools
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from numoe.plan import BUFFERS, PAGE_TOKENS, ModelPlan, Shard
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.planning import Planning, this_machine
from numoe_orchestrator.cluster.probes import Probe, measured_rates
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.deployment_writer import write_deployment
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.planner.speed import GENERATED, PROMPT, CostModel


def main(args: Namespace) -> None:
    deployment = deployment_from(args)
    hardware = load_hardware(args.hardware) if args.hardware else this_machine(args)
    hosts = _hosts_of(deployment) if any(worker.is_remote for worker in deployment.workers) else ()
    with ExitStack() as stack:
        # One for each node, and one for workers that are bound to none.
        count = 0 if args.hardware else len(hardware.nodes) + (len(hardware.nodes) > 1)
        probes = [stack.enter_context(Probe()) for _ in range(count)]
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        planned = Planning(args, hardware, lambda source: hub.locate_headers(source, scratch))(deployment, hosts)
        problem, model = planned.problem, planned.plan.models[0]
        blocks = [tensor for name, tensor in problem.subject.checkpoint.tensors.items() if name.startswith("blk.")]
        rates = (
            measured_rates(probes, problem.crew, max(blocks, key=lambda tensor: tensor.held_bytes).held_as)
            if probes and not planned.plan.workers[0].address
            else None
        )
    if args.write:
        write_deployment(planned.settings, args.write)
    estimate = CostModel(problem, model, rates).estimate()
    if args.json:
        display.print_json(_as_json(planned) | {"estimate": {"pp": estimate.pp, "tg": estimate.tg}})
        return
    for title, each in zip(("Placement", "The draft's placement"), planned.plan.models, strict=False):
        _print_map(title, each, [worker.name for worker in planned.plan.workers])
    _print_memory(planned)
    print(f"\nSettings: {', '.join(f'{key} {str(value).lower()}' for key, value in _settings(planned).items())}.")
    basis = (
        "assumed rates"
        if rates is None
        else "a short trial of the CPU" + " and assumed GPU rates" * bool(problem.crew.gpus)
    )
    print(f"Estimate, from {basis}: {estimate.pp:.0f} tokens/s for a prompt of {PROMPT}, ", end="")
    print(f"and {estimate.tg:.1f} for {GENERATED} generated.")


def _hosts_of(deployment: Deployment) -> tuple[Host, ...]:
    import asyncio  # These are slow to import.

    from numoe_orchestrator.cluster.launchers.finder import Finder

    with closing(Finder()) as finder:
        return asyncio.run(finder.all_of(deployment))


def _settings(planned: Planned) -> dict[str, Any]:
    model, crew = planned.plan.models[0], planned.problem.crew
    keys = ["split"] * (len(crew.cpus) > 1) + ["gpu_layers", "cpu_moe", "no_host"] * bool(crew.gpus)
    keys += ["offload_rows"] * bool(model.offload_rows)
    sizes = {"context": model.pages * PAGE_TOKENS, "step_rows": model.step_rows} | (
        {"states": model.slots} if model.slots else {}
    )
    return sizes | {key: getattr(planned.settings.placement, key) for key in keys}


def _as_json(planned: Planned) -> dict[str, Any]:
    plan = planned.plan

    def names(shards: list[Shard], streamed: bool = False) -> list[str]:
        return [plan.workers[shard.worker].name for shard in shards if shard.streamed == streamed]

    def placement(model: ModelPlan) -> dict[str, Any]:
        count = model.stages[-1].end - 1
        layers = [
            {"attention": names(model.shards_of("attention", n)), "experts": names(model.shards_of("experts", n))}
            | ({"dense": dense} if (dense := names(model.shards_of("dense", n))) else {})
            | ({"streamed_to": streamed} if (streamed := names(model.shards_of("experts", n), True)) else {})
            for n in range(count)
        ]
        embeddings, output = model.shards_of("embeddings", 0), model.shards_of("output", count)
        return {"layers": layers, "embeddings": names(embeddings), "output": names(output)}

    workers = [
        {"name": worker.name, "kind": worker.kind, "cpus": list(worker.cpus), "numa_node": worker.numa_node}
        | {"weights": usage.buffers.total(), "context": usage.context(plan.models[0].pages), "compute": usage.compute}
        | {"buffers": {buffer: usage.buffers[buffer] for buffer in BUFFERS}}
        for worker, usage in zip(plan.workers, planned.usage, strict=True)
    ]
    draft = {"draft": placement(plan.models[1])} if len(plan.models) > 1 else {}
    return {"workers": workers, **placement(plan.models[0]), **draft, "settings": _settings(planned)}


def _print_map(title: str, model: ModelPlan, names: list[str]) -> None:
    """A run of blocks whose sublayers are on the same workers is one row, with each worker's part of the whole run."""

    def cells(shards: list[Shard]) -> list[str]:
        parts: list[list[str]] = [[] for _ in names]
        for kind, streamed in dict.fromkeys((shard.kind, shard.streamed) for shard in shards):
            for worker, words in enumerate(parts):
                size = sum(s.size for s in shards if (s.worker, s.kind, s.streamed) == (worker, kind, streamed))
                part = size / sum(shard.size for shard in shards if shard.kind == kind and not shard.streamed)
                words += [f"{'streamed ' * streamed}{kind}" + f" {part:.0%}" * (part < 1)] if size else []
        return [", ".join(words) for words in parts]

    def block(layer: int) -> list[Shard]:
        return model.shards_of("attention", layer) + model.shards_of("dense", layer) + model.shards_of("experts", layer)

    count = model.stages[-1].end - 1
    rows = [["input", *cells(model.shards_of("embeddings", 0))]]
    for _, run in itertools.groupby(range(count), lambda n: [(s.worker, s.kind, s.streamed) for s in block(n)]):
        layers = list(run)
        rows.append([format_list(layers), *cells([shard for layer in layers for shard in block(layer)])])
    rows.append(["output", *cells(model.shards_of("output", count))])
    display.print_table(title, ("layers", *names), rows, numbers_from=1 + len(names))


def _print_memory(planned: Planned) -> None:
    pages, used = planned.plan.models[0].pages, [b for b in BUFFERS if any(u.buffers[b] for u in planned.usage)]
    rows = []
    for worker, usage in zip(planned.plan.workers, planned.usage, strict=True):
        sizes = [*(usage.buffers[buffer] for buffer in used), usage.context(pages), usage.compute]
        nodes = format_list(worker.memory_nodes)
        rows.append([worker.name, worker.kind, format_list(worker.cpus), nodes, *map(size_text, [*sizes, sum(sizes)])])
    display.print_table("Memory", ("worker", "kind", "cpus", "node", *used, "context", "compute", "total"), rows, 4)
