"""Other builds of the C library, and ways to run instruction sets that this CPU lacks."""

import fcntl
import os
import platform
import runpy
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

import numoe_native

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests"
BUILD = ROOT / "build"
AMXSIM = TESTS / "amxsim" / "amxsim"
AMXSIM_CANNOT_TRAP = 77  # This is amxsim's exit status on a machine that cannot trap CPUID.
STAND_IN_ISAS = ("amx", "avx512-vnni", "avx512", "avx-vnni")
QUICK = ("-O1", "-DFOR_UNROLLED=for")  # The kernels then compile several times sooner, and run slower.
ARCHITECTURE = platform.machine()

compile_py = SimpleNamespace(**runpy.run_path(str(ROOT / "native" / "compile.py")))


@dataclass(frozen=True)
class Machine:
    """What to put around a command so that it runs on some CPU."""

    prefix: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    def with_env(self, **env):
        return Machine(self.prefix, self.env | env)


HERE = Machine()


def tool(name):
    path = shutil.which(name, path=f"{BUILD}/tools/bin:{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"{name} is not installed; tests/install-tools.sh installs it where it can")
    return path


def best_vector_isa():
    """Instruction sets share their source, so in a costly build the best that this CPU has stands for them all."""
    return next(isa for isa in numoe_native.usable_isas() if isa != "amx")


@contextmanager
def _turn_to_build(name):
    """Test processes take turns, so that the second finds the objects compiled."""
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(name, units, *, compiler=("cc",), link=("-shared",)):
    with _turn_to_build(name):
        compile_py.build([*compiler, "-Werror"], units, BUILD / name, link)
    return BUILD / name


def _loading(library):
    return HERE.with_env(NUMOE_NATIVE_LIBRARY=str(library))


def _with_flags(units, *extra):
    return {path: [*flags, *extra] for path, flags in units.items()}


def _require_all_kernels():
    if numoe_native.left_out_isas():
        pytest.fail("The library has only some of its kernels, and the tests need them all. Run `make kernels`.")


@cache
def stand_in():
    """SIMDe stands in for AVX-512 and AVX-VNNI, and amxsim's tile unit for AMX."""
    _require_all_kernels()
    if numoe_native.obstacle("avx2"):
        pytest.skip("the stand-in build needs AVX2")
    if not Path("/usr/include/simde").exists():
        pytest.skip("the stand-in build needs SIMDe's headers (libsimde-dev)")
    units = compile_py.units_for("x86_64")
    emulated = [*compile_py.AVX2, *QUICK, "-Wno-psabi", "-include", str(TESTS / "native" / "stand_in.h")]
    for path, flags in compile_py.kernel_units("x86_64", STAND_IN_ISAS).items():
        if flags:
            units[path] = emulated
    del units[compile_py.SOURCES / "isa" / "cpuid.c"]
    units[TESTS / "native" / "stand_in_cpu.c"] = [*compile_py.AVX2, "-fno-strict-aliasing"]
    return _loading(_build("stand-in.so", units))


@cache
def _amxsim_obstacle():
    _require_all_kernels()
    if numoe_native.obstacle("amx") is None:
        return "this CPU has AMX, so amxsim simulates nothing"
    reason = numoe_native.obstacle("avx512-vnni")
    if reason:
        return f"amxsim cannot run: {reason}"
    trial = subprocess.run([AMXSIM, "true"], capture_output=True, text=True)
    if trial.returncode == AMXSIM_CANNOT_TRAP:
        return trial.stderr.strip()
    assert trial.returncode == 0, trial.stderr
    return None


def amxsim():
    """The shipped library, unchanged, under the simulator."""
    if _amxsim_obstacle():
        pytest.skip(_amxsim_obstacle())
    return Machine((str(AMXSIM),), {"PYTHONFAULTHANDLER": ""})  # amxsim needs SIGSEGV and SIGILL to itself.


def machine_for(isa):
    """Returns the most real way that this machine has to run an instruction set."""
    _require_all_kernels()
    if numoe_native.obstacle(isa) is None:
        return HERE
    if isa not in STAND_IN_ISAS:
        pytest.skip(f"{isa}: {numoe_native.obstacle(isa)}; test_other_cpus.py runs it under qemu")
    if isa == "amx" and not _amxsim_obstacle():
        return amxsim()
    return stand_in()


def with_only(*isas):
    """The shipped objects, linked without the other instruction sets, as `make run` does."""
    return _loading(_build(f"only-{'-'.join(isas)}.so", compile_py.units_for(ARCHITECTURE, isas)))


def by_clang(isa):
    """Clang compiles all of this library, which has one instruction set."""
    units = _with_flags(compile_py.units_for(ARCHITECTURE, [isa]), *QUICK)
    return _loading(_build("clang.so", units, compiler=[tool("clang")]))


def compile_with_clang(architecture, isas, *flags):
    """Only compiles the instruction sets and the architecture's own files, since this CPU may not run them."""
    compiler = [tool("clang"), "-Werror"]
    if architecture != ARCHITECTURE:
        tool(f"{architecture}-linux-gnu-gcc")  # Clang uses its headers.
        compiler.append(f"--target={architecture}-linux-gnu")
    units = compile_py.kernel_units(architecture, isas) | compile_py.detection_units(architecture)
    with _turn_to_build("clang.so"):
        compile_py.compile_units(compiler, _with_flags(units, *flags))


def _sanitizer_runtime(name, file):
    path = subprocess.check_output(["cc", f"-print-file-name={file}"], text=True).strip()
    if not os.path.isabs(path):
        pytest.skip(f"the compiler has no {name}")
    return path


def sanitized(isa):
    """A library with one instruction set, under AddressSanitizer and UndefinedBehaviorSanitizer."""
    runtime = _sanitizer_runtime("AddressSanitizer", "libasan.so")
    sanitize = "-fsanitize=address,undefined"
    units = _with_flags(compile_py.units_for(ARCHITECTURE, [isa]), sanitize, "-fno-sanitize-recover=all", *QUICK)
    library = _build("sanitized.so", units, link=("-shared", sanitize))
    return _loading(library).with_env(LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


def under_tsan(name):
    """Builds a program of tests/native under ThreadSanitizer, with no kernels but those that the program brings."""
    _sanitizer_runtime("ThreadSanitizer", "libtsan.so")
    units = compile_py.units_for(ARCHITECTURE, isas=[])
    units[TESTS / "native" / f"{name}.c"] = []
    return _build(name, _with_flags(units, "-fsanitize=thread", "-g", *QUICK), link=("-fsanitize=thread",))


@cache
def attend_once(architecture):
    compiler = "cc" if architecture == ARCHITECTURE else tool(f"{architecture}-linux-gnu-gcc")
    units = compile_py.units_for(architecture)
    units[TESTS / "native" / "attend_once.c"] = []
    return _build(f"attend-once-{architecture}", units, compiler=[compiler], link=("-static",))
