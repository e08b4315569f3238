"""Checks numoe on this machine's CPUs and GPUs, and writes one report to attach to a bug."""

import argparse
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

_LAYERS = 4  # of the random model: 1.7 GB


def _missing() -> str | None:
    """A package that the service needs, and that the GPU part does not."""
    try:
        for module in ("numoe_orchestrator.cli.serve", "benchmarks.shapes"):
            import_module(module)
    except ImportError as error:
        return error.name or str(error)
    return None


def _check_service(model: str | None, kinds: list[str], report: Report, has_peer: bool) -> None:
    from benchmarks import service_check, shapes

    report.heading("The CPU and its kernels")
    service_check.show(report, "doctor", "--kernels", "--gpu", "none")
    with tempfile.TemporaryDirectory() as folder:
        if not model:
            model = f"{folder}/qwen3-{_LAYERS}.gguf"
            shapes.write_shape(Path(model), "qwen3", _LAYERS, lambda *_: None)
        report.heading("Each placement, against one CPU worker")
        with report.part():
            service_check.check_placements(model, kinds, report)
        report.heading("Speed")
        service_check.sweep(model, kinds, report)
    if numoe_native.obstacle("amx") is None:
        amx_check.show_products(report)
        if has_peer:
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
    args = parser.parse_args()

    args.output.write_text("")
    report, kinds = Report(args.output), set()
    versions = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    packages = (f"{name} {versions[name]}" for name in ("torch", "triton", "wgpu") if name in versions)
    report.say(f"# numoe {numoe.__version__} on {platform.platform()}")
    report.say(", ".join([f"Python {platform.python_version()}", *packages]))
    for kind in (kind for kind in GPU_KINDS if args.gpu in (None, kind)):
        for name, gpu in gpu_check.gpus_of(kind, report, software=bool(args.gpu)):
            kinds.add(kind)
            with report.part(), ProcessPoolExecutor(1, get_context("spawn")) as process:  # It gives the GPU back.
                report.failures += process.submit(gpu_check.check_gpu, name, gpu, Report(args.output)).result()
    if missing := _missing():
        report.say(f"Only GPUs were checked: the service needs {missing}, which is not installed.")
        report.failures += not kinds
    else:
        _check_service(args.model, sorted(kinds), report, args.peer)
    report.say(f"**{report.failures} checks failed.**" if report.failures else "**Every check passed.**")
    print(f"The report is {args.output.absolute()}", file=sys.stderr)
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
