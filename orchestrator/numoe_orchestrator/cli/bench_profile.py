"""`numoe bench --profile` shows the time of each operation, beside the machine's limits."""

from typing import Any

from numoe_orchestrator.cli import display
from numoe_orchestrator.service.benchmark import Measurement

_COLUMNS = ("worker", "operation", "ms", "time", "GB/s", "of limit", "GOP/s", "of limit")


def entries_of(measurement: Measurement, repetitions: int) -> list[dict[str, Any]]:
    """Returns each worker's operations, the longest first, and then the time in which the first worker ran none."""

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

    first_worker, _ = next(iter(measurement.operations))
    unexplained_seconds = measurement.seconds
    entries = []
    for (worker, operation), totals in measurement.operations.items():
        if totals["seconds"] > 0:
            entries.append(entry(worker, operation, totals))
        if worker == first_worker:
            unexplained_seconds -= totals["seconds"]
    entries.sort(key=lambda each: (each["worker"], -each["ms"]))
    entries.append(entry(first_worker, "Python and gRPC", {"seconds": max(1e-9, unexplained_seconds)}))
    return entries


def print_entries(title: str, entries: list[dict[str, Any]], limits: dict[str, dict[str, float]]) -> None:
    rows = []
    for entry in entries:
        worker_limits = limits.get(entry["worker"], {})
        row = [entry["worker"], entry["operation"], f"{entry['ms']:.1f}", f"{entry['share']:.1%}"]
        row += _rate_cells(entry["gb_s"], worker_limits.get("gb_s"))
        row += _rate_cells(entry["gop_s"], worker_limits.get("gop_s"))
        rows.append(row)
    for worker, limit in limits.items():
        rows.append([worker, "limit", "", "", f"{limit['gb_s']:.1f}", "", f"{limit['gop_s']:.1f}", ""])
    display.print_table(title, _COLUMNS, rows, numbers_from=2)


def _rate_cells(rate: float, limit: float | None) -> list[str]:
    if not rate:
        return ["", ""]
    if limit is None:
        return [f"{rate:.1f}", ""]
    return [f"{rate:.1f}", f"{rate / limit:.0%}"]
