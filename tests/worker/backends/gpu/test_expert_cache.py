"""A GPU's cache of experts: its policy, and a service whose experts come and go."""

import numpy as np
import pytest

from numoe_worker.backends.gpu.cache_policy import CachePolicy, Swap
from tests.support.gpus import machine_with
from tests.support.processes import serving
from tests.worker.backends.gpu.test_gpu import SMALL, assert_matches

ALL = np.ones((1, 4), bool)
FIRST_TWO = np.array([[True, True, False, False]])


def after(policy, routed_rows, steps):
    for _ in range(steps):
        policy.note(np.array([routed_rows], np.uint32))
    return policy.swaps(FIRST_TWO)


def test_an_expert_in_steady_use_replaces_the_least_used():
    assert after(CachePolicy(ALL, top_k=2), [1, 0, 0, 1], steps=20) == [Swap(0, newcomer=3, leaver=1)]


def test_one_use_is_not_worth_a_copy():
    assert after(CachePolicy(ALL, top_k=2), [1, 0, 0, 1], steps=1) == []


def test_a_prompt_counts_as_its_rows_do():
    assert after(CachePolicy(ALL, top_k=2), [0, 100, 100, 0], steps=1) == [Swap(0, newcomer=2, leaver=0)]


def test_an_expert_that_the_gpu_has_for_good_is_not_copied():
    is_cacheable = np.array([[True, True, True, False]])
    assert after(CachePolicy(is_cacheable, top_k=2), [1, 0, 0, 1], steps=20) == []


@pytest.mark.parametrize(
    ("kind", "family", "flags"),
    [
        ("webgpu", "granitemoe", "--no-host --cpu-workers 2"),
        pytest.param("webgpu", "granitemoe", "--host-buffers --offload-rows 40", marks=pytest.mark.slow),
        pytest.param("webgpu", "gpt-oss", "--no-host", marks=pytest.mark.slow),
        pytest.param("webgpu", "qwen3moe", "--no-host --cpu-workers 2 --split experts", marks=pytest.mark.slow),
        pytest.param("cuda", "granitemoe", "--no-host", marks=pytest.mark.slow),
        pytest.param("cuda", "gpt-oss", "--host-buffers --offload-rows 40", marks=pytest.mark.slow),
    ],
)
def test_results_stay_right_while_experts_come_and_go(tiny, kind, family, flags):
    flags = ("-m", tiny[family].gguf, "--gpu", kind, *SMALL, "--cpu-moe", "--expert-cache", "1MiB", *flags.split())
    with serving(*flags, machine=machine_with(kind)) as server:
        assert 0 < server.client.status().placement.layers[0].cached_experts < 7
        for token in (5, 90):
            # One token, repeated, goes to the same few experts.
            server.client.generate(token_ids=[token] * 30, max_tokens=3, ignore_eos=True)
            assert_matches(server.client, tiny[family].reference)
        assert server.metric("numoe_gpu_moved_bytes_total", what="experts") > 0
        hits = server.metric("numoe_expert_cache_hits_total")
        assert 0 < hits < server.metric("numoe_expert_cache_queries_total")
