"""Tables and progress bars. Text from users and models is never read as markup."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numoe.plan import BUFFERS
from numoe.v1.control_pb2 import Tuning, WorkerStatus
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.hardware.units import size_text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 200  # A table that does not go to a terminal may have this many columns of text.

log = logging.getLogger(__name__)


def printable(text: str) -> str:
    """Keeps a terminal from obeying escape sequences."""
    return _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value), flush=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], numbers_from: int = 1) -> None:
    """Columns from `numbers_from` on are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < numbers_from else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(f"\n{printable(title)}", style="bold")
    console.print(table)


def print_memory(workers: Sequence[WorkerStatus]) -> None:
    buffers: list[str] = [buffer for buffer in BUFFERS if any(worker.memory[buffer] for worker in workers)]
    buffers += ["context", "compute"]
    rows = []
    for worker in workers:
        row = [worker.name, worker.isa, format_list(worker.cpus)]
        row += [size_text(worker.memory[buffer]) for buffer in buffers]
        row += [size_text(worker.resident_bytes), _nodes_text(worker)]
        rows.append(row)
    title = "Memory (context and compute are resident only once used)"
    print_table(title, ("worker", "isa", "cpus", *buffers, "resident", "on nodes"), rows, numbers_from=3)


@contextmanager
def loading_bar(name: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the bytes that are loaded, and the bytes in all."""
    if not sys.stderr.isatty():
        log.info("Loading %r.", name)
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("Loading {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(_CONTROL_CHARACTERS.sub("", name), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def tuning_fields(tuning: Tuning) -> dict[str, Any]:
    return {
        "read_streams": tuning.read_streams,
        "prefetch_bytes": tuning.prefetch_bytes,
        "is_reading_timed": tuning.is_reading_timed,
        "tile_rows": {name: rows or None for name, rows in sorted(tuning.tile_rows.items())},
        "seconds": tuning.seconds,
    }


def tuning_text(fields: dict[str, Any]) -> str:
    streams = "1 stream" if fields["read_streams"] == 1 else f"{fields['read_streams']} streams"
    source = "timed" if fields["is_reading_timed"] else "by default"
    text = f"reads {streams} a thread, and prefetches {fields['prefetch_bytes']} bytes further ({source})"
    uses = []
    for name, rows in fields["tile_rows"].items():
        uses.append(f"{name} from {rows} rows" if rows else f"no {name}")
    if uses:
        text += f"; tiles take {', '.join(uses)}"
    return text


def _nodes_text(worker: WorkerStatus) -> str:
    total = sum(worker.resident_by_node.values())
    return ", ".join(f"{node}: {size / total:.0%}" for node, size in sorted(worker.resident_by_node.items()))
