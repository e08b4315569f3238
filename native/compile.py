"""Compiles the C library, each instruction set with its own flags, and writes its cffi declarations.

The wheel's build hook calls this. Run it directly to rebuild in a checkout.
"""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi

SOURCES = Path(__file__).resolve().parent / "csrc"
PACKAGE = SOURCES.parent / "numoe_native"
OBJECTS = SOURCES.parent.parent / "build" / "native"
LIBRARY, DECLARATIONS = PACKAGE / "libnumoe.so", PACKAGE / "_declarations.py"

FLAGS = [
    *("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra"),
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

# The files that only one architecture compiles, and the flags of each.
ARCHITECTURES: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "isa/avx512_vnni.c": [*AVX512, "-mavx512vnni"],
        "isa/avx512.c": AVX512,
        "isa/avx_vnni.c": [*AVX2, "-mavxvnni"],
        "isa/avx2.c": AVX2,
        "isa/sse4.c": ["-msse4.1"],
        "isa/amx_int8.c": [*AVX512, "-mavx512vnni"],
        "isa/amx_bf16.c": [*AVX512, "-mavx512vnni"],
        "isa/amx.c": [*AVX512, "-mavx512vnni"],
        "cpu_x86.c": [],
        "cpuid.c": [],
    },
    "aarch64": {"isa/neon.c": ["-march=armv8.2-a+dotprod"], "cpu_arm.c": []},
}


def units_for(machine: str) -> dict[Path, list[str]]:
    """Every file to compile, with the flags that are its own."""
    particular = {SOURCES / name for files in ARCHITECTURES.values() for name in files}
    units: dict[Path, list[str]] = {SOURCES / "isa/portable.c": []}  # It takes the longest, so it starts first.
    units |= {SOURCES / name: flags for name, flags in ARCHITECTURES[machine].items()}
    return units | {path: [] for path in sorted(SOURCES.rglob("*.c")) if path not in particular}


def compile_unit(command: Sequence[str], source: Path) -> Path:
    """Objects are named after their preprocessed text and flags, so none is ever stale."""
    text = subprocess.run([*command, "-E", str(source)], check=True, stdout=subprocess.PIPE).stdout
    digest = hashlib.sha256(shlex.join(command).encode() + text).hexdigest()[:16]
    target = OBJECTS / f"{source.stem}-{digest}.o"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}.tmp")
        subprocess.run([*command, "-c", str(source), "-o", str(partial)], check=True)
        partial.replace(target)
    return target


def build(
    compiler: Sequence[str], units: Mapping[Path, Sequence[str]], target: Path, link: Sequence[str] = ("-shared",)
) -> None:
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(lambda path: compile_unit([*compiler, *FLAGS, *units[path]], path), units))
    partial = OBJECTS / f"{target.name}.{os.getpid()}.tmp"  # Another process may be loading the target.
    subprocess.run([*compiler, *link, "-pthread", *map(str, objects), "-lm", "-o", str(partial)], check=True)
    shutil.move(partial, target)


def write_declarations() -> None:
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"(?m)^#.*$", "", (SOURCES / "numoe.h").read_text()))
    ffi.set_source("numoe_native._declarations", None)
    with contextlib.redirect_stdout(None):
        ffi.emit_python_code(str(DECLARATIONS))


def main() -> None:
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        sys.exit(f"numoe runs on Linux, on {' or '.join(ARCHITECTURES)}. On Windows, use WSL.")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if not shutil.which(compiler[0]):
        sys.exit(f"Building numoe needs a C compiler, and {compiler[0]} was not found. Install GCC 11 or later.")
    build([*compiler, *shlex.split(os.environ.get("CFLAGS", ""))], units_for(platform.machine()), LIBRARY)
    write_declarations()


if __name__ == "__main__":
    main()
