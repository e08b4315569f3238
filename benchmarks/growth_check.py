"""The part of `make hardware-check` that shows how real speed grows with threads and with nodes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.commands import NUMOE_MODULE, output_of
from benchmarks.report import Report, table_lines
from numoe_orchestrator.hardware.number_lists import format_list

_COLUMNS = ["", "Prompt", "Speed-up", "int8 limit, GOP/s", "Growth", "Generation", "Speed-up", "Reads, GB/s", "Growth"]

Setting = tuple[str, tuple[object, ...]]  # It has a name, and numoe's flags.


def show_growth(model: str, report: Report) -> None:
    nodes = json.loads(output_of(*NUMOE_MODULE, "doctor", "--json", "--gpu", "none"))["nodes"]
    for title, settings in (("thread", _by_threads(nodes)), ("node", _by_nodes(nodes))):
        report.heading(f"From one {title} to all: tokens a second, beside the limits of the same threads")
        for line in table_lines(_COLUMNS, _rows(model, settings)):
            report.say(line, "\n")
        report.say("", "\n")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _by_threads(nodes: list[dict[str, Any]]) -> Iterator[Setting]:
    """Doubles the threads, and ends with one for each core."""
    cores = sum(node["cores"] for node in nodes)
    doublings = {1 << power for power in range(cores.bit_length())}
    for threads in sorted(doublings | {cores}):
        yield _counted(threads, "thread"), ("-t", threads)


def _by_nodes(nodes: list[dict[str, Any]]) -> Iterator[Setting]:
    for count in range(1, len(nodes) + 1):
        cpus = format_list(cpu for node in nodes[:count] for cpu in node["cpus"])
        yield _counted(count, "node"), ("--cpu-range", cpus)


def _rows(model: str, settings: Iterable[Setting]) -> Iterator[list[str]]:
    """Each figure is followed by its ratio to the first row's."""
    first = None
    for name, flags in settings:
        figures = _measure(model, flags)
        first = first or figures
        row = [name]
        for figure, base in zip(figures, first, strict=True):
            row += [f"{figure:.1f}", f"{figure / base:.2f}x"]
        yield row


def _measure(model: str, flags: tuple[object, ...]) -> list[float]:
    bench = ("bench", "--json", "--profile", "-m", model, "--gpu", "none", "-n", 32, "-r", 2)
    result = json.loads(output_of(*NUMOE_MODULE, *bench, *flags))
    limits = result["limits"].values()
    return [result["pp"], sum(limit["gop_s"] for limit in limits), result["tg"], sum(limit["gb_s"] for limit in limits)]
