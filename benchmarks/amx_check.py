"""The part of `make hardware-check` that runs only on a CPU with AMX."""

import subprocess
import sys

from benchmarks.report import Report

_MODELS = ("granite-Q4_0", "granite-Q4_K_M", "granite-Q8_0", "qwen3-8")


def show_products(report: Report) -> None:
    report.heading("AMX: the tiles' limit, and each type's rate")
    result = _run_module("benchmarks.products")
    report.say(result.stdout.strip())
    if result.returncode:
        report.failures += 1
        report.verbatim(result.stderr[-2000:])


def show_peer(report: Report) -> None:
    """A machine that cannot build llama.cpp or fetch Granite gets no comparison. That does not count as a failure."""
    report.heading("AMX: beside llama.cpp")
    # A flag with no models skips a table.
    only_speed = ("--depths", "0", "--start", "--split", "--batch", "--serving", "--images", "--diffusion")
    result = _run_module("benchmarks.compare", "--models", *_MODELS, *only_speed)
    report.say(result.stdout.strip())
    if result.returncode:
        report.say("The comparison did not finish:")
        report.verbatim(result.stderr[-2000:])


def _run_module(name: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", name, *arguments], capture_output=True, text=True, errors="replace")
