"""python -m fuzz [TARGET] [--seconds N] [--replay FILE]

A target is a module with `seeds()` and `try_input(data)`. Anything but a NumoeError is a fault, and so is an input that
takes too much time or memory. Corpora, and the inputs of faults, are kept in build/fuzz.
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

TARGETS = ("gguf", "folder", "yaml", "profile", "messages")
MOST_SECONDS = 10  # for one input, which tracing slows several times over
MOST_MIB = 2048
_TRACED = ["numoe", "numoe_orchestrator", "numoe_worker"]


def _loaded(name: str) -> tuple[Any, Callable[[bytes], None]]:
    with atheris.instrument_imports(include=_TRACED):
        target = import_module(f"fuzz.{name}_target")
    from numoe.errors import NumoeError  # An earlier import would leave its package untraced.

    def try_input(data: bytes) -> None:
        with suppress(NumoeError):
            target.try_input(data)

    return target, try_input


def _fuzz(name: str, seconds: int) -> None:
    """libFuzzer ends the process. A fault in Python is shown once, and the search goes on."""
    (target, try_input), seen = _loaded(name), set()
    (corpus := WORK / name / "corpus").mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    last = os.open(WORK / name / "last-input", os.O_WRONLY | os.O_CREAT, 0o644)  # for when libFuzzer cannot say

    def try_and_note(data: bytes) -> None:
        os.pwrite(last, data, 0)
        os.ftruncate(last, len(data))
        try:
            try_input(data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as fault:  # A panic in Rust is no Exception.
            frame = traceback.extract_tb(fault.__traceback__)[-1]
            if (place := f"{type(fault).__name__}-{Path(frame.filename).stem}-{frame.lineno}") not in seen:
                seen.add(place)
                (WORK / name / f"fault-{place}").write_bytes(data)
                traceback.print_exc()

    limits = [f"-max_total_time={seconds}", f"-timeout={MOST_SECONDS}", f"-rss_limit_mb={MOST_MIB}"]
    options = [f"-max_len={target.MOST_BYTES}", f"-artifact_prefix={WORK / name}/fault-", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *limits, *options, "-verbosity=0", "-len_control=0"], try_and_note)
    atheris.Fuzz()


def _is_clean(name: str, seconds: int) -> bool:
    tiny_models()
    for fault in (WORK / name).glob("fault-*"):  # It is tried again, with the corpus.
        fault.rename(WORK / name / "corpus" / hashlib.sha1(fault.read_bytes()).hexdigest())
    command = [sys.executable, "-m", "fuzz", name, "--seconds", str(seconds), "--here"]
    try:
        status = subprocess.call(command, timeout=seconds + 6 * MOST_SECONDS)
    except subprocess.TimeoutExpired:  # With a damaged heap, libFuzzer's own handler can lock up.
        status = 1
    faults = [str(fault) for fault in (WORK / name).glob("fault-*")]
    print(f"{name}: {'FAILED' if status or faults else f'clean for {seconds} s'}", *faults, sep="\n  ", flush=True)
    return not status and not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("target", nargs="?", choices=TARGETS, help="the default is each in turn")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="tries just this input")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}
    if args.replay and not args.target:
        parser.error("--replay needs a target")
    if args.replay:
        _loaded(args.target)[1](args.replay.read_bytes())
    elif args.here:
        _fuzz(args.target, args.seconds)
    else:
        return [_is_clean(name, args.seconds) for name in ([args.target] if args.target else TARGETS)].count(False)
    return 0


sys.exit(main())
