"""The times of an image's encoding and of a diffusion model's step, in numoe and in llama.cpp, taking turns."""

import io
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.artifacts import HERE, Artifacts
from benchmarks.commands import NUMOE_SCRIPT, output_of
from benchmarks.services import serving
from numoe.client import Client

_WIDTH = 2048  # Both engines cut this into four tiles, and add the whole image as a fifth.
_HEIGHT = 512
_PROMPT = 128
_CANVAS = 384
_SCHEDULES = {"blocks of 32": (), "one block": ("--diffusion-eps", 0.001)}


def image_row(artifacts: Artifacts, name: str, rounds: int, threads: int, flags: tuple[str, ...]) -> list[str]:
    """numoe's time is a whole request's, so it also decodes the file and reads the prompt."""
    model = artifacts.model("smolvlm-text")
    mmproj = artifacts.model(name)

    def theirs(setting: tuple[str, ...]) -> float:
        command = (artifacts.peer_python, HERE / "peer_image.py", model, mmproj, _WIDTH, _HEIGHT, "-t", threads)
        return float(json.loads(output_of(*command, *setting))["seconds"])

    def ours() -> float:
        file = io.BytesIO()
        Image.frombytes("RGB", (_WIDTH, _HEIGHT), random.randbytes(3 * _WIDTH * _HEIGHT)).save(file, "BMP")
        with (
            serving("-m", model, "--mmproj", mmproj, "-t", threads, "--gpu", "none", *flags) as service,
            Client(service.grpc) as client,
        ):
            started = time.perf_counter()
            client.generate(messages=[{"role": "user", "content": "?", "images": [file.getvalue()]}], max_tokens=1)
            return time.perf_counter() - started

    best = min([(), ("--no-flash",)], key=theirs)
    return [name, *_compared(ours, lambda: theirs(best), rounds)]


def diffusion_rows(
    artifacts: Artifacts, name: str, rounds: int, threads: int, flags: tuple[str, ...]
) -> Iterator[list[str]]:
    """llama.cpp's time leaves out its sampling."""
    model = artifacts.model(name)

    def theirs(setting: tuple[str, ...]) -> float:
        command = (artifacts.peer_python, HERE / "peer.py", model, "--canvas", "-p", _PROMPT + _CANVAS, "-r", 1)
        return float(json.loads(output_of(*command, "-t", threads, *filter(None, setting)))["step_ms"]) / 1000

    best = min(itertools.product(("", "--no-repack"), ("", "--no-flash")), key=theirs)
    for title, schedule in _SCHEDULES.items():
        ours = _step_timer(model, "-t", threads, *schedule, *flags)
        yield [f"{name}, {title}", *_compared(ours, lambda: theirs(best), rounds)]


def _step_timer(model: Path, *flags: object) -> Callable[[], float]:
    def step_seconds() -> float:
        work = ("-p", 0, "-n", 0, "-pg", f"{_PROMPT},{_CANVAS}", "-r", 1, "--diffusion-steps", 12, "--gpu", "none")
        (milliseconds,) = json.loads(output_of(NUMOE_SCRIPT, "bench", "--json", "-m", model, *work, *flags))[
            "step_ms"
        ].values()
        return float(milliseconds) / 1000

    return step_seconds


def _compared(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> list[str]:
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    own_seconds, peer_seconds = map(median, zip(*pairs, strict=True))
    return [f"{own_seconds:.2f}", f"{peer_seconds:.2f}", f"**{median(own / peer for own, peer in pairs):.2f}**"]
