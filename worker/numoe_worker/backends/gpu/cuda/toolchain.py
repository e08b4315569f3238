"""What Triton needs at run time, and what to do when its first kernel fails."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

from numoe.errors import InputError

_CURES = {
    r"Permission denied|Read-only file system|failed to map segment": (
        "Set TRITON_CACHE_DIR to a folder that it may write to, and execute from."
    ),
    r"kernel image|unsupported toolchain|Unsupported \.version|invalid device function": (
        "NVIDIA's driver is older than Triton's ptxas. Update the driver, or name an older ptxas in TRITON_PTXAS_PATH."
    ),
    r"libcuda\.so|-lcuda": "Name the folder that has libcuda.so.1 in TRITON_LIBCUDA_PATH.",
}


def check_c_tools() -> None:
    """Triton compiles a module of Python to launch each kernel."""
    if not any(shutil.which(name) for name in (os.environ.get("CC"), "gcc", "clang") if name):
        raise InputError("Triton needs a C compiler at run time. Install GCC, or name one in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError("Triton needs Python.h at run time. Install Python's headers: python3-dev or python3-devel.")


def explain(error: Exception) -> str:
    words = " ".join(str(error).split())
    cures = (cure for pattern, cure in _CURES.items() if re.search(pattern, words))
    return f"Triton cannot run a kernel: {words[:250]}. {next(cures, 'Try --gpu webgpu, or --gpu none.')}"
