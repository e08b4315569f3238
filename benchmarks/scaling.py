"""Whether time and memory grow faster than the job: `python -m benchmarks.scaling`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import footprint
from benchmarks.compare import NUMOE, print_table
from benchmarks.workshop import HERE, Workshop

LAYERS, CONTEXTS, SEQUENCES = (12, 24, 48), (8192, 16384, 32768), (16, 32, 64)


def _row(size: int, model: Path, *flags: object) -> list[str]:
    peak, output = footprint.peak_and_output(NUMOE, "bench", "--json", "-m", model, "-r", 4, "-n", 32, *flags)
    speeds = json.loads(output)
    times = (f"{1000 / speeds[test]:.2f}" if speeds.get(test) else "" for test in ("pp", "tg"))
    return [str(size), *times, f"{(peak - model.stat().st_size) / 1e6:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for the models")
    shop = Workshop(parser.parse_args().folder, "native", None)
    tables: dict[str, Iterator[list[str]]] = {
        "Layers of qwen3": (_row(n, shop.model(f"qwen3-{n}"), "-p", 256) for n in LAYERS),
        "Context of qwen3-1": (_row(n, shop.model("qwen3-1"), "-p", 256, "-d", n) for n in CONTEXTS),
        "Sequences of granite-Q4_0": (_row(n, shop.model("granite-Q4_0"), "-p", 0, "--parallel", n) for n in SEQUENCES),
    }
    for title, rows in tables.items():
        print_table("Milliseconds a token, and MB beyond the file:", [title, "Prompt", "Generation", "Memory"], rows)


if __name__ == "__main__":
    main()
