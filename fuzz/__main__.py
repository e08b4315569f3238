"""python -m fuzz [TARGET] [--seconds N] [--replay FILE]

A target is a module with `seeds()`, `try_input(data)` and `MAX_BYTES`. Any exception but a NumoeError is a fault, and
so is an input that takes too much time or memory. Corpora, and the inputs of faults, are kept in build/fuzz.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import atheris

from fuzz.models import WORK, tiny_models

TARGETS = ("gguf", "folder", "yaml", "profile", "messages", "adapter", "projector", "image", "cache_entry", "options")
MAX_INPUT_SECONDS = 10  # Tracing slows an input several times over.
MAX_MIB = 2048
_MOST_REFUSED_SEEDS = 0.25
_TRACED_PACKAGES = ["numoe", "numoe_orchestrator", "numoe_worker"]


def _load_target(name: str) -> tuple[Any, Callable[[bytes], None]]:
    """Returns the target's module, and a function that tries an input and lets only faults through."""
    with atheris.instrument_imports(include=_TRACED_PACKAGES):
        target = import_module(f"fuzz.{name}_target")
    from numoe.errors import NumoeError  # An earlier import would leave its package untraced.

    def try_input(data: bytes) -> None:
        with suppress(NumoeError):
            target.try_input(data)

    return target, try_input


def _corpus_path(name: str, data: bytes) -> Path:
    return WORK / name / "corpus" / hashlib.sha1(data).hexdigest()


def _origin_of(fault: BaseException) -> str:
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__}-{Path(frame.filename).stem}-{frame.lineno}"


def _check_seeds(name: str, target: Any) -> None:
    """Edits to a seed that is refused reach little. A few are, where a target tries each setting on each model."""
    from numoe.errors import NumoeError

    seeds = target.seeds()
    refusals = []
    for seed in seeds:
        try:
            target.try_input(seed)
        except NumoeError as error:
            refusals.append(error)
    if len(refusals) > _MOST_REFUSED_SEEDS * len(seeds):
        sys.exit(f"{len(refusals)} of the {len(seeds)} seeds of {name} are refused. The first: {refusals[0]}")


def _fuzz_in_this_process(name: str, seconds: int) -> None:
    """libFuzzer ends the process. A fault in Python is shown once, and the search goes on."""
    target, try_input = _load_target(name)
    folder = WORK / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    _check_seeds(name, target)
    for seed in target.seeds():
        _corpus_path(name, seed).write_bytes(seed)
    # After some crashes, libFuzzer cannot say what the input was.
    last_input = os.open(folder / "last-input", os.O_WRONLY | os.O_CREAT, 0o644)
    seen_origins = set()

    def try_and_record(data: bytes) -> None:
        os.pwrite(last_input, data, 0)
        os.ftruncate(last_input, len(data))
        try:
            try_input(data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as fault:  # A panic in Rust is no Exception.
            origin = _origin_of(fault)
            if origin not in seen_origins:
                seen_origins.add(origin)
                (folder / f"fault-{origin}").write_bytes(data)
                traceback.print_exc()

    options = [
        f"-max_total_time={seconds}",
        f"-timeout={MAX_INPUT_SECONDS}",
        f"-rss_limit_mb={MAX_MIB}",
        f"-max_len={target.MAX_BYTES}",
        f"-artifact_prefix={folder}/fault-",
        "-print_final_stats=1",
        "-verbosity=0",
        "-len_control=0",
    ]
    atheris.Setup([name, str(folder / "corpus"), *options], try_and_record)
    atheris.Fuzz()


def _fuzz_in_a_child(name: str, seconds: int) -> bool:
    """Returns whether the target had no fault."""
    tiny_models()
    for fault in (WORK / name).glob("fault-*"):  # An earlier run's faults are tried again, as part of the corpus.
        fault.rename(_corpus_path(name, fault.read_bytes()))
    command = [sys.executable, "-m", "fuzz", name, "--seconds", str(seconds), "--here"]
    try:
        status = subprocess.call(command, timeout=seconds + 30 * MAX_INPUT_SECONDS)
    except subprocess.TimeoutExpired:  # With a damaged heap, libFuzzer's own handler can lock up.
        status = 1
    faults = list((WORK / name).glob("fault-*"))
    is_clean = status == 0 and not faults
    verdict = f"clean for {seconds} s" if is_clean else "FAILED"
    print(f"{name}: {verdict}", *faults, sep="\n  ", flush=True)
    return is_clean


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("target", nargs="?", choices=TARGETS, help="the default is each in turn")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="tries just this input")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1", RUST_BACKTRACE="0")
    if args.replay:
        if not args.target:
            parser.error("--replay needs a target")
        _, try_input = _load_target(args.target)
        try_input(args.replay.read_bytes())
        return 0
    if args.here:
        _fuzz_in_this_process(args.target, args.seconds)
        return 0
    names = [args.target] if args.target else TARGETS
    are_clean = [_fuzz_in_a_child(name, args.seconds) for name in names]
    return are_clean.count(False)


sys.exit(main())
