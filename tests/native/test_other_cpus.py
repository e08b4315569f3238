"""One binary on every CPU: which instruction set each gets, and that none meets an illegal instruction."""

import itertools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import numoe_native
from numoe.checkpoint.weight_types import CODED, NATIVE, Q4_0
from numoe_worker.backends.host.codebooks import codebook
from numoe_worker.checks.reference import decode, error_of, exact_rows, random_tensor
from numoe_worker.checks.tolerances import FLOAT32_ERROR, HALF_ERROR
from tests.support import builds
from tests.support.processes import serving
from tests.support.tiny_models import random_tokens, scores_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these emulate other CPUs on x86-64")

SSE42 = "ssse3 sse4_1 sse4_2"
AVX = f"{SSE42} osxsave avx"
HASWELL = f"{AVX} f16c fma avx2 bmi2"
SKYLAKE = f"{HASWELL} avx512f avx512dq avx512bw avx512vl"
ZEN4 = f"{SKYLAKE} avx512vbmi avx512_vnni avx512_bf16"

# For each of llama.cpp's x86 builds, the features of its CPU and the instruction set that such a CPU gets here.
BUILDS = {
    "x64": ("", "portable"),
    "sse42": (SSE42, "sse4"),
    "sandybridge": (AVX, "sse4"),
    "ivybridge": (f"{AVX} f16c", "sse4"),
    "piledriver": (f"{AVX} f16c fma", "sse4"),
    "haswell": (HASWELL, "avx2"),
    "skylakex": (SKYLAKE, "avx512"),
    "cannonlake": (f"{SKYLAKE} avx512vbmi", "avx512"),
    "cascadelake": (f"{SKYLAKE} avx512_vnni", "avx512-vnni"),
    "icelake": (f"{SKYLAKE} avx512vbmi avx512_vnni", "avx512-vnni"),
    "cooperlake": (f"{SKYLAKE} avx512_vnni avx512_bf16", "avx512-vnni"),
    "zen4": (ZEN4, "avx512-vnni"),
    "alderlake": (f"{HASWELL} avx_vnni", "avx-vnni"),
    "sapphirerapids": (f"{ZEN4} avx_vnni amx_tile amx_int8 amx_bf16", "amx"),
}


def best_isa(**env):
    code = "import numoe_native; print(numoe_native.usable_isas()[0])"
    env = {**os.environ, **builds.stand_in().env, **env}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


@pytest.mark.parametrize(("features", "isa"), BUILDS.values(), ids=BUILDS)
@pytest.mark.slow
def test_each_of_llama_cpps_builds_has_an_instruction_set(features, isa):
    assert best_isa(STAND_IN_CPU=features) == isa


def test_registers_that_the_system_does_not_save_are_not_used():
    assert best_isa(STAND_IN_CPU=ZEN4, STAND_IN_XCR0="0x07") == "avx2"
    assert best_isa(STAND_IN_CPU=ZEN4, STAND_IN_XCR0="0x03") == "sse4"
    assert best_isa(STAND_IN_CPU=ZEN4.replace("osxsave", "")) == "sse4"


@pytest.mark.parametrize(
    ("architecture", "cpu", "isa"),
    [
        ("x86_64", "qemu64", "portable"),
        ("x86_64", "core2duo", "portable"),
        ("x86_64", "Penryn", "sse4"),
        ("x86_64", "Nehalem", "sse4"),
        ("x86_64", "SandyBridge", "sse4"),
        ("x86_64", "IvyBridge", "sse4"),
        ("x86_64", "Opteron_G5", "sse4"),
        ("x86_64", "Haswell", "avx2"),
        ("x86_64", "EPYC", "avx2"),
        pytest.param("aarch64", "neoverse-n1", "neon", marks=pytest.mark.slow),
        pytest.param("aarch64", "cortex-a72", "portable", marks=pytest.mark.slow),
    ],
)
def test_every_type_under_qemu(tmp_path, architecture, cpu, isa):
    command = [builds.tool(f"qemu-{architecture}"), "-cpu", cpu, builds.attend_once(architecture), -1]
    rng = np.random.default_rng(0)
    depth = 512
    for kind, rows in [*itertools.product(NATIVE.values(), (1, 11)), (Q4_0, 32)]:
        weights = random_tensor(rng, kind, 64, depth)
        inputs = exact_rows(rng, rows, depth)
        (tmp_path / "weights").write_bytes(weights.data)
        (tmp_path / "codebook").write_bytes(codebook(kind).astype(np.int8).tobytes() if kind in CODED else b"")
        words = [*command, kind.number, rows, depth, kind.bytes_for(depth), tmp_path / "weights", tmp_path / "codebook"]
        result = subprocess.run(
            list(map(str, words)), input=inputs.astype(np.float32).tobytes(), capture_output=True, check=True
        )
        assert f"isa {numoe_native.ISAS[isa]}\n".encode() in result.stderr
        projected, attended = np.frombuffer(result.stdout, np.float32).reshape(2, rows, 64)
        expected = inputs @ decode(weights).T
        terms = np.tril(np.exp(expected @ expected.T / 64))
        expected_attended = terms @ expected / terms.sum(axis=1, keepdims=True)
        assert error_of(projected, expected) < FLOAT32_ERROR, kind.name
        assert error_of(attended, expected_attended) < HALF_ERROR, kind.name


@pytest.mark.parametrize(("cpu", "isa"), [("qemu64", "portable"), ("Nehalem", "sse4")])
def test_a_whole_worker_on_an_old_cpu(granite, cpu, isa):
    machine = builds.HERE.with_env(NUMOE_WORKER_WRAPPER=f"{builds.tool('qemu-x86_64')} -cpu {cpu}")
    tokens = random_tokens(40)
    with serving("-m", granite.gguf, machine=machine) as server:
        assert server.client.status().workers[0].isa == isa
        assert np.abs(server.client.score(tokens) - scores_of(granite.reference, tokens)).mean() < 0.005
