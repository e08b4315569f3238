"""The C library: kernels, thread pool and CPU detection. `csrc/numoe.h` documents it.

NUMOE_NATIVE_LIBRARY names another build of it, such as one with sanitizers.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

ffi: Any = import_module("numoe_native._declarations").ffi
lib: Any = ffi.dlopen(os.environ.get("NUMOE_NATIVE_LIBRARY") or str(Path(__file__).with_name("libnumoe.so")))

# In order of preference: NM_AVX512_VNNI is "avx512-vnni".
ISAS: dict[str, int] = {
    name.removeprefix("NM_").lower().replace("_", "-"): number
    for number, name in sorted(ffi.typeof("NmIsa").elements.items())
    if number != lib.NM_ISAS
}


def obstacle(isa: str) -> str | None:
    """Why this process cannot use the instruction set, or None if it can."""
    reason = lib.nm_isa_obstacle(ISAS[isa])
    return ffi.string(reason).decode() if reason else None


def usable_isas() -> list[str]:
    """The best comes first."""
    return [isa for isa in ISAS if obstacle(isa) is None]
