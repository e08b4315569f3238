"""numoe against itself: what the prefix cache and prompt lookup are worth, and what a second host costs."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.commands import NUMOE_MODULE, output_of
from benchmarks.services import serving
from numoe import Client
from numoe.platform.processes import allowed_cpus

CONVERSATION_TOKENS = 4000
_ROOT = Path(__file__).resolve().parent.parent
_TASKS = {
    "Edit a quoted text": "Repeat this text exactly, but replace 'Software' with 'Program':\n\n{licence}",
    "Write a story": "Write a long story about a lighthouse keeper.",
    "Explain": "Explain in detail how vaccines work.",
    "Write code": "Write a Python class for a linked list, with insert, delete and search.",
}

Messages = list[dict[str, str]]


def second_turn_row(*flags: object) -> list[str]:
    messages: Messages = []
    with serving(*flags, "-c", 8192) as service, Client(service.grpc) as client:
        manual = "\n".join(path.read_text() for path in sorted(_ROOT.glob("docs/*.md")))
        excerpt = client.detokenize(client.tokenize(manual)[:CONVERSATION_TOKENS])
        first, prompt_tokens = _take_turn(client, messages, f"{excerpt}\n\nWhat is this text about?")
        second, _ = _take_turn(client, messages, "Thank you. Who would want to use it, and why?")
    return [str(prompt_tokens), f"{first:.2f}", f"{second:.2f}", f"**{first / second:.0f}x**"]


def lookup_rows(rounds: int, *flags: object) -> Iterator[list[str]]:
    """Both services stay up, and take turns at going first. An idle service uses no CPU."""
    with (
        serving(*flags) as lookup_service,
        serving(*flags, "--draft-max", 0) as plain_service,
        Client(lookup_service.grpc) as lookup_client,
        Client(plain_service.grpc) as plain_client,
    ):
        for name, task in _TASKS.items():
            messages = [{"role": "user", "content": task.format(licence=(_ROOT / "LICENSE").read_text())}]
            with_lookup = []
            without = []
            for _ in range(rounds):
                with_lookup.append(_generation_speed(lookup_client, messages))
                without.append(_generation_speed(plain_client, messages))
                without.append(_generation_speed(plain_client, messages))
                with_lookup.append(_generation_speed(lookup_client, messages))
            yield [name, *_comparison_cells(with_lookup, without)]


def pipeline_rows(rounds: int, model: Path) -> Iterator[list[str]]:
    """Each stage has one thread and a core of its own, and the second stage is a remote worker on loopback."""
    local_cpu, *_, remote_cpu = sorted(allowed_cpus())
    bench = ("taskset", "-c", local_cpu, *NUMOE_MODULE, "bench", "--json", "-t", 1, "-p", 0, "-n", 64, "-r", 1)
    worker_flags = ["--json", "--listen", "127.0.0.1:0", "--until-input-ends", "--models", str(model.parent)]
    worker_command = ["taskset", "-c", str(remote_cpu), *NUMOE_MODULE, "worker", *worker_flags]

    def speed(*flags: object) -> float:
        return float(json.loads(output_of(*bench, *flags))["tg"])

    with (
        subprocess.Popen(worker_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
        tempfile.NamedTemporaryFile("w") as deployment,
    ):
        assert worker.stdout
        remote_worker = json.loads(worker.stdout.readline())
        json.dump({"model": str(model), "workers": [{}, remote_worker]}, deployment)
        deployment.flush()
        for sequences in (1, 4):
            two_hosts = []
            one_host = []
            for _ in range(rounds):
                two_hosts.append(speed("-f", deployment.name, "--parallel", sequences))
                one_host.append(speed("-m", model, "--parallel", sequences))
            yield [str(sequences), *_comparison_cells(two_hosts, one_host)]


def _take_turn(client: Client, messages: Messages, text: str) -> tuple[float, int]:
    """Adds a turn to the conversation. Returns the seconds to its first token, and the length of its prompt."""
    messages.append({"role": "user", "content": text})
    started = time.perf_counter()
    stream = client.stream(messages=messages, max_tokens=60, temperature=0)
    first_chunk = next(stream)
    seconds = time.perf_counter() - started
    chunks = [first_chunk, *stream]
    messages.append({"role": "assistant", "content": "".join(chunk.text for chunk in chunks)})
    return seconds, chunks[-1].usage.prompt_tokens


def _generation_speed(client: Client, messages: Messages) -> float:
    return client.generate(messages=messages, max_tokens=200, temperature=0).timings.generation_tokens_per_second


def _comparison_cells(speeds: list[float], baselines: list[float]) -> list[str]:
    """The ratio is the median of the pairs' ratios."""
    ratios = [speed / baseline for speed, baseline in zip(speeds, baselines, strict=True)]
    return [f"{median(speeds):.1f}", f"{median(baselines):.1f}", f"**{median(ratios):.2f}x**"]
