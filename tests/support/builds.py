"""Other builds of the C library, and ways to run instruction sets that this CPU lacks."""

import fcntl
import os
import platform
import runpy
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

import numoe_native

ROOT = Path(__file__).resolve().parents[2]
TESTS, BUILD = ROOT / "tests", ROOT / "build"
AMXSIM = TESTS / "amxsim" / "amxsim"
WIDE_ISAS = ("amx", "avx512-vnni", "avx512", "avx-vnni")
QUICK = ("-O1", "-DFOR_UNROLLED=for")

_compile = runpy.run_path(str(ROOT / "native" / "compile.py"))


@dataclass(frozen=True)
class Machine:
    """What to put around a command so that it runs on some CPU."""

    prefix: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    def with_env(self, **env):
        return Machine(self.prefix, self.env | env)


HERE = Machine()


def _build(compiler, units, target, *link):
    """Test processes take turns, so that the second finds the objects compiled."""
    BUILD.mkdir(exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _compile["build"](compiler, units, target, link or ("-shared",))


def tool(name):
    path = shutil.which(name, path=f"{BUILD}/tools/bin:{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed; tests/install-tools.sh installs it where it can")


@cache
def stand_in():
    """SIMDe stands in for AVX-512 and AVX-VNNI, and amxsim's tile unit for AMX."""
    if numoe_native.obstacle("avx2"):
        pytest.skip("the stand-in build needs AVX2")
    if not Path("/usr/include/simde").exists():
        pytest.skip("the stand-in build needs SIMDe's headers (libsimde-dev)")
    units = _compile["units_for"]("x86_64")
    del units[_compile["SOURCES"] / "cpuid.c"]
    emulated = [*_compile["AVX2"], *QUICK, "-Wno-psabi", "-include", str(TESTS / "native" / "stand_in.h")]
    units = {
        path: emulated if any("512" in f or "vnni" in f for f in flags) else flags for path, flags in units.items()
    }
    units[TESTS / "native" / "stand_in_cpu.c"] = [*_compile["AVX2"], "-fno-strict-aliasing"]
    _build(["cc", "-Werror"], units, BUILD / "stand-in.so")
    return Machine(env={"NUMOE_NATIVE_LIBRARY": str(BUILD / "stand-in.so")})


@cache
def amxsim():
    """The shipped library, unchanged, under the simulator."""
    if numoe_native.obstacle("amx") is None:
        pytest.skip("this CPU has AMX, so amxsim simulates nothing")
    if reason := numoe_native.obstacle("avx512-vnni"):
        pytest.skip(f"amxsim cannot run: {reason}")
    if (trial := subprocess.run([AMXSIM, "true"], capture_output=True, text=True)).returncode == 77:
        pytest.skip(trial.stderr.strip())
    return Machine((str(AMXSIM),), {"PYTHONFAULTHANDLER": ""})  # It needs SIGSEGV and SIGILL to itself.


def machine_for(isa):
    """The most real way that this machine has to run an instruction set."""
    if numoe_native.obstacle(isa) is None:
        return HERE
    if isa not in WIDE_ISAS:
        pytest.skip(f"{isa}: {numoe_native.obstacle(isa)}; test_other_cpus.py runs it under qemu")
    try:
        return amxsim() if isa == "amx" else stand_in()
    except pytest.skip.Exception:
        return stand_in()


@cache
def sanitized():
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no AddressSanitizer")
    checked = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *QUICK]
    # Instruction sets share their source, so the best that this CPU has stands for them all.
    best = f"{next(isa for isa in numoe_native.usable_isas() if isa != 'amx').replace('-', '_')}.c"
    units = {
        path: flags if path.parent.name == "isa" and path.name != best else [*flags, *checked]
        for path, flags in _compile["units_for"](platform.machine()).items()
    }
    _build(["cc", "-Werror"], units, BUILD / "sanitized.so", "-shared", checked[0])
    env = {"NUMOE_NATIVE_LIBRARY": str(BUILD / "sanitized.so"), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    return Machine(env=env)


def hand_offs():
    """A program under ThreadSanitizer, with only the portable kernels."""
    if not os.path.isabs(subprocess.check_output(["cc", "-print-file-name=libtsan.so"], text=True).strip()):
        pytest.skip("the compiler has no ThreadSanitizer")
    particular = {_compile["SOURCES"] / name for name in _compile["ARCHITECTURES"][platform.machine()]}
    sources = [*_compile["units_for"](platform.machine()).keys() - particular, TESTS / "native" / "hand_offs.c"]
    units = {path: ["-fsanitize=thread", "-g", *QUICK] for path in sorted(sources)}
    _build(["cc", "-Werror"], units, BUILD / "hand-offs", "-fsanitize=thread")
    return BUILD / "hand-offs"


@cache
def attend_once(architecture):
    compiler = "cc" if architecture == platform.machine() else tool(f"{architecture}-linux-gnu-gcc")
    units = _compile["units_for"](architecture) | {TESTS / "native" / "attend_once.c": []}
    _build([compiler, "-Werror"], units, BUILD / f"attend-once-{architecture}", "-static")
    return BUILD / f"attend-once-{architecture}"
