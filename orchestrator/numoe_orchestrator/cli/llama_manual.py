"""Prints the manual's tables of llama.cpp's options."""

from collections.abc import Iterator
from itertools import groupby

from numoe_orchestrator.cli.llama_options import SECTIONS, Option

_VERDICTS = {"works": "Works.", "idle": "Changes nothing.", "refused": "Refused."}  # The rows come in this order.


def tables() -> str:
    lines = []
    for title, options in SECTIONS.items():
        lines += [f"### {title}", "", "| Options | Here |", "|---|---|", *_rows(options), ""]
    return "\n".join(lines)


def _rows(options: list[Option]) -> Iterator[str]:
    """Options that fare alike share a row."""
    by_outcome = sorted(options, key=lambda option: (list(_VERDICTS).index(option.outcome), _fate(option)))
    for fate, alike in groupby(by_outcome, _fate):
        yield f"| {', '.join(map(_spelling, alike))} | {fate} |"


def _spelling(option: Option) -> str:
    flags = " ".join(f"`{flag}`" for flag in option.flags)
    return f"{flags} with {' or '.join(option.when)}" if option.when else flags


def _fate(option: Option) -> str:
    if option.becomes:
        return f"Works as `{option.becomes}`."
    return f"{_VERDICTS[option.outcome]} {option.note}".strip()


if __name__ == "__main__":
    print(tables(), end="")
