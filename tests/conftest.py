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


# Left out of `make test`, which must end within 20 minutes on two slow cores, with its set-up.
SLOW = (
    "test_every_kernel_under_asan_and_ubsan",
    "test_the_pool_and_the_hand_offs_under_tsan",
    "test_every_kernel[avx512]",
    "test_every_kernel[avx-vnni]",
    "in_any_company[avx512]",
    "in_any_company[avx-vnni]",
    "in_any_company[sse4]",
    "test_every_type_under_qemu[aarch64",
    "test_hardware_check.py",
    "test_ray.py",
    "test_a_sweep",
    "test_the_wheel_runs",
    "test_a_draft_has_its_own_placement",
    "test_every_kernel[sse4]",
    "heads_and_routing[cpu-deepseek",
    "heads_and_routing[cpu-qwen3next",
    # Simulated GPUs take most of the time. Each backend keeps a test of its kernels, and a whole model.
    "test_every_kernel_compiles_for_real_cards",
    "test_doctor_checks_every_kernel[cuda",
    "test_kernels_around_their_edges[webgpu",
    "test_with_a_gpu_worker",
    "test_two_gpu_workers",
    "test_safetensors_are_quantised_on_their_way",
    "heads_and_routing[webgpu",
    "moves_only_rows[cuda",
    "turns_amx_off[--host-buffers",
    "computed_again[--gpu",
    "[a GPU here]",
    "-ngl 1 --no-repack",
    "-ot up_exps",
    "[webgpu-qwen3moe",
    "[webgpu-granitemoe--ngl 2",
    "[cuda-granitemoe",
    "[cuda-qwen3moe--ngl",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slowest tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(words in item.nodeid for words in SLOW):
            item.add_marker(pytest.mark.timeout(3600))
            if not config.getoption("slow"):
                item.add_marker(pytest.mark.skip(reason="it is slow; `make test ARGS=--slow` runs it"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """By family. Importing this late keeps torch out of the kernel tests, which run under simulators."""
    from tests.support import tiny_models

    return tiny_models.TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def granite(tiny):
    return tiny["granitemoe"]
