"""GPU backends without a GPU: WebGPU on Mesa's software Vulkan device, and CUDA in Triton's interpreter."""

from functools import cache

import pytest

from numoe.errors import NumoeError
from numoe_orchestrator.cluster.gpus import find_gpus
from tests.support import builds

KINDS = ("webgpu", "cuda")
_NO_ADAPTER = "WebGPU finds no adapter"


@cache
def _obstacle(kind):
    try:
        find_gpus(kind, 1 << 30)
    except NumoeError as error:
        return str(error)
    return None


def machine_with(kind):
    """Uses a real GPU if there is one. The test skips only if the machine has no Vulkan device at all."""
    obstacle = _obstacle(kind)
    if obstacle is None:
        return builds.HERE
    if kind == "cuda":
        return builds.HERE.with_env(TRITON_INTERPRET="1")
    if _NO_ADAPTER in obstacle:
        pytest.skip(obstacle)
    pytest.fail(obstacle)


def without(folder, *packages):
    """Returns a machine on which importing the packages fails."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    return builds.HERE.with_env(PYTHONPATH=str(folder))
