"""The part of `make hardware-check` that runs the real service: kernels, placements and `no_host`."""

import json
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks.report import Report
from benchmarks.services import NUMOE, serving
from numoe import Client

# The mean distance from one CPU worker's log-probabilities. Rounding flips near-tied routers, which moves a trained
# model's by about 0.06. A wrong kernel moves them by about 1.
ALLOWED = 0.15
_PROMPT, _GENERATED = list(range(10, 42)), 96
_NO_ROOM = "too little."  # how a refusal says that a placement does not fit


def show(report: Report, *words: str) -> None:
    result = subprocess.run([*NUMOE, *words], capture_output=True, text=True, errors="replace")
    report.verbatim(f"$ numoe {' '.join(words)}\n{result.stdout}{result.stderr[-2000:]}")
    report.failures += bool(result.returncode)


def check_placements(model: str, kinds: Sequence[str], report: Report) -> None:
    machine = json.loads(subprocess.check_output([*NUMOE, "doctor", "--json", "--gpu", "none"]))
    workers = str(max(2, len(machine["nodes"])))
    placements = [f"--gpu none --isa {isa}" for isa in machine["isas"][:3]]
    placements += [f"--gpu none --cpu-workers {workers} --split {split}" for split in ("width", "experts", "layers")]
    placements += ["--gpu none --no-repack"]
    for kind in kinds:
        for share in ("-ngl all", "-ngl 2", "-ngl all --cpu-moe", "-ngl all --n-cpu-moe 1"):
            placements += [f"--gpu {kind} {share} {host}" for host in ("--no-host", "--host-buffers --offload-rows 64")]

    with _serving(model, "--gpu none --cpu-workers 1") as client:
        reply = client.generate(token_ids=_PROMPT, max_tokens=_GENERATED, ignore_eos=True, seed=0, temperature=0.9)
        tokens = [*_PROMPT, *reply.token_ids]
        expected = client.score(tokens)

    def distances() -> Iterator[tuple[str, float, float]]:
        for flags in placements:
            try:
                with _serving(model, flags) as client:
                    pairs = zip(client.score(tokens), expected, strict=True)
                    yield f"`{flags}`", statistics.fmean([abs(a - b) for a, b in pairs][len(_PROMPT) :]), ALLOWED
            except ChildProcessError as error:
                notes.append(f"{flags}: {error}")
                report.failures += _NO_ROOM not in str(error)

    notes: list[str] = []
    report.errors(distances())
    for note in notes:
        report.verbatim(note)


def sweep(model: str, kinds: Sequence[str], report: Report) -> None:
    bench = ("bench", "-m", model, "-p", "128,4096", "-n", "32", "-r", "1")
    show(report, *bench, "--gpu", "none")
    for kind in kinds:
        show(report, *bench, "--gpu", kind, "-ngl", "all", "--cpu-moe", "--sweep", "no_host=true,false")


@contextmanager
def _serving(model: str, flags: str) -> Iterator[Client]:
    with serving("-m", model, "-c", 256, *flags.split()) as service, Client(service.grpc) as client:
        yield client
