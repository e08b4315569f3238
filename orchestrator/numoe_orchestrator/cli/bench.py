"""`numoe bench` measures the speed of prompts and of generation."""

import logging
import statistics
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS
from numoe.plan import BUFFERS, Plan
from numoe_orchestrator.cli import bench_profile, bench_table, display, sweep
from numoe_orchestrator.cli.bench_table import Run
from numoe_orchestrator.cli.overrides import deployment_from, deployment_in_file
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import catalog_from
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.service.benchmark import Benchmark, Measurement, Workload
from numoe_orchestrator.service.setup import Catalog

_DEFAULT_PROMPTS = (512,)
_DEFAULT_SWEEP_PROMPTS = (64, 512)
_DEFAULT_GENERATED = (128,)

log = logging.getLogger(__name__)


class _Case(NamedTuple):
    """One combination of the listed flags and of the swept settings."""

    settings: dict[str, Any]  # These are the values in which the cases differ.
    variant: int  # Cases that have the same flags, and differ only by --sweep, have the same number.
    args: Namespace
    deployment: Deployment
    has_own_context: bool  # Without -c, the context is as long as the workload needs.


_Report = dict[str, Any]  # This is what --json prints for a case.
_Measured = dict[tuple[int, Plan], _Report]  # The key is a case's variant and its plan.


def main(args: Namespace) -> None:
    """A combination that is refused, because it does not fit for instance, leaves the others to run."""
    cases = list(_cases(args))
    runs = []
    reports = []
    measured: _Measured = {}
    for case in cases:
        try:
            run, report = _run(case, measured)
            if run:
                runs.append(run)
        except InputError as error:
            if len(cases) == 1:
                raise
            log.warning("%s is refused: %s", bench_table.settings_text(case.settings), error)
            report = {"error": str(error)}
        reports.append({"settings": case.settings, **report})
    successes = [report for report in reports if "error" not in report]
    if not successes:
        raise InputError(reports[0]["error"])

    if not args.json:
        bench_table.print_runs(runs, args.output or "md")
        for report in successes:
            _print_profiles(report)
    elif args.sweep or len(cases) > 1:
        headline: dict[str, Any] = {key: successes[0][key] for key in ("pp", "tg", "load_s") if key in successes[0]}
        display.print_json({**headline, "runs": reports})
    else:
        display.print_json(reports[0])


def _cases(args: Namespace) -> Iterator[_Case]:
    swept = sweep.combinations(args.sweep)
    if len(swept) * len(args.variants) > sweep.MAX_COMBINATIONS:
        raise InputError(f"The lists and --sweep together ask for more than {sweep.MAX_COMBINATIONS} runs.")
    for variant, (listed, own_args) in enumerate(args.variants):
        if args.file:
            own_args.in_file = deployment_in_file(args)  # All variants share one reading of the file.
        has_own_context = bool(own_args.ctx_size)
        if not has_own_context:
            own_args.ctx_size = _workload_from(own_args).pages * PAGE_TOKENS
        own_args.swa_full = True  # Each repetition goes back to the same prefix, whose window must still be there.
        deployment = deployment_from(own_args)
        for settings in swept:
            yield _Case({**listed, **settings}, variant, own_args, sweep.applied(deployment, settings), has_own_context)


def _workload_from(args: Namespace) -> Workload:
    default_prompts = _DEFAULT_SWEEP_PROMPTS if args.sweep else _DEFAULT_PROMPTS
    prompts = tuple(sorted(set(args.n_prompt or default_prompts) - {0}))
    generated = tuple(sorted(set(args.n_gen or _DEFAULT_GENERATED) - {0}))
    if not (prompts or generated or args.pg):
        raise InputError("-p and -n are both 0, which leaves nothing to measure.")
    return Workload(prompts, generated, tuple(args.pg), args.n_depth, args.repetitions, args.sequences)


def _run(case: _Case, measured: _Measured) -> tuple[Run | None, _Report]:
    """Returns what the table shows, and what --json prints. A sweep measures no placement twice."""
    workload = _workload_from(case.args)
    with Session(_catalog_for(case, workload)) as session:
        key = (case.variant, session.service.supervisor.arrangement.planned.plan)
        if key in measured:
            own = bench_table.settings_text(case.settings)
            twin = bench_table.settings_text(measured[key]["same_as"])
            log.info("%s gives the same placement as %s, and is left out.", own, twin)
            return None, measured[key]
        measurements = session.call(Benchmark(session.service, workload).run())
        limits = session.call(session.service.cluster.measure_limits()) if case.args.profile else {}
        workers = session.call(session.service.status()).workers

    setup = session.service.setup
    run = Run(case.settings, setup.name, setup.model, case.deployment, list(workers), workload.depth, measurements)
    report = _report_of(run, session.load_seconds)
    if case.args.profile:
        report["limits"] = {
            name: {"gb_s": limit.bytes_per_second / 1e9, "gop_s": limit.int8_ops_per_second / 1e9}
            for name, limit in limits.items()
        }
        report["profile"] = {
            kind: bench_profile.entries_of(measurement, workload.repetitions)
            for kind, measurement in _longest_by_kind(run).items()
        }
    measured[key] = {**report, "same_as": case.settings}
    return run, report


def _catalog_for(case: _Case, workload: Workload) -> Catalog:
    """A diffusion model's canvas may reach beyond the tokens that are asked for, so that model gets more context."""
    catalog = catalog_from(case.args, case.deployment)
    setup = catalog.default
    if setup is None or setup.model.diffusion is None or case.has_own_context:
        return catalog
    context = case.args.ctx_size + workload.parallel * setup.model.diffusion.canvas_tokens
    deployment = setup.deployment.changed(model=setup.deployment.model.changed(context=context))
    return replace(catalog, default=replace(setup, deployment=deployment))


def _report_of(run: Run, load_seconds: float) -> _Report:
    report: _Report = {kind: statistics.median(each.rates) for kind, each in _longest_by_kind(run).items()}
    report["load_s"] = load_seconds
    report["model"] = run.name
    report["isa"] = run.isa
    report["threads"] = run.threads
    report["buffers"] = {buffer: sum(worker.memory[buffer] for worker in run.workers) for buffer in BUFFERS}
    tests = run.measurements.items()
    report["tests"] = {test: _summary(measurement.rates) for test, measurement in tests}
    if run.model.diffusion:
        report["step_ms"] = {test: each.step_milliseconds for test, each in tests if each.canvas_steps}
    return report


def _longest_by_kind(run: Run) -> dict[str, Measurement]:
    """The kinds are "pp" and "tg", with which the tests' names start. Tests are in order of length."""
    return {test[:2]: measurement for test, measurement in run.measurements.items() if "+" not in test}


def _print_profiles(report: _Report) -> None:
    for kind, entries in report.get("profile", {}).items():
        title = f"{kind} {bench_table.settings_text(report['settings'])}"
        bench_profile.print_entries(title, entries, report["limits"])


def _summary(rates: list[float]) -> dict[str, float]:
    return {"median": statistics.median(rates), "min": min(rates), "max": max(rates)}
