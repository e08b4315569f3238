import os

import pytest
from hypothesis import settings

for name in [
    name for name in os.environ if name.startswith("NUMOE_") and name.endswith(("_TOKEN", "_CA", "_CERT", "_KEY"))
]:
    del os.environ[name]
os.environ.pop("NUMOE_ISA", None)
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """By family. Importing this late keeps torch out of the kernel tests, which run under simulators."""
    from tests.support import tiny_models

    folder = tmp_path_factory.mktemp("models")
    return {family: tiny_models.save(family, folder) for family in tiny_models.SETTINGS}


@pytest.fixture(scope="session")
def granite(tiny):
    return tiny["granitemoe"]
