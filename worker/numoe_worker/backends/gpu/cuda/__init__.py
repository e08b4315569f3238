"""The `cuda` backend: Triton kernels on NVIDIA cards. With TRITON_INTERPRET=1 they run on the CPU, very slowly."""

import os
import runpy
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path

from numoe.errors import InputError
from numoe_worker.backends.gpu.cuda import driver
from numoe_worker.backends.gpu.device import Device, Found


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_gpus() -> list[Found]:
    if _is_interpreted():
        return [Found(driver.INTERPRETER, 0, driver.LARGEST, is_software=True, shares_memory=True)]
    spec = find_spec("torch")
    build = runpy.run_path(str(Path((spec and spec.origin) or "").with_name("version.py")))
    if not build["cuda"]:
        raise InputError(f"torch {build['__version__']} was built without CUDA. Install one for CUDA from pytorch.org.")
    cards = driver.list_cards(tuple(map(int, build["cuda"].split(".")[:2])))
    if not any(map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))):
        raise InputError("Triton needs a C compiler at run time. Install GCC, or name one in CC.")
    return cards


def open_device(number: int) -> Device:
    from numoe_worker.backends.gpu.cuda.card import Card, Interpreter  # They import torch.
    from numoe_worker.backends.gpu.cuda.device import CudaDevice

    if _is_interpreted():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")  # of lanes that are masked
    return CudaDevice(Interpreter() if _is_interpreted() else Card(number))
