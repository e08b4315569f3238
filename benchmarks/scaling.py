"""Whether time and memory grow faster than the job: `python -m benchmarks.scaling`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import footprint
from benchmarks.artifacts import DEFAULT_FOLDER, Artifacts
from benchmarks.commands import NUMOE_SCRIPT
from benchmarks.report import print_table

LAYERS = (12, 24, 48)
CONTEXTS = (8192, 16384, 32768)
SEQUENCES = (16, 32, 64)


def _row(size: int, model: Path, *flags: object) -> list[str]:
    peak, output = footprint.peak_and_output(NUMOE_SCRIPT, "bench", "--json", "-m", model, "-r", 4, "-n", 32, *flags)
    speeds = json.loads(output)
    row = [str(size)]
    for test in ("pp", "tg"):
        row.append(f"{1000 / speeds[test]:.2f}" if speeds.get(test) else "")
    row.append(f"{(peak - model.stat().st_size) / 1e6:.0f}")
    return row


def _print(what_grows: str, rows: Iterator[list[str]]) -> None:
    print_table("Milliseconds a token, and MB beyond the file:", [what_grows, "Prompt", "Generation", "Memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for the models")
    artifacts = Artifacts(parser.parse_args().folder, "native", None)

    rows = (_row(layers, artifacts.model(f"qwen3-{layers}"), "-p", 256) for layers in LAYERS)
    _print("Layers of qwen3", rows)
    rows = (_row(depth, artifacts.model("qwen3-1"), "-p", 256, "-d", depth) for depth in CONTEXTS)
    _print("Context of qwen3-1", rows)
    rows = (_row(count, artifacts.model("granite-Q4_0"), "-p", 0, "--parallel", count) for count in SEQUENCES)
    _print("Sequences of granite-Q4_0", rows)


if __name__ == "__main__":
    main()
