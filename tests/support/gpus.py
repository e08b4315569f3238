"""GPU backends without a GPU: WebGPU on Mesa's software Vulkan device, and CUDA in Triton's interpreter."""

from functools import cache

import pytest

from numoe.errors import NumoeError
from numoe_orchestrator.cluster.gpus import find_gpus
from tests.support import builds

KINDS = ("webgpu", "cuda")


@cache
def _obstacle(kind):
    try:
        find_gpus(kind, 1 << 30)
    except NumoeError as error:
        return str(error)
    return None


def machine_with(kind):
    """A real GPU is used if there is one."""
    if not _obstacle(kind):
        return builds.HERE
    return builds.HERE.with_env(TRITON_INTERPRET="1") if kind == "cuda" else pytest.skip(_obstacle(kind))


def without(folder, *packages):
    """Importing them fails."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    return builds.HERE.with_env(PYTHONPATH=str(folder))
