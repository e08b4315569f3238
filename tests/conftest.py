import os

import pytest
from hypothesis import settings

# A developer's own secrets and settings must not reach the servers that the tests start.
for name in list(os.environ):
    if name.startswith("NUMOE_") and name.endswith(("_TOKEN", "_CA", "_CERT", "_KEY")):
        del os.environ[name]
os.environ.pop("NUMOE_ISA", None)
os.environ["NUMOE_CORE_GROUP"] = f"tests-{os.getpid()}"  # Tests that run side by side must not see each other.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("quick")

SLOW_TIMEOUT_SECONDS = 3600


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Slow tests are skipped and not deselected, so that the summary says what did not run, and how to run it."""
    for item in items:
        if item.get_closest_marker("slow") is None:
            continue
        item.add_marker(pytest.mark.timeout(SLOW_TIMEOUT_SECONDS))
        if not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="it is slow; `make test ARGS=--slow` runs it"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Tiny models, by family. The late import keeps torch out of the kernel tests, which run under simulators."""
    from tests.support import tiny_models

    return tiny_models.TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def granite(tiny):
    return tiny["granitemoe"]
