"""`make run` builds only this CPU's kernels, and builds again when those are no longer enough."""

import importlib.util
import os
import subprocess
import sys

import pytest

import numoe_native
from tests.support import builds
from tests.support.processes import numoe_json, refusal

CURE = "`make kernels`"

pytestmark = pytest.mark.skipif(
    numoe_native.usable_isas() == ["portable"], reason="this CPU has no second instruction set to leave out"
)


@pytest.fixture
def script(tmp_path):
    """compile.py, which here writes its results to a folder of its own but uses the checkout's objects."""
    spec = importlib.util.spec_from_file_location("compile", builds.ROOT / "native" / "compile.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.LIBRARY = tmp_path / "libnumoe.so"
    module.DECLARATIONS = tmp_path / "_declarations.py"
    module.FINGERPRINT = tmp_path / "fingerprint"
    module.write_declarations()
    return module


def ask(library, expression):
    """Prints an expression in a process that has loaded the library, and returns the printed words."""
    env = {**os.environ, "NUMOE_NATIVE_LIBRARY": str(library)}
    code = f"from numoe_native import *; print({expression})"
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def test_an_instruction_set_that_was_left_out_is_refused_with_the_cure(granite):
    isa = builds.best_vector_isa()
    machine = builds.with_only(isa)
    assert numoe_json("doctor", machine=machine)["isas"] == [isa]
    assert CURE in refusal("doctor", "--isa", "portable", machine=machine)
    assert CURE in refusal("run", "-m", granite.gguf, "-p", "a", "--isa", "portable", machine=machine)


@pytest.mark.parametrize("built", [["portable"], []], ids=["for an older CPU", "for no CPU like this"])
def test_a_checkout_from_another_cpu_gets_this_cpus_kernels(script, built):
    best = numoe_native.usable_isas()[0]
    script.build_library(script.find_compiler(), built)
    assert ask(script.LIBRARY, "left_out_isas()[0], default_isa()") == [best, built[0] if built else best]

    script.build_for_this_cpu()
    assert ask(script.LIBRARY, "*usable_isas()") == list(dict.fromkeys([best, builds.best_vector_isa()]))


def test_a_library_grows_for_the_tests_and_then_stays_until_its_source_changes(script):
    script.build_for_this_cpu()
    script.build_for_every_cpu()
    assert ask(script.LIBRARY, "*usable_isas()") == numoe_native.usable_isas()

    linked_at = script.LIBRARY.stat().st_mtime_ns
    script.build_for_this_cpu()
    assert script.LIBRARY.stat().st_mtime_ns == linked_at

    script.FINGERPRINT.write_text("that of other sources")
    script.build_for_this_cpu()
    assert script.LIBRARY.stat().st_mtime_ns != linked_at


def test_an_object_that_gave_warnings_does_not_pass_for_clean(script, tmp_path):
    script.OBJECTS = tmp_path
    source = tmp_path / "untidy.c"
    source.write_text("int answer(int unused) { return 42; }\n")
    script.compile_units(["cc"], {source: []})
    with pytest.raises(subprocess.CalledProcessError):
        script.compile_units(["cc", "-Werror"], {source: []})
