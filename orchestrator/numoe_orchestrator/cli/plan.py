"""`numoe plan` makes a plan from the checkpoint's headers alone, and estimates its speed."""

import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path

from numoe_orchestrator.cli import display, plan_report
from numoe_orchestrator.cli.serve_settings import served_deployment
from numoe_orchestrator.cluster.probes import Probe, measured_rates
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.deployment_writer import write_deployment
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.planner.rates import Rates
from numoe_orchestrator.planner.speed import GENERATED, PROMPT, CostModel
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine


def main(args: Namespace) -> None:
    deployment = served_deployment(args)
    hardware = load_hardware(args.hardware) if args.hardware else this_machine(args.numa)
    hosts = _hosts_of(deployment)
    options = PlanningOptions(args.gpu, hardware_file=args.hardware, asked_to_quantize=bool(args.quantize))
    with ExitStack() as stack:
        probes = [] if args.hardware else _start_probes(stack, hardware)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        planning = Planning(options, hardware, lambda source: hub.locate_headers(source, scratch))
        planned = planning(deployment, hosts)
        rates = _trial_rates(probes, planned)
    if args.write:
        write_deployment(planned.settings, args.write)

    estimate = CostModel(planned.problem, planned.plan.models[0], rates).estimate()
    if args.json:
        report = plan_report.as_json(planned)
        report["estimate"] = {"pp": estimate.pp, "tg": estimate.tg}
        display.print_json(report)
        return
    plan_report.print_tables(planned)
    speeds = f"{estimate.pp:.0f} tokens/s for a prompt of {PROMPT}, and {estimate.tg:.1f} for {GENERATED} generated"
    print(f"Estimate, from {_basis(planned, rates)}: {speeds}.")


def _hosts_of(deployment: Deployment) -> tuple[Host, ...]:
    if not any(worker.is_remote for worker in deployment.workers):
        return ()
    import asyncio  # These are slow to import.

    from numoe_orchestrator.cluster.launchers.finder import HostFinder

    with closing(HostFinder()) as finder:
        return asyncio.run(finder.all_of(deployment))


def _start_probes(stack: ExitStack, hardware: Hardware) -> list[Probe]:
    count = len(hardware.nodes)
    if count > 1:
        count += 1  # This probe is for workers that are bound to no node.
    return [stack.enter_context(Probe()) for _ in range(count)]


def _trial_rates(probes: list[Probe], planned: Planned) -> tuple[Rates, ...] | None:
    """Times this machine's CPU workers, on the weight type of the largest tensor in the model's blocks."""
    if not probes or planned.plan.workers[0].address:
        return None
    tensors = planned.problem.model.checkpoint.tensors
    block_tensors = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
    largest = max(block_tensors, key=lambda tensor: tensor.held_bytes)
    return measured_rates(probes, planned.problem.workers, largest.held_as)


def _basis(planned: Planned, rates: tuple[Rates, ...] | None) -> str:
    if rates is None:
        return "assumed rates"
    if any(worker.is_gpu for worker in planned.plan.workers):
        return "a short trial of the CPU and assumed GPU rates"
    return "a short trial of the CPU"
