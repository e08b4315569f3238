"""numoe against itself: what the prefix cache and lookup are worth, and what a second host costs."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.services import NUMOE, serving
from benchmarks.workshop import output_of
from numoe import Client

CONVERSATION_TOKENS = 4000
_ROOT = Path(__file__).resolve().parent.parent
_TASKS = {
    "Edit a quoted text": "Repeat this text exactly, but replace 'Software' with 'Program':\n\n{licence}",
    "Write a story": "Write a long story about a lighthouse keeper.",
    "Explain": "Explain in detail how vaccines work.",
    "Write code": "Write a Python class for a linked list, with insert, delete and search.",
}


def second_turn_row(*flags: object) -> list[str]:
    def turn(text: str) -> tuple[float, int]:
        messages.append({"role": "user", "content": text})
        started, stream = time.perf_counter(), client.stream(messages=messages, max_tokens=60, temperature=0)
        pieces, seconds = [next(stream)], time.perf_counter() - started
        pieces += stream
        messages.append({"role": "assistant", "content": "".join(piece.text for piece in pieces)})
        return seconds, pieces[-1].usage.prompt_tokens

    messages: list[dict[str, str]] = []
    with serving(*flags, "-c", 8192) as service, Client(service.grpc) as client:
        manual = client.tokenize("\n".join(path.read_text() for path in sorted(_ROOT.glob("docs/*.md"))))
        first, tokens = turn(f"{client.detokenize(manual[:CONVERSATION_TOKENS])}\n\nWhat is this text about?")
        second, _ = turn("Thank you. Who would want to use it, and why?")
    return [str(tokens), f"{first:.2f}", f"{second:.2f}", f"**{first / second:.0f}x**"]


def lookup_rows(rounds: int, *flags: object) -> Iterator[list[str]]:
    """Both services stay up, and take turns at going first. An idle one uses no CPU."""
    with serving(*flags) as on, serving(*flags, "--draft-max", 0) as off, Client(on.grpc) as a, Client(off.grpc) as b:
        for name, task in _TASKS.items():
            messages = [{"role": "user", "content": task.format(licence=(_ROOT / "LICENSE").read_text())}]
            pairs = [
                {client: client.generate(messages=messages, max_tokens=200, temperature=0) for client in order}
                for order in [(a, b), (b, a)] * rounds
            ]
            speeds = [[pair[client].timings.generation_tokens_per_second for client in (a, b)] for pair in pairs]
            yield [name, *_compared(speeds)]


def pipeline_rows(rounds: int, model: Path) -> Iterator[list[str]]:
    """Each stage has one thread and a core of its own, and the second is a remote worker on loopback."""

    def speed(*flags: object) -> float:
        command = ("taskset", "-c", here, *NUMOE, "bench", "--json", "-t", 1, "-p", 0, "-n", 64, "-r", 1, *flags)
        return float(json.loads(output_of(*command))["tg"])

    here, *_, there = sorted(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(there), *NUMOE, "worker", "--json", "--listen", "127.0.0.1:0", "--until-input-ends"]
    with (
        subprocess.Popen([*command, "--models", model.parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
        tempfile.NamedTemporaryFile("w") as file,
    ):
        assert worker.stdout
        print(
            json.dumps({"model": str(model), "workers": [{}, json.loads(worker.stdout.readline())]}),
            file=file,
            flush=True,
        )
        for sequences in (1, 4):
            pairs = [
                [speed(*flags, "--parallel", sequences) for flags in (("-f", file.name), ("-m", model))]
                for _ in range(rounds)
            ]
            yield [str(sequences), *_compared(pairs)]


def _compared(pairs: list[list[float]]) -> list[str]:
    return [
        *(f"{median(each):.1f}" for each in zip(*pairs, strict=True)),
        f"**{median(a / b for a, b in pairs):.2f}x**",
    ]
