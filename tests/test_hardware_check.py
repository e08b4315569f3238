import os
import subprocess
import sys

from tests.support import builds
from tests.support.gpus import machine_with, without


def report_of(tmp_path, machine, *words):
    command = [sys.executable, "-m", "benchmarks.hardware_check", "-o", tmp_path / "report.md", *words]
    result = subprocess.run(command, cwd=builds.ROOT, env=os.environ | machine.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert (tmp_path / "report.md").read_text() == result.stdout
    assert result.stdout.endswith("Every check passed.**\n\n")
    return result.stdout


def test_the_gpu_part_needs_few_packages(tmp_path):
    machine_with("webgpu")
    absent = ("google.protobuf", "gguf", "pydantic", "yaml", "rich", "aiohttp", "tokenizers", "huggingface_hub")
    report = report_of(tmp_path, without(tmp_path, *absent, "prometheus_client", "safetensors"), "--gpu", "webgpu")
    assert all(words in report for words in ("| project Q4_K |", "against the CPU", "Only GPUs were checked"))


def test_the_cpu_part(granite, tmp_path):
    report = report_of(tmp_path, builds.HERE, "--gpu", "none", "-m", granite.gguf)
    assert all(words in report for words in ("project Q4_K", "--split experts", "pp4096"))
