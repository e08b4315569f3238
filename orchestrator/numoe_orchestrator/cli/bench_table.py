"""Prints a benchmark's results in llama-bench's formats, with its names."""

import csv
import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numoe.models.model import LanguageModel
from numoe.v1.control_pb2 import WorkerStatus
from numoe_orchestrator.cli.display import printable
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.service.benchmark import Measurement

_GIB = 1 << 30
_OWN_COLUMNS = ("model", "threads", "depth")  # The table shows these whether or not they differ.
_LEFT_ALIGNED = ("model", "backend")


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # These are the values in which the runs differ.
    name: str
    model: LanguageModel
    deployment: Deployment
    workers: list[WorkerStatus]
    depth: int
    measurements: dict[str, Measurement]

    @property
    def isa(self) -> str:
        return next(worker.isa for worker in self.workers if worker.kind == "cpu")

    @property
    def threads(self) -> int:
        return sum(worker.threads for worker in self.workers if worker.kind == "cpu")


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={_value_text(value)}" for key, value in settings.items())


def print_runs(runs: Sequence[Run], output: str) -> None:
    records = [_record(run, test) for run in runs for test in run.measurements]
    if output == "json":
        print(json.dumps(records, indent=2))
    elif output == "jsonl":
        print(*map(json.dumps, records), sep="\n")
    elif output == "csv":
        columns = [key for key, value in records[0].items() if not isinstance(value, list)]
        writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    else:
        _print_markdown([_row(run, test) for run in runs for test in run.measurements])


def _record(run: Run, test: str) -> dict[str, Any]:
    tensors = run.model.checkpoint.tensors.values()
    measurement = run.measurements[test]
    tokens = measurement.prompt_tokens + measurement.generated_tokens
    nanoseconds = [round(1e9 * tokens / rate) for rate in measurement.rates]
    placement = run.deployment.placement
    return {
        "backends": ",".join(dict.fromkeys(worker.isa for worker in run.workers)),
        "model_filename": run.deployment.model.source,
        "model_type": run.model.architecture,
        "model_size": sum(tensor.held_bytes for tensor in tensors),
        "model_n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "n_ubatch": run.deployment.model.step_rows,
        "n_threads": run.threads,
        "type_k": run.deployment.model.cache_type_k,
        "type_v": run.deployment.model.cache_type_v,
        "n_gpu_layers": placement.gpu_layers if isinstance(placement.gpu_layers, int) else -1,
        "n_cpu_moe": placement.cpu_moe if type(placement.cpu_moe) is int else 0,
        "no_host": placement.no_host is True,
        "settings": settings_text(run.settings),
        "n_prompt": measurement.prompt_tokens,
        "n_gen": measurement.generated_tokens,
        "n_depth": run.depth,
        "avg_ns": round(statistics.fmean(nanoseconds)),
        "stddev_ns": round(_deviation(nanoseconds)),
        "avg_ts": statistics.fmean(measurement.rates),
        "stddev_ts": _deviation(measurement.rates),
        **({"step_ms": measurement.step_milliseconds} if run.model.diffusion else {}),
        "samples_ns": nanoseconds,
        "samples_ts": measurement.rates,
    }


def _row(run: Run, test: str) -> dict[str, str]:
    record = _record(run, test)
    row = {
        "model": printable(run.name).replace("|", "\\|"),
        "size": f"{record['model_size'] / _GIB:.2f} GiB",
        "params": f"{record['model_n_params'] / 1e9:.2f} B",
        "backend": record["backends"],
        "threads": str(run.threads),
        **{key: _value_text(value) for key, value in run.settings.items() if key not in _OWN_COLUMNS},
        "test": f"{test} @ d{run.depth}" if run.depth else test,
        "t/s": f"{record['avg_ts']:.2f} ± {record['stddev_ts']:.2f}",
    }
    if run.model.diffusion:
        milliseconds = run.measurements[test].step_milliseconds
        row["ms/step"] = f"{milliseconds:.1f}" if milliseconds else ""
    return row


def _print_markdown(rows: list[dict[str, str]]) -> None:
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    header = {column: column for column in widths}
    rule = {}
    for column, width in widths.items():
        rule[column] = "-" * width if column in _LEFT_ALIGNED else "-" * (width - 1) + ":"
    for row in (header, rule, *rows):
        cells = []
        for column, width in widths.items():
            cells.append(row[column].ljust(width) if column in _LEFT_ALIGNED else row[column].rjust(width))
        print(f"| {' | '.join(cells)} |")


def _value_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0
