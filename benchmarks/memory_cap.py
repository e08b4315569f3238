"""Generation speed of numoe and of llama.cpp, taking turns, on a model that is larger than the memory.

Both run in a control group that you have made and given a limit on memory. Prints Markdown.
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.artifacts import DEFAULT_FOLDER, HERE, Artifacts
from benchmarks.commands import NUMOE_MODULE, output_of
from benchmarks.report import print_table


def _speed_in(group: Path, model: Path, *command: object) -> float:
    """Pages of the file that another group has read would not count against the limit, so they are dropped."""
    with open(model, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    joining = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
    speed: float = json.loads(output_of(*joining, *command))["tg"]
    return speed


def _rounds(args: argparse.Namespace) -> Iterator[list[str]]:
    artifacts = Artifacts(DEFAULT_FOLDER, "native", None)
    model = artifacts.model(args.model)
    work = ("-p", 0, "-n", args.n, "-r", 1, "-t", args.threads)
    for number in range(1, args.rounds + 1):
        ours = _speed_in(args.group, model, *NUMOE_MODULE, "bench", "--json", "-m", model, "--gpu", "none", *work)
        # llama.cpp can run such a model only from the mapped file.
        theirs = _speed_in(args.group, model, artifacts.peer_python, HERE / "peer.py", model, "--no-repack", *work)
        yield [str(number), f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}x**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", type=Path, help="the control group's folder")
    parser.add_argument("--model", default="qwen3-24")
    parser.add_argument("-n", type=int, default=128, help="tokens to warm up with, and then to time")
    parser.add_argument("-t", "--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    print_table("Tokens a second:", ["Round", "numoe", "llama.cpp", "Ratio"], _rounds(parser.parse_args()))


if __name__ == "__main__":
    main()
