"""Markdown that goes to the terminal and to a file as it comes, so that a crash loses none of it."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |\n|---|{'---:|' * (len(columns) - 1)}"
    yield from (f"| {' | '.join(row)} |" for row in rows)


class Report:
    def __init__(self, path: Path) -> None:
        self.failures = 0
        self._path = path

    def say(self, text: str, end: str = "\n\n") -> None:
        print(text, end=end, flush=True)
        with open(self._path, "a") as file:
            file.write(text + end)

    def heading(self, title: str) -> None:
        self.say(f"## {title}")

    def verbatim(self, text: str) -> None:
        self.say("\n".join(f"    {line}" for line in text.strip("\n").splitlines()))

    def errors(self, checks: Iterable[tuple[str, float, float]]) -> None:
        """Each is a name, an error, and the error that is allowed."""

        def row(name: str, error: float, allowed: float) -> list[str]:
            self.failures += not error <= allowed
            return [name, f"{error:.1e}", f"{allowed:.1e}", "ok" if error <= allowed else "WRONG"]

        for line in table_lines(["Check", "Error", "Allowed", ""], (row(*check) for check in checks)):
            self.say(line, "\n")
        self.say("", "\n")

    @contextmanager
    def part(self) -> Iterator[None]:
        """A part that fails leaves the others to run."""
        try:
            yield
        except Exception:
            self.failures += 1
            self.say("\nFAILED:")
            self.verbatim(traceback.format_exc(limit=-4)[-4000:])
