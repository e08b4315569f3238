"""The bound's times belong in a benchmark. Its count of barriers does not depend on the machine."""

import json
import subprocess
import sys

import pytest

from benchmarks.shape_files import write_shape
from tests.support import builds


@pytest.mark.parametrize("shape", ["qwen3", "qwen35"])
def test_a_generated_token_crosses_five_barriers_in_each_block(tmp_path, shape):
    path = tmp_path / "m.gguf"
    write_shape(path, shape, 1, add_tokenizer=lambda *_: None, has_weights=False)
    flags = ["-m", path, "--threads", "64", "--prompt", "8", "--runs", "1", "--json"]
    command = [sys.executable, "-m", "benchmarks.many_threads", *flags]
    result = json.loads(subprocess.check_output(command, cwd=builds.ROOT))
    assert result["barriers"] == 5
    for test in ("prompt", "generation"):
        assert sum(operation["fraction"] for operation in result[test]["operations"].values()) == pytest.approx(1)
    assert min(result["pp"], result["tg"]) > 0
