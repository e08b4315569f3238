"""The part of `make hardware-check` that only a CPU with AMX gets."""

import subprocess
import sys

from benchmarks.report import Report

_MODELS = ("granite-Q4_0", "granite-Q4_K_M", "granite-Q8_0", "qwen3-8")


def _run(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, errors="replace")


def show_products(report: Report) -> None:
    report.heading("AMX: the tiles' limit, and each type's rate")
    result = _run("benchmarks.products")
    report.say(result.stdout.strip())
    if result.returncode:
        report.failures += 1
        report.verbatim(result.stderr[-2000:])


def show_peer(report: Report) -> None:
    """A machine that cannot build llama.cpp or fetch Granite has no comparison, which is no fault of numoe's."""
    report.heading("AMX: beside llama.cpp")
    only_speed = ("--depths", "0", "--start", "--split", "--batch", "--serving")
    result = _run("benchmarks.compare", "--models", *_MODELS, *only_speed)
    report.say(result.stdout.strip())
    if result.returncode:
        report.say("The comparison did not finish:")
        report.verbatim(result.stderr[-2000:])
