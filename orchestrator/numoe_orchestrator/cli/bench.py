"""`numoe bench` measures the speed of prompts and of generation."""

import logging
import statistics
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS
from numoe.plan import BUFFERS, Plan
from numoe_orchestrator.cli import bench_profile, bench_table, display, sweep
from numoe_orchestrator.cli.bench_table import Run
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import catalog_from
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.service.benchmark import Benchmark, Workload

_DEFAULT_PROMPTS = (512,)
_DEFAULT_SWEEP_PROMPTS = (64, 512)
_DEFAULT_GENERATED = (128,)

# This has the report for each combination of listed flags, by the id of their namespace, and each plan.
_Measured = dict[tuple[int, Plan], dict[str, Any]]

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    """A combination that is refused, because it does not fit for instance, leaves the others to run."""
    cases = list(_cases(args))
    runs = []
    reports = []
    measured: _Measured = {}
    for settings, own_args, deployment in cases:
        try:
            run, report = _run(settings, own_args, deployment, measured)
            if run:
                runs.append(run)
        except InputError as error:
            if len(cases) == 1:
                raise
            log.warning("%s is refused: %s", bench_table.settings_text(settings), error)
            report = {"error": str(error)}
        reports.append({"settings": settings, **report})
    successes = [report for report in reports if "error" not in report]
    if not successes:
        raise InputError(reports[0]["error"])

    if not args.json:
        bench_table.print_runs(runs, args.output or "md")
        for report in successes:
            for kind, entries in report.get("profile", {}).items():
                bench_profile.print_entries(
                    f"{kind} {bench_table.settings_text(report['settings'])}", entries, report["limits"]
                )
    elif args.sweep or len(cases) > 1:
        headline: dict[str, Any] = {key: successes[0][key] for key in ("pp", "tg", "load_s") if key in successes[0]}
        display.print_json({**headline, "runs": reports})
    else:
        display.print_json(reports[0])


def _cases(args: Namespace) -> Iterator[tuple[dict[str, Any], Namespace, Deployment]]:
    swept = sweep.combinations(args.sweep)
    if len(swept) * len(args.variants) > sweep.MAX_COMBINATIONS:
        raise InputError(f"The lists and --sweep together ask for more than {sweep.MAX_COMBINATIONS} runs.")
    for listed, own_args in args.variants:
        own_args.has_own_context = bool(own_args.ctx_size)
        own_args.ctx_size = own_args.ctx_size or _workload_from(own_args).pages * PAGE_TOKENS
        own_args.swa_full = True  # Each repetition goes back to the same prefix, whose window must still be there.
        deployment = deployment_from(own_args)
        for settings in swept:
            yield {**listed, **settings}, own_args, sweep.applied(deployment, settings)


def _workload_from(args: Namespace) -> Workload:
    default_prompts = _DEFAULT_SWEEP_PROMPTS if args.sweep else _DEFAULT_PROMPTS
    prompts = tuple(sorted(set(args.n_prompt or default_prompts) - {0}))
    generated = tuple(sorted(set(args.n_gen or _DEFAULT_GENERATED) - {0}))
    if not (prompts or generated or args.pg):
        raise InputError("-p and -n are both 0, which leaves nothing to measure.")
    return Workload(prompts, generated, tuple(args.pg), args.n_depth, args.repetitions, args.sequences)


def _run(
    settings: dict[str, Any], args: Namespace, deployment: Deployment, measured: _Measured
) -> tuple[Run | None, dict[str, Any]]:
    """Returns what the table shows, and what --json prints. A sweep measures no placement twice."""
    workload = _workload_from(args)
    catalog = catalog_from(args, deployment)
    diffusion = catalog.default and catalog.default.model.diffusion
    if diffusion and not args.has_own_context:  # A canvas may reach beyond the tokens that are asked for.
        context = args.ctx_size + workload.parallel * diffusion.canvas_tokens
        catalog = catalog_from(args, deployment.changed(model=deployment.model.changed(context=context)))
    with Session(catalog) as session:
        case = (id(args), session.service.supervisor.arrangement.planned.plan)
        if case in measured:
            twin = bench_table.settings_text(measured[case]["same_as"])
            log.info("%s gives the same placement as %s, and is left out.", bench_table.settings_text(settings), twin)
            return None, measured[case]
        measurements = session.call(Benchmark(session.service, workload).run())
        limits = session.call(session.service.cluster.measure_limits()) if args.profile else {}
        workers = session.call(session.service.status()).workers
    # Tests are in order of length, so the longest stands for "pp", and for "tg".
    by_kind = {test[:2]: measurement for test, measurement in measurements.items() if "+" not in test}

    setup = session.service.setup
    run = Run(settings, setup.name, setup.model, deployment, list(workers), workload.depth, measurements)
    report: dict[str, Any] = {kind: statistics.median(measurement.rates) for kind, measurement in by_kind.items()}
    report["load_s"] = session.load_seconds
    report["model"] = setup.name
    report["isa"] = run.isa
    report["threads"] = run.threads
    report["buffers"] = {buffer: sum(worker.memory[buffer] for worker in workers) for buffer in BUFFERS}
    report["tests"] = {test: _summary(measurement.rates) for test, measurement in measurements.items()}
    if setup.model.diffusion:
        report["step_ms"] = {test: each.step_milliseconds for test, each in measurements.items() if each.canvas_steps}
    if args.profile:
        report["limits"] = {
            name: {"gb_s": limit.bytes_per_second / 1e9, "gop_s": limit.int8_ops_per_second / 1e9}
            for name, limit in limits.items()
        }
        report["profile"] = {
            kind: bench_profile.entries_of(measurement, workload.repetitions) for kind, measurement in by_kind.items()
        }
    measured[case] = {**report, "same_as": settings}
    return run, report


def _summary(rates: list[float]) -> dict[str, float]:
    return {"median": statistics.median(rates), "min": min(rates), "max": max(rates)}
