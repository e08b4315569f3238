import os
import re
import subprocess
import sys

import pytest

from tests.support import builds
from tests.support.gpus import machine_with, without


def report_of(tmp_path, machine, *words):
    command = [sys.executable, "-m", "benchmarks.hardware_check", "-o", tmp_path / "report.md", *words]
    result = subprocess.run(command, cwd=builds.ROOT, env=os.environ | machine.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert (tmp_path / "report.md").read_text() == result.stdout
    assert result.stdout.endswith("Every check passed.**\n\n")
    return result.stdout


@pytest.mark.slow
def test_the_gpu_part_needs_few_packages(tmp_path):
    machine_with("webgpu")
    absent = ("google.protobuf", "gguf", "pydantic", "yaml", "rich", "aiohttp", "tokenizers", "huggingface_hub")
    report = report_of(tmp_path, without(tmp_path, *absent, "prometheus_client", "safetensors"), "--gpu", "webgpu")
    assert all(words in report for words in ("| project Q4_K |", "against the CPU", "Only GPUs were checked"))


@pytest.mark.slow
def test_the_cpu_part(granite, tmp_path):
    report = report_of(tmp_path, builds.HERE, "--gpu", "none", "-m", granite.gguf, "--no-peer")
    assert all(words in report for words in ("project Q4_K", "--split experts", "pp4096", "| 1 thread |", "| 1 node |"))


@pytest.mark.slow
def test_the_tiles_limit_and_each_types_rate():
    machine = builds.machine_for("amx")
    sizes = ["--rows", "1", "20", "--columns", "32", "--megabytes", "0", "--rounds", "1"]
    command = [*machine.prefix, sys.executable, "-m", "benchmarks.products", "--types", "Q4_K", "BF16", *sizes]
    table = subprocess.check_output(command, cwd=builds.ROOT, env=os.environ | machine.env, text=True)
    assert float(re.search(r"([\d.]+) GOP/s of int8 on tiles", table)[1]) > 0
    assert re.findall(r"(?m)^\| (.+?)(?: \| [\d.]+){2} \|$", table)[1:] == ["Q4_K on tiles", "Q4_K on vectors", "BF16"]
