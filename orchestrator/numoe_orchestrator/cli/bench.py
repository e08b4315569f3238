"""numoe bench"""

import statistics
from argparse import Namespace
from typing import Any

from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS
from numoe_orchestrator.benchmark import Benchmark, Measurement, Workload
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import setup_from


def main(args: Namespace) -> None:
    workload = Workload(args.n_prompt, args.n_gen, args.n_depth, args.repetitions, args.sequences)
    if not workload.prompt and not workload.generated:
        raise InputError("-p and -n are both 0, which leaves nothing to measure.")
    args.ctx_size = args.ctx_size or workload.pages * PAGE_TOKENS
    with Session(setup_from(args, deployment_from(args))) as session:
        measurements = session.call(Benchmark(session.service, workload).run())
        limits = session.call(session.service.cluster.measure_limits()) if args.profile else {}
        workers = session.call(session.service.status()).workers

    result: dict[str, Any] = {name: statistics.median(m.rates) for name, m in measurements.items()}
    result |= {"load_s": session.load_seconds, "isa": workers[0].isa, "threads": sum(w.threads for w in workers)}
    if args.profile:
        result["limits"] = {
            name: {"gb_s": most.bytes_per_second / 1e9, "gop_s": most.int8_ops_per_second / 1e9}
            for name, most in limits.items()
        }
        result["profile"] = {name: _profile(m, workload.repetitions) for name, m in measurements.items()}
    if args.json:
        display.print_json(result)
        return
    tests = {
        "pp": f"pp{workload.prompt}",
        "tg": f"tg{workload.generated}" + f" x{workload.parallel}" * (workload.parallel > 1),
    }
    rows = [
        (tests[name], f"{result[name]:.1f}", f"{min(m.rates):.1f}", f"{max(m.rates):.1f}")
        for name, m in measurements.items()
    ]
    title = f"{session.service.setup.name}: {result['threads']} threads, {result['isa']}, depth {workload.depth}"
    display.print_table(f"{title}, loaded in {session.load_seconds:.2f} s", ("test", "tokens/s", "min", "max"), rows)
    for name, entries in result.get("profile", {}).items():
        _print_profile(tests[name], entries, result["limits"])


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
        return (f"{entry[unit]:.1f}", f"{entry[unit] / limits[entry['worker']][unit]:.0%}") if entry[unit] else ("", "")

    rows = [
        (e["worker"], e["operation"], f"{e['ms']:.1f}", f"{e['share']:.1%}", *rate(e, "gb_s"), *rate(e, "gop_s"))
        for e in entries
    ]
    rows += [
        (name, "limit", "", "", f"{limit['gb_s']:.1f}", "", f"{limit['gop_s']:.1f}", "")
        for name, limit in limits.items()
    ]
    display.print_table(test, ("worker", "operation", "ms", "time", "GB/s", "of limit", "GOP/s", "of limit"), rows, 2)
