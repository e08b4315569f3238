"""The planner's caches of experts, on a GPU and in RAM, and its choice among the GPUs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numoe.errors import InputError
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.planner.speed import CostModel
from tests.orchestrator.planner.test_planner import BIG_GPU, EVERY, SKEWED, SMALL_GPU, estimate
from tests.support.builds import ROOT
from tests.support.plans import GIB, header, layers_on, machine, planned, weights_of

EXPERT_BYTES = 3 * 2048 * 768 * 18 // 32


def cached_of(result):
    return result.plan.models[0].cached_experts


def test_a_small_gpu_gets_a_cache_by_default_and_a_large_one_needs_none():
    result = planned(SMALL_GPU)
    sizes = [len(experts) for experts in cached_of(result)]
    assert layers_on(result, "cpu0", "experts") == layers_on(result, "gpu0", "attention") == EVERY
    assert 32 < min(sizes) <= max(sizes) <= min(sizes) + 1
    assert 7.9 * GIB < result.usage[1].need(result.plan.models[0].pages) <= 8 * GIB
    assert not cached_of(planned(BIG_GPU))
    assert not cached_of(planned(SMALL_GPU, expert_cache=0))


def test_a_cache_takes_the_size_that_it_is_given():
    result = planned(SMALL_GPU, cpu_moe=True, no_host=True, expert_cache="1GiB")
    without = planned(SMALL_GPU, cpu_moe=True, no_host=True)
    count = sum(map(len, cached_of(result)))
    assert count == GIB // EXPERT_BYTES
    assert weights_of(result)["gpu0"] - weights_of(without)["gpu0"] == count * EXPERT_BYTES
    assert weights_of(result)["cpu0"] == weights_of(without)["cpu0"]


def test_a_cache_starts_with_the_most_used_experts_of_a_profile():
    counts = tuple(layer[::-1] for layer in SKEWED)
    first = cached_of(planned(SMALL_GPU, counts=counts, cpu_moe=True, expert_cache="1GiB"))[1]
    assert sorted(first) == list(range(128 - len(first), 128))


def test_a_model_that_is_larger_than_memory_keeps_the_experts_that_fit():
    result = planned(machine([(8, 8)]))
    plan = result.plan.models[0]
    assert plan.buffer == "packed"
    assert 0.3 < plan.resident_fraction < 0.5
    assert 7.5 * GIB < result.usage[0].need(plan.pages) <= 8 * GIB
    assert planned(machine([(8, 32)])).plan.models[0].resident_fraction == 1


def test_a_slow_second_card_does_not_slow_the_example_server():
    hardware = load_hardware(ROOT / "deploy/hardware/two-xeons-two-gpus.yaml")
    assert estimate(planned(hardware)).tg >= estimate(planned(hardware, tensor_split=[1, 0])).tg


flags = st.sampled_from(
    [
        {"tensor_split": [1, 0]},
        {"tensor_split": [0, 1]},
        {"tensor_split": [1, 1]},
        {"gpu_layers": 0},
        {"gpu_layers": 3},
        {"gpu_layers": "all"},
        {"cpu_moe": True},
        {"cpu_moe": 2},
        {"cpu_moe": False},
        {"no_host": True},
        {"no_host": False},
        {"repack": False},
        {"expert_cache": 0},
        {"expert_cache": "auto"},
        {"expert_cache": "512MiB"},
        {"split": "width"},
        {"split": "experts"},
        {"split": "layers"},
    ]
)
models = st.builds(
    header, layers=st.integers(4, 10), experts=st.sampled_from([16, 64]), expert_width=st.sampled_from([768, 4096])
)
nodes = st.lists(st.sampled_from([(4, 128), (32, 128)]), min_size=1, max_size=2)
machines = st.builds(machine, nodes, st.lists(st.sampled_from([3, 8, 24]), min_size=2, max_size=2))


@pytest.mark.slow
@settings(max_examples=40)
@given(models, machines, flags)
def test_no_flag_beats_auto(model, hardware, flag):
    """`auto` keeps an earlier choice unless a later one takes 3% less time, since the cost model is no finer."""

    def seconds(result):
        return CostModel(result.problem, result.plan.models[0]).request_seconds()

    try:
        flagged = planned(hardware, model, **flag)
    except InputError:
        return
    automatic = seconds(planned(hardware, model))
    assert automatic <= seconds(flagged) or seconds(flagged) == pytest.approx(automatic, rel=0.03)
