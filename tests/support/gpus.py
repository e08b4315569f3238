"""GPU backends without a GPU: WebGPU on Mesa's software Vulkan device."""

from functools import cache

import pytest

from numoe.errors import NumoeError
from numoe_orchestrator.gpus import find_gpus
from tests.support import builds

KINDS = ("webgpu",)


@cache
def _obstacle(kind):
    try:
        find_gpus(kind, 1 << 30)
    except NumoeError as error:
        return str(error)
    return None


def machine_with(kind):
    return pytest.skip(_obstacle(kind)) if _obstacle(kind) else builds.HERE
