"""Checks numoe on this machine's CPUs and GPUs, and writes one report to attach to a bug."""

import argparse
import math
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from multiprocessing import get_context
from pathlib import Path

import numoe
import numoe_native
from benchmarks import amx_check, gpu_check
from benchmarks.report import Report
from numoe_orchestrator.config.choices import GPU_KINDS

_RANDOM_MODEL_LAYERS = 4  # They make a file of 1.7 GB.


def _missing_package() -> str | None:
    """Names a package that is not installed, and that the service needs but the checks of a GPU do not."""
    try:
        for module in ("numoe_orchestrator.cli.serve", "benchmarks.shape_files"):
            import_module(module)
    except ImportError as error:
        return error.name or str(error)
    return None


def _show_versions(report: Report) -> None:
    installed = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    versions = [f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "wgpu"):
        if name in installed:
            versions.append(f"{name} {installed[name]}")
    report.say(f"# numoe {numoe.__version__} on {platform.platform()}")
    report.say(", ".join(versions))


def _check_gpus(only_kind: str | None, report: Report, output: Path) -> list[str]:
    """Returns the backends that have a GPU."""
    kinds = set()
    for kind in GPU_KINDS:
        if only_kind not in (None, kind):
            continue
        for name, gpu in gpu_check.gpus_of(kind, report, software=only_kind is not None):
            kinds.add(kind)
            # A process of its own gives the GPU back when it ends.
            with report.section(), ProcessPoolExecutor(1, get_context("spawn")) as process:
                report.failures += process.submit(gpu_check.check_gpu, name, gpu, Report(output)).result()
    return sorted(kinds)


def _check_service(model: str | None, gpu_kinds: list[str], report: Report, with_peer: bool) -> None:
    from benchmarks import growth_check, service_check, shape_files  # They need packages that may be missing.

    with tempfile.TemporaryDirectory() as folder:
        if not model:
            model = f"{folder}/qwen3-{_RANDOM_MODEL_LAYERS}.gguf"
            shape_files.write_shape(Path(model), "qwen3", _RANDOM_MODEL_LAYERS, add_tokenizer=lambda *_: None)
        report.heading("Speed")
        service_check.sweep(model, gpu_kinds, report)
        report.heading("Each placement, against one CPU worker")
        with report.section():
            service_check.check_placements(model, gpu_kinds, report)
        if report.has_time_for("the CPU's kernels"):
            report.heading("The CPU and its kernels")
            service_check.show(report, "doctor", "--kernels", "--gpu", "none")
        if report.has_time_for("growth with threads"):
            with report.section():
                growth_check.show_growth(model, report)
    if numoe_native.obstacle("amx") is None:
        if report.has_time_for("AMX's rates"):
            amx_check.show_products(report)
        if with_peer and report.has_time_for("llama.cpp"):
            amx_check.show_peer(report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: four blocks of Qwen3-30B-A3B's shape, with random weights")
    parser.add_argument("--gpu", choices=(*GPU_KINDS, "none"), help="only this backend, even if it is software")
    parser.add_argument("-o", "--output", type=Path, default=Path("hardware-report.md"))
    parser.add_argument(
        "--peer",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="with AMX, build llama.cpp and time it beside numoe, which needs PyPI and Hugging Face",
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no further check after this long")
    args = parser.parse_args()

    args.output.write_text("")
    report = Report(args.output, 60 * args.minutes)
    _show_versions(report)
    gpu_kinds = _check_gpus(args.gpu, report, args.output)
    missing = _missing_package()
    if missing is None:
        _check_service(args.model, gpu_kinds, report, args.peer)
    else:
        report.say(f"Only GPUs were checked: the service needs {missing}, which is not installed.")
        if not gpu_kinds:  # Nothing at all has been checked.
            report.failures += 1
    if report.left_out:
        report.say(f"There was no time for: {'; '.join(report.left_out)}.")
    report.say(f"**{report.failures} checks failed.**" if report.failures else "**Every check passed.**")
    print(f"The report is {args.output.absolute()}", file=sys.stderr)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
