"""Compiles the C library, each instruction set with its own flags, and writes its cffi declarations.

The wheel's build hook and the Makefile call this. Run it directly to rebuild in a checkout.
"""

import argparse
import contextlib
import hashlib
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
PACKAGE = SOURCES.parent / "numoe_native"
OBJECTS = SOURCES.parent.parent / "build" / "native"
LIBRARY = PACKAGE / "libnumoe.so"
WINDOWS_LIBRARY = PACKAGE / "libnumoe.dll"
DECLARATIONS = PACKAGE / "_declarations.py"
FINGERPRINT = OBJECTS / "fingerprint"  # It says what LIBRARY was built from.

FLAGS = [
    *("-std=gnu11", "-O3", "-fvisibility=hidden", "-D_GNU_SOURCE"),
    *("-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra", "-iquote", str(SOURCES)),
]
LINUX_FLAGS = ["-fPIC", "-pthread"]
WINDOWS_COMPILER = "x86_64-w64-mingw32-gcc"  # Clang 14's products have a third of the speed of GCC's.
# MinGW's GCC does not align the stack for AVX, so the assembler makes every move of a vector an unaligned one.
# It also knows no visibility.
WINDOWS_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-Wno-attributes"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
AVX512_VNNI = [*AVX512, "-mavx512vnni"]

# For each architecture, the files in isa/ that each instruction set needs, with their flags.
# The slowest to compile come first, so that they also start first.
INSTRUCTION_SETS: dict[str, dict[str, dict[str, list[str]]]] = {
    "x86_64": {
        "portable": {"portable.c": []},
        "sse4": {"sse4.c": ["-msse4.1"]},
        "avx512-vnni": {"avx512_vnni.c": AVX512_VNNI},
        "avx2": {"avx2.c": AVX2},
        "avx512": {"avx512.c": AVX512},
        "avx-vnni": {"avx_vnni.c": [*AVX2, "-mavxvnni"]},
        "amx": {
            "avx512_vnni.c": AVX512_VNNI,
            "amx_int8.c": AVX512_VNNI,
            "amx_bf16.c": AVX512_VNNI,
            "amx_bf16_row.c": AVX512_VNNI,
            "amx_attention.c": AVX512_VNNI,
            "amx.c": AVX512_VNNI,
            "amx_trial.c": [],
        },
    },
    "aarch64": {
        "portable": {"portable.c": []},
        "neon": {"neon.c": ["-march=armv8.2-a+dotprod"]},
    },
}

# The files in isa/ that every build for an architecture has.
CPU_FILES = {
    "x86_64": ["isa.c", "cpu_x86.c", "cpuid.c", "amx_config.c"],
    "aarch64": ["isa.c", "cpu_arm.c"],
}
COMMON_FOLDERS = ("kernels", "runtime", "ops", "programs")

Units = dict[Path, list[str]]  # The files to compile, each with the flags that are its own.


def kernel_units(machine: str, isas: Iterable[str]) -> Units:
    units: Units = {}
    for isa in isas:
        for name, flags in INSTRUCTION_SETS[machine][isa].items():
            units[SOURCES / "isa" / name] = flags
    return units


def detection_units(machine: str) -> Units:
    """These files are enough to say which instruction sets the CPU has."""
    paths = [SOURCES / "isa" / name for name in CPU_FILES[machine]]
    paths.append(SOURCES / "platform" / "linux.c")
    return {path: [] for path in paths}


def units_for(machine: str, isas: Iterable[str] | None = None) -> Units:
    """Returns the files of a library that has the given instruction sets, or by default all of the architecture's."""
    units = kernel_units(machine, INSTRUCTION_SETS[machine] if isas is None else isas)
    for folder in COMMON_FOLDERS:
        for path in sorted((SOURCES / folder).glob("*.c")):
            units[path] = []
    units[SOURCES / "platform" / "linux_reader.c"] = []
    return units | detection_units(machine)


def windows_units() -> Units:
    units = {path: flags for path, flags in units_for("x86_64").items() if path.parent.name != "platform"}
    units[SOURCES / "isa" / "isa.c"] = ["-DNM_HAS_EVERY_ISA"]  # MinGW's weak symbols do not link.
    units[SOURCES / "platform" / "windows.c"] = []
    return units


def compile_unit(command: Sequence[str], source: Path) -> Path:
    """Objects are named after their preprocessed text and flags, so none is ever stale.

    Builds with and without -Werror share their objects. So an object that gave warnings is never used again.
    """
    text = subprocess.run([*command, "-E", str(source)], check=True, stdout=subprocess.PIPE).stdout
    shaping_words = [word for word in command if word != "-Werror"]
    digest = hashlib.sha256(shlex.join(shaping_words).encode() + text).hexdigest()[:16]
    target = OBJECTS / f"{source.stem}-{digest}.o"
    if target.exists():
        return target

    partial = target.with_suffix(f".{os.getpid()}.tmp")
    result = subprocess.run([*command, "-c", str(source), "-o", str(partial)], stderr=subprocess.PIPE, text=True)
    sys.stderr.write(result.stderr)
    result.check_returncode()
    if result.stderr:
        target = target.with_suffix(".warned.o")
    partial.replace(target)
    return target


