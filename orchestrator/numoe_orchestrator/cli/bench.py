"""numoe bench"""

import logging
import statistics
from argparse import Namespace
from typing import Any

from numoe.errors import InputError
from numoe.plan import BUFFERS, PAGE_TOKENS
from numoe_orchestrator.cli import display, sweep
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.service.benchmark import Benchmark, Measurement, Workload

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    prompts = tuple(filter(None, args.n_prompt or ((64, 512) if args.sweep else (512,))))
    workload = Workload(prompts, args.n_gen, args.n_depth, args.repetitions, args.sequences)
    if not workload.prompts and not workload.generated:
        raise InputError("-p and -n are both 0, which leaves nothing to measure.")
    args.ctx_size = args.ctx_size or workload.pages * PAGE_TOKENS
    deployment = deployment_from(args)
    if args.sweep:
        _sweep(args, deployment, workload)
        return
    result = _run(args, deployment, workload)
    if args.json:
        display.print_json(result)
        return
    rows = [
        (test, *(f"{rates[key]:.1f}" for key in ("median", "min", "max"))) for test, rates in result["tests"].items()
    ]
    title = f"{result['model']}: {result['threads']} threads, {result['isa']}, depth {workload.depth}"
    display.print_table(f"{title}, loaded in {result['load_s']:.2f} s", ("test", "tokens/s", "min", "max"), rows)
    for name, entries in result.get("profile", {}).items():
        _print_profile(name, entries, result["limits"])


def _run(args: Namespace, deployment: Deployment, workload: Workload) -> dict[str, Any]:
    """`pp` is the longest prompt's."""
    with Session(setup_from(args, deployment)) as session:
        measurements = session.call(Benchmark(session.service, workload).run())
        limits = session.call(session.service.cluster.measure_limits()) if args.profile else {}
        workers = session.call(session.service.status()).workers
    cpus = [worker for worker in workers if worker.kind == "cpu"]
    result: dict[str, Any] = {test[:2]: statistics.median(m.rates) for test, m in measurements.items()}
    result |= {"load_s": session.load_seconds, "model": session.service.setup.name, "isa": cpus[0].isa}
    result["threads"] = sum(worker.threads for worker in cpus)
    result["buffers"] = {buffer: sum(worker.memory[buffer] for worker in workers) for buffer in BUFFERS}
    result["tests"] = {
        test: {"median": statistics.median(m.rates), "min": min(m.rates), "max": max(m.rates)}
        for test, m in measurements.items()
    }
    if args.profile:
        result["limits"] = {
            name: {"gb_s": most.bytes_per_second / 1e9, "gop_s": most.int8_ops_per_second / 1e9}
            for name, most in limits.items()
        }
        result["profile"] = {test[:2]: _profile(m, workload.repetitions) for test, m in measurements.items()}
    return result


def _sweep(args: Namespace, deployment: Deployment, workload: Workload) -> None:
    """A setting that is refused, because it does not fit for instance, leaves the others to run."""
    runs = []
    for settings in sweep.combinations(args.sweep):
        try:
            runs.append({"settings": settings} | _run(args, sweep.applied(deployment, settings), workload))
        except InputError as error:
            runs.append({"settings": settings, "error": str(error)})
    first = next((run for run in runs if "error" not in run), None)
    if first is None:
        raise InputError(runs[0]["error"])
    if args.json:
        display.print_json({key: first[key] for key in ("pp", "tg", "load_s") if key in first} | {"runs": runs})
        return

    def row(run: dict[str, Any]) -> list[str]:
        settings = [str(value).lower() for value in run["settings"].values()]
        if "error" in run:
            log.warning("%s: %s", ", ".join(settings), run["error"])
            return [*settings, "refused"]
        buffers = ", ".join(f"{size_text(size)} {buffer}" for buffer, size in run["buffers"].items() if size)
        return [
            *settings,
            buffers,
            *(f"{rates['median']:.1f}" for rates in run["tests"].values()),
            f"{run['load_s']:.1f}",
        ]

    columns = (*first["settings"], "weights", *first["tests"], "load s")
    display.print_table(f"{first['model']}: tokens a second", columns, list(map(row, runs)), len(first["settings"]) + 1)


def _profile(measurement: Measurement, repetitions: int) -> list[dict[str, Any]]:
    """The longest operation first, then the time in which the first worker ran none."""

    def entry(worker: str, operation: str, totals: dict[str, float]) -> dict[str, Any]:
        seconds = totals["seconds"]
        return {
            "worker": worker,
            "operation": operation,
            "ms": 1e3 * seconds / repetitions,
            "share": seconds / measurement.seconds,
            "gb_s": (totals.get("weight_bytes", 0) + totals.get("cache_bytes", 0)) / seconds / 1e9,
            "gop_s": 2 * totals.get("macs", 0) / seconds / 1e9,
        }

    entries = [entry(*key, totals) for key, totals in measurement.operations.items() if totals["seconds"] > 0]
    first = next(iter(measurement.operations))[0]
    inside = sum(totals["seconds"] for (worker, _), totals in measurement.operations.items() if worker == first)
    rest = entry(first, "Python and gRPC", {"seconds": max(1e-9, measurement.seconds - inside)})
    return [*sorted(entries, key=lambda e: (e["worker"], -e["ms"])), rest]


def _print_profile(test: str, entries: list[dict[str, Any]], limits: dict[str, dict[str, float]]) -> None:
    def rate(entry: dict[str, Any], unit: str) -> tuple[str, str]:
        if not entry[unit] or entry["worker"] not in limits:
            return f"{entry[unit]:.1f}" if entry[unit] else "", ""
        return f"{entry[unit]:.1f}", f"{entry[unit] / limits[entry['worker']][unit]:.0%}"

    rows = [
        (e["worker"], e["operation"], f"{e['ms']:.1f}", f"{e['share']:.1%}", *rate(e, "gb_s"), *rate(e, "gop_s"))
        for e in entries
    ]
    rows += [
        (name, "limit", "", "", f"{limit['gb_s']:.1f}", "", f"{limit['gop_s']:.1f}", "")
        for name, limit in limits.items()
    ]
    display.print_table(test, ("worker", "operation", "ms", "time", "GB/s", "of limit", "GOP/s", "of limit"), rows, 2)
