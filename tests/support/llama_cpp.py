"""llama.cpp, the reference for GGUF files. It lives in an environment of its own."""

import json
import os
import subprocess

import pytest

from benchmarks.artifacts import cpu_tag
from tests.support.builds import BUILD


def llama_python():
    """Returns an interpreter that has llama-cpp-python. Building that takes longer than all the tests may."""
    named = os.environ.get("NUMOE_TEST_LLAMA_PYTHON")
    if named:
        return named
    stamps = sorted(BUILD.glob(f"bench/peer-*-{cpu_tag()}/built"))
    if not stamps:
        pytest.skip("it needs llama-cpp-python: `make bench` builds it, or NUMOE_TEST_LLAMA_PYTHON names its Python")
    return stamps[0].with_name("bin") / "python"


def run_llama(script, job):
    """The script finds `job` and llama_cpp ready, and sets `result`. The job and the result travel as JSON."""
    whole = f"import json, sys, llama_cpp\njob = json.load(sys.stdin)\n{script}\nprint(json.dumps(result))"
    command = [llama_python(), "-I", "-c", whole]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])
