"""Runs the commands that benchmarks consist of."""

import os
import subprocess
import sys
from pathlib import Path

NUMOE_SCRIPT = Path(sys.executable).with_name("numoe")  # What a user runs, and so what start-up is timed with.
NUMOE_MODULE = (sys.executable, "-m", "numoe_orchestrator")  # This works where numoe is not installed.


def output_of(*command: object, **env: str) -> str:
    """Returns the command's standard output. If the command fails, the benchmark ends."""
    words = [str(word) for word in command]
    result = subprocess.run(words, env=os.environ | env, capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
