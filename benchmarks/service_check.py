"""The part of `make hardware-check` that runs the real service: kernels, placements and `no_host`."""

import json
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks.commands import NUMOE_MODULE
from benchmarks.report import Report
from benchmarks.services import serving
from numoe import Client

# The mean distance from one CPU worker's log-probabilities. Rounding flips near-tied routers, which moves a trained
# model's by about 0.06. A wrong kernel moves them by about 1.
ALLOWED_DISTANCE = 0.15
_PROMPT = list(range(10, 42))
_GENERATED_TOKENS = 96
_EXPERT_CACHE = "320MiB"  # This is a quarter of the random model's experts.
_DOES_NOT_FIT = "too little."  # This is in the refusal of a placement that does not fit, which is no failure.


def show(report: Report, *arguments: str) -> None:
    """Runs numoe, and puts what it prints into the report."""
    result = subprocess.run([*NUMOE_MODULE, *arguments], capture_output=True, text=True, errors="replace")
    report.verbatim(f"$ numoe {' '.join(arguments)}\n{result.stdout}{result.stderr[-2000:]}")
    if result.returncode:
        report.failures += 1


def check_placements(model: str, gpu_kinds: Sequence[str], report: Report) -> None:
    placements = _placements(gpu_kinds)
    with _client_of(model, "--gpu none --cpu-workers 1") as client:
        reply = client.generate(
            token_ids=_PROMPT, max_tokens=_GENERATED_TOKENS, ignore_eos=True, seed=0, temperature=0.9
        )
        tokens = [*_PROMPT, *reply.token_ids]
        expected = client.score(tokens)
    refusals = []

    def checks() -> Iterator[tuple[str, float, float]]:
        for flags in filter(report.has_time_for, placements):
            try:
                with _client_of(model, flags) as client:
                    yield f"`{flags}`", _distance(client.score(tokens), expected), ALLOWED_DISTANCE
            except ChildProcessError as error:
                refusals.append(f"{flags}: {error}")
                if _DOES_NOT_FIT not in str(error):
                    report.failures += 1

    report.errors(checks())
    for refusal in refusals:
        report.verbatim(refusal)


def sweep(model: str, gpu_kinds: Sequence[str], report: Report) -> None:
    bench = ("bench", "-m", model, "-p", "128,4096", "-n", "32", "-r", "1")
    for kind in gpu_kinds:
        offloaded = (*bench, "--gpu", kind, "-ngl", "all")
        if report.has_time_for(f"no_host on {kind}"):
            show(report, *offloaded, "--cpu-moe", "--sweep", "no_host=true,false")
        if report.has_time_for(f"the expert cache on {kind}"):
            show(report, *offloaded, "--cpu-moe", "--no-host", "--expert-cache", _EXPERT_CACHE)
    if report.has_time_for("the CPU's speed"):
        show(report, *bench, "--gpu", "none")


def _placements(gpu_kinds: Sequence[str]) -> list[str]:
    """Returns the flags of each placement that is checked."""
    machine = json.loads(subprocess.check_output([*NUMOE_MODULE, "doctor", "--json", "--gpu", "none"]))
    workers = max(2, len(machine["nodes"]))
    placements = []
    for kind in gpu_kinds:
        placements.append(f"--gpu {kind} -ngl all --cpu-moe --no-host --expert-cache {_EXPERT_CACHE}")
        for offload in ("-ngl all", "-ngl 2", "-ngl all --cpu-moe", "-ngl all --n-cpu-moe 1"):
            placements.append(f"--gpu {kind} {offload} --no-host")
            placements.append(f"--gpu {kind} {offload} --host-buffers --offload-rows 64")
    placements += [f"--gpu none --isa {isa}" for isa in machine["isas"][:3]]
    for split in ("width", "experts", "layers"):
        placements.append(f"--gpu none --cpu-workers {workers} --split {split}")
    placements.append("--gpu none --no-repack")
    return placements


def _distance(scores: Sequence[float], expected: Sequence[float]) -> float:
    """The prompt is arbitrary tokens, so only the scores after it count."""
    distances = [abs(score - wanted) for score, wanted in zip(scores, expected, strict=True)]
    return statistics.fmean(distances[len(_PROMPT) :])


@contextmanager
def _client_of(model: str, flags: str) -> Iterator[Client]:
    with serving("-m", model, "-c", 256, *flags.split()) as service, Client(service.grpc) as client:
        yield client
