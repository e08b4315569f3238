"""The C library: kernels, thread pool and CPU detection. `csrc/numoe.h` documents it.

NUMOE_NATIVE_LIBRARY names another build of it, such as one with sanitizers.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

_LIBRARY_NAMES = {"posix": "libnumoe.so", "nt": "libnumoe.dll"}

ffi: Any = import_module("numoe_native._declarations").ffi
lib: Any = ffi.dlopen(os.environ.get("NUMOE_NATIVE_LIBRARY") or str(Path(__file__).with_name(_LIBRARY_NAMES[os.name])))

# The instruction sets are in order of preference. NM_AVX512_VNNI is named "avx512-vnni".
ISAS: dict[str, int] = {
    name.removeprefix("NM_").lower().replace("_", "-"): number
    for number, name in sorted(ffi.typeof("NmIsa").elements.items())
    if number != lib.NM_ISAS
}


def obstacle(isa: str) -> str | None:
    """Returns why this process cannot use the instruction set, or None if it can."""
    reason = lib.nm_isa_obstacle(ISAS[isa])
    return ffi.string(reason).decode() if reason else None


def usable_isas() -> list[str]:
    """The best instruction set comes first. There may be none, if the library was built only for another CPU."""
    return [isa for isa in ISAS if obstacle(isa) is None]


def left_out_isas() -> list[str]:
    """Returns the instruction sets that the CPU has, but that this build of the library lacks."""
    return [isa for isa, number in ISAS.items() if lib.nm_isa_is_left_out(number)]


def default_isa() -> str:
    """Returns the best usable instruction set. If none is usable, the result's obstacle says how to build it."""
    candidates = usable_isas() or left_out_isas()
    return candidates[0]
