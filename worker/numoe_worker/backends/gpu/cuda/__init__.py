"""The `cuda` backend: Triton kernels on NVIDIA cards. With TRITON_INTERPRET=1 they run on the CPU, very slowly."""

import os
import runpy
import warnings
from importlib.util import find_spec
from pathlib import Path

from numoe.errors import InputError
from numoe_worker.backends.gpu.cuda import driver, toolchain
from numoe_worker.backends.gpu.device import Device, Found


def find_gpus() -> list[Found]:
    if _is_interpreted():
        return [Found(driver.INTERPRETER, 0, driver.LARGEST_BINDING, is_software=True, shares_memory=True)]
    cards = driver.list_cards(_torch_cuda_version())
    toolchain.check_c_tools()
    return cards


def open_device(number: int) -> Device:
    # These modules import torch, which takes seconds.
    from numoe_worker.backends.gpu.cuda.card import Card, Interpreter
    from numoe_worker.backends.gpu.cuda.device import CudaDevice

    if not _is_interpreted():
        return CudaDevice(Card(number))
    # The interpreter computes masked lanes too, and warns about what they hold.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
    return CudaDevice(Interpreter())


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _torch_cuda_version() -> tuple[int, ...]:
    """Returns the major and minor version of CUDA that torch was built for, without importing torch."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise InputError("The cuda backend needs torch. In numoe's checkout, run: pip install '.[cuda]'")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not build["cuda"]:
        raise InputError(f"torch {build['__version__']} was built without CUDA. Install one for CUDA from pytorch.org.")
    return tuple(int(number) for number in build["cuda"].split(".")[:2])
