"""Markdown tables, and a report that goes to the terminal and to a file as it comes, so that a crash loses nothing."""

import itertools
import math
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yields the header, and then each row as soon as it has been measured."""
    alignments = "|---|" + "---:|" * (len(columns) - 1)
    yield f"| {' | '.join(columns)} |\n{alignments}"
    for row in rows:
        yield f"| {' | '.join(row)} |"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints nothing if there are no rows."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return
    print(f"\n{title}\n")
    for line in table_lines(columns, itertools.chain([first], rows)):
        print(line, flush=True)


class Report:
    def __init__(self, path: Path, seconds: float = math.inf) -> None:
        self.failures = 0
        self.left_out: list[str] = []
        self._deadline = time.monotonic() + seconds
        self._path = path

    def say(self, text: str, end: str = "\n\n") -> None:
        print(text, end=end, flush=True)
        with open(self._path, "a") as file:
            file.write(text + end)

    def has_time_for(self, name: str) -> bool:
        """Notes what there was no time for."""
        if time.monotonic() >= self._deadline:
            self.left_out.append(name)
        return not self.left_out

    def heading(self, title: str) -> None:
        self.say(f"## {title}")

    def verbatim(self, text: str) -> None:
        self.say("\n".join(f"    {line}" for line in text.strip("\n").splitlines()))

    def errors(self, checks: Iterable[tuple[str, float, float]]) -> None:
        """Writes a table of checks. Each is a name, an error, and the error that is allowed."""
        rows = (self._judge(*check) for check in checks)
        for line in table_lines(["Check", "Error", "Allowed", ""], rows):
            self.say(line, "\n")
        self.say("", "\n")

    @contextmanager
    def section(self) -> Iterator[None]:
        """Reports an exception as a failure, so that the later sections still run."""
        try:
            yield
        except Exception:
            self.failures += 1
            self.say("\nFAILED:")
            self.verbatim(traceback.format_exc(limit=-4)[-4000:])

    def _judge(self, name: str, error: float, allowed: float) -> list[str]:
        has_passed = error <= allowed  # A NaN fails.
        if not has_passed:
            self.failures += 1
        return [name, f"{error:.1e}", f"{allowed:.1e}", "ok" if has_passed else "WRONG"]