def compile_units(compiler: Sequence[str], units: Mapping[Path, Sequence[str]]) -> list[Path]:
    OBJECTS.mkdir(parents=True, exist_ok=True)
    flags = [*FLAGS, *(WINDOWS_FLAGS if compiler[0] == WINDOWS_COMPILER else LINUX_FLAGS)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()) as pool:
        return list(pool.map(lambda path: compile_unit([*compiler, *flags, *units[path]], path), units))


def build(
    compiler: Sequence[str], units: Mapping[Path, Sequence[str]], target: Path, link: Sequence[str] = ("-shared",)
) -> None:
    objects = compile_units(compiler, units)
    partial = OBJECTS / f"{target.name}.{os.getpid()}.tmp"  # Another process may be loading the target.
    subprocess.run([*compiler, *link, "-pthread", *map(str, objects), "-lm", "-o", str(partial)], check=True)
    shutil.move(partial, target)


def write_declarations() -> None:
    import cffi  # It is slow to import, and a build that is up to date does not need it.

    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"(?m)^#.*$", "", (SOURCES / "numoe.h").read_text()))
    ffi.set_source("numoe_native._declarations", None)
    with contextlib.redirect_stdout(None):
        ffi.emit_python_code(str(DECLARATIONS))


def missing_isa(library: Path) -> str | None:
    """Returns the instruction set that a worker on this CPU would choose, if the library has left it out."""
    ffi = runpy.run_path(str(DECLARATIONS))["ffi"]
    lib = ffi.dlopen(str(library))
    names: dict[int, str] = ffi.typeof("NmIsa").elements
    try:
        for number in range(lib.NM_ISAS):
            if lib.nm_isa_is_left_out(number):
                return names[number].removeprefix("NM_").lower().replace("_", "-")
            if not lib.nm_isa_obstacle(number):
                break
        return None
    finally:
        ffi.dlclose(lib)  # Otherwise the next load from this path would find the old library.


def fingerprint(compiler: Sequence[str]) -> str:
    shaping_words = [word for word in compiler if word != "-Werror"]
    digest = hashlib.sha256(shlex.join([platform.machine(), *shaping_words]).encode())
    for path in [Path(__file__), *sorted(SOURCES.rglob("*.[ch]"))]:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def is_up_to_date(compiler: Sequence[str]) -> bool:
    if not all(path.exists() for path in (LIBRARY, DECLARATIONS, FINGERPRINT)):
        return False
    return FINGERPRINT.read_text() == fingerprint(compiler)


def build_library(compiler: Sequence[str], isas: Iterable[str]) -> None:
    built_from = fingerprint(compiler)  # A file that is edited during the build must not pass for built.
    FINGERPRINT.unlink(missing_ok=True)
    build(compiler, units_for(platform.machine(), isas), LIBRARY)
    FINGERPRINT.write_text(built_from)


def find_compiler() -> list[str]:
    if sys.platform != "linux" or platform.machine() not in INSTRUCTION_SETS:
        sys.exit(f"numoe runs on Linux, on {' or '.join(INSTRUCTION_SETS)}, and on Windows, on x86_64.")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if not shutil.which(compiler[0]):
        sys.exit(f"Building numoe needs a C compiler, and {compiler[0]} was not found. Install GCC 11 or later.")
    return [*compiler, *shlex.split(os.environ.get("CFLAGS", ""))]


def build_for_every_cpu() -> None:
    compiler = find_compiler()
    write_declarations()
    build_library(compiler, INSTRUCTION_SETS[platform.machine()])


def build_for_windows() -> None:
    """This works on Linux too. The library needs only DLLs that are part of Windows."""
    if not shutil.which(WINDOWS_COMPILER):
        sys.exit(
            f"Building numoe for Windows needs {WINDOWS_COMPILER}, version 12 or later. On Windows, install MinGW-w64, "
            "as from WinLibs or MSYS2, and put it on the PATH. On Debian, install gcc-mingw-w64-x86-64-win32."
        )
    write_declarations()
    compiler = [WINDOWS_COMPILER, *shlex.split(os.environ.get("CFLAGS", ""))]
    objects = compile_units(compiler, windows_units())
    link = ("-shared", "-static", "-lsynchronization")
    subprocess.run([*compiler, *map(str, objects), *link, "-o", str(WINDOWS_LIBRARY)], check=True)


def build_for_this_cpu() -> None:
    """Keeps a library that is up to date and serves this CPU, whatever other instruction sets it has."""
    compiler = find_compiler()
    if is_up_to_date(compiler) and missing_isa(LIBRARY) is None:
        return
    write_declarations()
    detector = OBJECTS / "detector.so"
    build(compiler, detection_units(platform.machine()), detector)
    isa = missing_isa(detector)
    assert isa is not None, "The detector has no kernels, and every CPU can run the portable ones."
    print(f"Compiling the {isa} kernels.", file=sys.stderr)
    build_library(compiler, [isa])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--this-cpu", action="store_true", help="build only the best kernels that this CPU can run")
    parser.add_argument("--windows", action="store_true", help="build the DLL for Windows instead")
    args = parser.parse_args()
    if args.windows:
        build_for_windows()
    elif args.this_cpu:
        build_for_this_cpu()
    else:
        build_for_every_cpu()


if __name__ == "__main__":
    main()
