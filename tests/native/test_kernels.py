import os
import subprocess
import sys

import pytest

import numoe_native
from numoe import limits
from numoe.checkpoint.weight_types import CACHE_TYPES, NATIVE, OWN_TYPES
from numoe.models.bounds import BOUNDS
from numoe_native import ffi, lib
from numoe_orchestrator.config import choices
from tests.support import builds
from tests.support.processes import numoe_json

# These share all their templates with instruction sets that `make test` runs.
SLOW_ISAS = ("avx512", "avx-vnni", "sse4")

every_isa = pytest.mark.parametrize(
    "isa", [pytest.param(isa, marks=pytest.mark.slow) if isa in SLOW_ISAS else isa for isa in numoe_native.ISAS]
)


def run_cases(isa, machine, file="native/kernel_cases.py"):
    """Runs a file of cases in a process of its own, which may load another library or run under a simulator."""
    command = [*machine.prefix, sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider"]
    env = {**os.environ, **machine.env, "NUMOE_TEST_ISA": isa, "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([*command, builds.TESTS / file], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]


@every_isa
def test_every_kernel(isa):
    run_cases(isa, builds.machine_for(isa))


@every_isa
def test_a_row_gets_the_same_bits_in_any_company(isa):
    run_cases(isa, builds.machine_for(isa), "native/same_bits_cases.py")


@pytest.mark.slow
def test_every_kernel_under_asan_and_ubsan():
    isa = builds.best_vector_isa()
    run_cases(isa, builds.sanitized(isa))


@pytest.mark.parametrize("program", ["pool_phases", "worker_calls"])
def test_the_pool_and_the_channels_under_tsan(program):
    # With some Linux kernels, random addresses fall outside what ThreadSanitizer can map. setarch turns them off.
    result = subprocess.run(["setarch", "-R", builds.under_tsan(program)], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


@pytest.mark.slow
def test_every_kernel_built_by_clang():
    isa = builds.best_vector_isa()
    machine = builds.by_clang(isa)
    run_cases(isa, machine)
    run_cases(isa, machine, "native/same_bits_cases.py")


@pytest.mark.parametrize("architecture", builds.compile_py.INSTRUCTION_SETS)
@pytest.mark.parametrize("flags", [pytest.param(builds.QUICK, id="quickly"), pytest.param((), id="as shipped")])
@pytest.mark.slow
def test_clang_compiles_every_instruction_set(architecture, flags):
    builds.compile_with_clang(architecture, builds.compile_py.INSTRUCTION_SETS[architecture], *flags)


def test_doctor_checks_every_instruction_set():
    report = numoe_json("doctor", "--kernels")
    assert report["isas"] == numoe_native.usable_isas()
    assert report["isa"] == report["isas"][0]
    assert {check["isa"] for check in report["kernels"]} == set(report["isas"])
    assert all(check["passed"] for check in report["kernels"])


def test_python_and_c_agree_on_their_constants():
    assert (limits.PAGE_TOKENS, limits.MAX_STEP_ROWS) == (lib.NM_PAGE, lib.NM_MAX_ROWS)
    assert (limits.MAX_OUTPUTS, limits.MAX_RECENT) == (lib.NM_MAX_OUTPUTS, lib.NM_MAX_RECENT)
    assert limits.MAX_CANVAS == lib.NM_MAX_CANVAS
    assert (limits.MAX_TOP, limits.MAX_BIASES) == (lib.NM_MAX_TOP, lib.NM_MAX_BIASES)
    assert (limits.RING_ROWS, BOUNDS["groups"][-1]) == (lib.NM_RING, lib.NM_MAX_GROUPS)
    assert limits.MAX_UNSETTLED + BOUNDS["taps"][-1] <= limits.RING_ROWS
    assert tuple(CACHE_TYPES) == choices.CACHE_TYPES
    assert tuple(numoe_native.ISAS) == choices.ISAS
    assert ffi.typeof("NmType").elements == {number: f"NM_{kind.name}" for number, kind in NATIVE.items()}


@pytest.mark.parametrize("kind", NATIVE.values(), ids=lambda kind: kind.name)
def test_a_packed_matrix_is_as_large_as_in_the_file(kind):
    import gguf

    if kind not in OWN_TYPES:
        assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.name]] == (kind.block_weights, kind.block_bytes)
    assert lib.nm_matrix_bytes(ffi.new("NmMatrix *", (ffi.NULL, kind.number, 64, 768))) == kind.bytes_for(64 * 768)
