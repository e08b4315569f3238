"""`numoe bench` measures the speed of prompts and of generation. Its tables are made from what --json prints."""

import logging
import statistics
from argparse import Namespace
from typing import Any

from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS
from numoe.plan import BUFFERS
from numoe_orchestrator.cli import bench_profile, display, sweep
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.service.benchmark import Benchmark, Workload

_DEFAULT_PROMPTS = (512,)
_DEFAULT_SWEEP_PROMPTS = (64, 512)

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    workload = _workload_from(args)
    args.ctx_size = args.ctx_size or workload.pages * PAGE_TOKENS
    deployment = deployment_from(args)
    if args.sweep:
        _sweep(args, deployment, workload)
        return
    result = _run(args, deployment, workload)
    if args.json:
        display.print_json(result)
    else:
        _print_result(result, workload)


def _workload_from(args: Namespace) -> Workload:
    default_prompts = _DEFAULT_SWEEP_PROMPTS if args.sweep else _DEFAULT_PROMPTS
    prompts = tuple(length for length in args.n_prompt or default_prompts if length)
    if not prompts and not args.n_gen:
        raise InputError("-p and -n are both 0, which leaves nothing to measure.")
    return Workload(prompts, args.n_gen, args.n_depth, args.repetitions, args.sequences)


def _run(args: Namespace, deployment: Deployment, workload: Workload) -> dict[str, Any]:
    with Session(setup_from(args, deployment)) as session:
        measurements = session.call(Benchmark(session.service, workload).run())
        limits = session.call(session.service.cluster.measure_limits()) if args.profile else {}
        workers = session.call(session.service.status()).workers
    cpu_workers = [worker for worker in workers if worker.kind == "cpu"]
    # A test's name starts with "pp" or "tg". Prompts are in order of length, so the longest stands for "pp".
    by_kind = {test[:2]: measurement for test, measurement in measurements.items()}

    result: dict[str, Any] = {kind: statistics.median(measurement.rates) for kind, measurement in by_kind.items()}
    result["load_s"] = session.load_seconds
    result["model"] = session.service.setup.name
    result["isa"] = cpu_workers[0].isa
    result["threads"] = sum(worker.threads for worker in cpu_workers)
    result["buffers"] = {buffer: sum(worker.memory[buffer] for worker in workers) for buffer in BUFFERS}
    result["tests"] = {test: _summary(measurement.rates) for test, measurement in measurements.items()}
    if args.profile:
        result["limits"] = {
            name: {"gb_s": limit.bytes_per_second / 1e9, "gop_s": limit.int8_ops_per_second / 1e9}
            for name, limit in limits.items()
        }
        result["profile"] = {
            kind: bench_profile.entries_of(measurement, workload.repetitions) for kind, measurement in by_kind.items()
        }
    return result


def _summary(rates: list[float]) -> dict[str, float]:
    return {"median": statistics.median(rates), "min": min(rates), "max": max(rates)}


def _print_result(result: dict[str, Any], workload: Workload) -> None:
    rows = [
        (test, f"{rates['median']:.1f}", f"{rates['min']:.1f}", f"{rates['max']:.1f}")
        for test, rates in result["tests"].items()
    ]
    title = f"{result['model']}: {result['threads']} threads, {result['isa']}, depth {workload.depth}"
    display.print_table(f"{title}, loaded in {result['load_s']:.2f} s", ("test", "tokens/s", "min", "max"), rows)
    for kind, entries in result.get("profile", {}).items():
        bench_profile.print_entries(kind, entries, result["limits"])


def _sweep(args: Namespace, deployment: Deployment, workload: Workload) -> None:
    """A setting that is refused, because it does not fit for instance, leaves the others to run."""
    runs = []
    for settings in sweep.combinations(args.sweep):
        try:
            result = _run(args, sweep.applied(deployment, settings), workload)
        except InputError as error:
            result = {"error": str(error)}
        runs.append({"settings": settings, **result})
    successes = [run for run in runs if "error" not in run]
    if not successes:
        raise InputError(runs[0]["error"])

    first = successes[0]
    if args.json:
        headline: dict[str, Any] = {key: first[key] for key in ("pp", "tg", "load_s") if key in first}
        display.print_json({**headline, "runs": runs})
        return
    columns = (*first["settings"], "weights", *first["tests"], "load s")
    rows = [_sweep_row(run) for run in runs]
    display.print_table(f"{first['model']}: tokens a second", columns, rows, numbers_from=len(first["settings"]) + 1)


def _sweep_row(run: dict[str, Any]) -> list[str]:
    settings = [str(value).lower() for value in run["settings"].values()]
    if "error" in run:
        log.warning("%s: %s", ", ".join(settings), run["error"])
        return [*settings, "refused"]
    buffers = ", ".join(f"{size_text(size)} {buffer}" for buffer, size in run["buffers"].items() if size)
    medians = [f"{rates['median']:.1f}" for rates in run["tests"].values()]
    return [*settings, buffers, *medians, f"{run['load_s']:.1f}"]
