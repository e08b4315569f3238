"""Another build of numoe against this one, taking turns. Prints Markdown.

python -m benchmarks.other_build -- wine cmd /c call numoe.cmd
"""

import argparse
import json
import os
from pathlib import Path
from statistics import median

from benchmarks.artifacts import DEFAULT_FOLDER, Artifacts
from benchmarks.commands import NUMOE_MODULE, output_of
from benchmarks.report import print_table

_TESTS = ("pp", "tg")


def _row(model: Path, other: list[str], rounds: int) -> list[str]:
    """The path is relative, so that it means the same to Windows."""
    words = ("bench", "--json", "--gpu", "none", "-m", os.path.relpath(model))
    pairs = [[json.loads(output_of(*command, *words)) for command in (other, NUMOE_MODULE)] for _ in range(rounds)]
    row = [model.stem]
    for test in _TESTS:
        theirs, ours = ([pair[side][test] for pair in pairs] for side in (0, 1))
        ratio = median(each / own for each, own in zip(theirs, ours, strict=True))
        row += [f"{median(theirs):.1f}", f"{median(ours):.1f}", f"**{ratio:.2f}x**"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", nargs="+", help="what starts the other build")
    parser.add_argument("--model", action="append", help="default: granite-Q4_0")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    artifacts = Artifacts(DEFAULT_FOLDER, "native", None)
    rows = (_row(artifacts.model(name), args.command, args.rounds) for name in args.model or ["granite-Q4_0"])
    columns = ["Model", "Prompt", "This build", "Ratio", "Generation", "This build", "Ratio"]
    print_table("Tokens a second:", columns, rows)


if __name__ == "__main__":
    main()
