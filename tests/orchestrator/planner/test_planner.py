"""The planner on described models and machines: what each setting means."""

import re
from dataclasses import replace

import pytest

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.speed import CostModel
from tests.support.plans import GIB, MIB, QWEN3, header, holders, layers_on, machine, planned, weights_of

BIG_GPU, SMALL_GPU = machine(gpus=[32]), machine(gpus=[8])
TWO_NODES = machine([(16, 64)] * 2)
EVERY = list(range(48))
# Expert e is used in proportion to 1 / (e + 1) ** 1.5 in odd blocks, and evenly in the others.
SKEWED = tuple(tuple(int(1e6 / (e + 1) ** (1.5 * (layer % 2))) for e in range(128)) for layer in range(48))


def experts_on(result, worker, layer):
    (shard,) = (s for s in result.plan.models[0].shards_of("experts", layer) if s.worker == worker and not s.streamed)
    return [expert for expert, part in enumerate(shard.slices) if part]


def estimate(result):
    return CostModel(result.problem, result.plan.models[0]).estimate()


@pytest.mark.parametrize(("cpu_moe", "published"), [("auto", 3351), (True, 111)])
def test_ten_blocks_take_what_llama_cpp_reports(cpu_moe, published):
    eleven, one = (weights_of(planned(BIG_GPU, gpu_layers=n, cpu_moe=cpu_moe))["gpu0"] for n in (11, 1))
    assert (eleven - one) / MIB == pytest.approx(published, rel=0.03)


@pytest.mark.parametrize(("count", "first"), [(0, 48), (1, 48), (11, 38), (48, 1), (49, 0), (999, 0), ("all", 0)])
def test_gpu_layers_are_the_output_layer_and_the_last_blocks(count, first):
    result = planned(BIG_GPU, gpu_layers=count)
    assert layers_on(result, "gpu0", "attention") == layers_on(result, "gpu0", "experts") == EVERY[first:]
    assert holders(result, "output", 48) == ["gpu0" if count else "cpu0"]
    assert holders(result, "embeddings", 0) == ["cpu0"]


@pytest.mark.parametrize(("cpu_moe", "first"), [(True, 48), (False, 0), (0, 0), (1, 1), (12, 12), (99, 48)])
def test_cpu_moe_keeps_the_first_blocks_experts_but_not_their_routers(cpu_moe, first):
    result = planned(BIG_GPU, cpu_moe=cpu_moe)
    assert layers_on(result, "cpu0", "experts") == EVERY[:first]
    assert [(stage.worker, stage.end) for stage in result.plan.models[0].stages] == [(0, 0), (1, 49)]


def test_auto_places_attention_first_and_then_fills_the_gpu_with_experts():
    result = planned(SMALL_GPU, expert_cache=0)
    first = result.settings.placement.cpu_moe
    assert layers_on(result, "gpu0", "attention") == EVERY
    assert layers_on(result, "gpu0", "experts") == EVERY[first:]
    with pytest.raises(InputError, match=f"--n-cpu-moe {first} fits"):
        planned(SMALL_GPU, gpu_layers="all", cpu_moe=first - 1, no_host=result.settings.placement.no_host)
    assert layers_on(planned(BIG_GPU), "cpu0", "experts") == []


def test_auto_shrinks_a_default_context_before_blocks_leave_the_gpu():
    roomy, tight = (planned(machine(gpus=[size]), context=None, no_host=True) for size in (3, 1.4))
    assert layers_on(roomy, "gpu0", "attention") == EVERY
    assert 4096 < roomy.settings.model.context < 40960
    assert 0 < len(layers_on(tight, "gpu0", "attention")) < 48
    assert tight.settings.model.context >= 4096


def test_unequal_gpus_are_equally_full():
    result = planned(machine(gpus=[24, 8]), gpu_layers="all")
    assert weights_of(result)["gpu0"] / weights_of(result)["gpu1"] == pytest.approx(3, rel=0.15)
    assert len(result.plan.models[0].stages) == 3


def test_tensor_split_has_llama_cpps_rounding():
    result = planned(machine(gpus=[32, 32]), gpu_layers=10, tensor_split="3,1")
    assert (layers_on(result, "gpu0", "attention"), layers_on(result, "gpu1", "attention")) == (EVERY[39:47], [47])
    with pytest.raises(InputError, match="2 proportions, for 1 GPU"):
        planned(BIG_GPU, tensor_split="3,1")


def test_workers_on_one_gpu_divide_its_memory():
    workers = [{"kind": "cuda", "device": 0, "memory": "8GiB"}, {"kind": "cuda", "device": 0}]
    assert [gpu.memory for gpu in planned(BIG_GPU, workers=workers).problem.workers.gpus.values()] == [
        8 * GIB,
        24 * GIB,
    ]
    with pytest.raises(InputError, match=r"'gpu1' asks for cuda device 1\. There is only 0"):
        planned(BIG_GPU, workers=[{"kind": "cuda"}] * 2)


def test_override_tensor_is_cpu_moe_and_its_first_match_wins():
    usual = planned(BIG_GPU, gpu_layers=99, override_tensor=".ffn_.*_exps.=CPU")
    assert usual.plan == planned(BIG_GPU, gpu_layers=99, cpu_moe=True).plan
    result = planned(
        BIG_GPU, gpu_layers=1, override_tensor=r"blk\.[0-3]{1,1}\.ffn_.*exps=CUDA0,exps=cpu0,blk\.7\.=gpu0"
    )
    assert (layers_on(result, "gpu0", "experts"), layers_on(result, "gpu0", "attention")) == ([0, 1, 2, 3], [7])
    assert result.notices == ()


def test_override_tensor_for_a_part_of_a_sublayer():
    result = planned(BIG_GPU, gpu_layers=99, override_tensor="ffn_(up|down)_exps=CPU,attn_k=CPU,nothing=CPU")
    assert len(experts_on(result, 0, 5)) == round(128 * 2 / 3)
    assert layers_on(result, "gpu0", "attention") == EVERY
    assert [re.search("nothing|blk.0.attn_k", notice)[0] for notice in result.notices] == ["nothing", "blk.0.attn_k"]


def test_rules():
    rules = [
        {"layers": "0-3", "experts": "all", "workers": ["gpu0"]},
        {"layers": "2-5", "experts": "0-9", "workers": ["cpu1"]},
        {"layers": 9, "workers": "gpu0"},
        {"layers": 10, "experts": "none", "workers": "gpu0"},
    ]
    result = planned(machine([(16, 64)] * 2, [32]), gpu_layers=0, rules=rules)
    assert (layers_on(result, "gpu0", "experts"), layers_on(result, "gpu0", "attention")) == ([0, 1, 2, 3, 9], [9, 10])
    assert experts_on(result, 0, 4) == list(range(10, 128))


@pytest.mark.parametrize(
    ("placement", "cause"),
    [
        ({"rules": [{"workers": ["gpu7"]}]}, r"Rule 1 names 'gpu7'.* It has CPU, CUDA0, cpu0, gpu0"),
        ({"rules": [{"layers": "40-48", "workers": ["gpu0"]}]}, "layer 48, but the model has 48"),
        ({"rules": [{"experts": 128, "workers": ["gpu0"]}]}, "expert 128"),
        ({"override_tensor": "exps=CUDA1"}, "-ot names 'CUDA1'"),
    ],
)
def test_a_name_or_number_that_does_not_exist(placement, cause):
    with pytest.raises(InputError, match=cause):
        planned(BIG_GPU, **placement)


def test_buffers():
    def buffers(hardware, **placement):
        return [set(+usage.buffers) for usage in planned(hardware, cpu_moe=True, **placement).usage]

    assert buffers(BIG_GPU, no_host=True) == [{"packed"}, {"device"}]
    assert buffers(BIG_GPU, no_host=False) == [{"host"}, {"device"}]
    assert buffers(BIG_GPU, repack=False) == [{"mapped"}, {"device"}]
    assert buffers(machine(), no_host=False) == [{"packed"}]


def test_no_host_auto_streams_beside_a_weak_cpu_and_packs_on_amx():
    xeons = machine([(32, 128)] * 2, [32])
    xeons = replace(xeons, nodes=tuple(replace(node, isa="amx") for node in xeons.nodes))
    assert planned(xeons, cpu_moe=True).plan.models[0].buffer == "packed"
    weak = planned(machine([(4, 64)], [32]), cpu_moe=True).plan.models[0]
    assert weak.buffer == "host"
    assert 32 <= weak.offload_rows <= 512


def test_a_second_socket_nearly_doubles_the_estimate_unless_it_takes_whole_layers():
    one = estimate(planned(machine([(16, 64)])))
    two, layers = (estimate(planned(TWO_NODES, split=split)) for split in ("auto", "layers"))
    assert planned(TWO_NODES).settings.placement.split == "width"
    assert min(two.tg / one.tg, two.pp / one.pp) > 1.6
    assert layers.tg == pytest.approx(one.tg, rel=0.01)


@pytest.mark.parametrize("split", ["width", "experts", "layers"])
def test_a_small_node_gets_only_what_it_can_hold(split):
    weights = weights_of(planned(machine([(16, 64), (16, 4)]), split=split))
    assert 2.5 * GIB < weights["cpu1"] < 4 * GIB


def test_a_workers_own_budget():
    assert weights_of(planned(TWO_NODES, workers=[{"memory": "3GiB"}, {}]))["cpu0"] < 3 * GIB


def test_a_profile_puts_the_most_used_experts_on_the_gpu():
    hot = planned(SMALL_GPU, counts=SKEWED, no_host=True, expert_cache=0)
    plain = planned(SMALL_GPU, no_host=True, expert_cache=0)
    chosen = experts_on(hot, 1, 1)
    assert chosen == list(range(len(chosen)))
    assert 5 < len(chosen) < 64
    assert estimate(hot).tg > 1.2 * CostModel(hot.problem, plain.plan.models[0]).estimate().tg
    assert layers_on(planned(SMALL_GPU, counts=SKEWED, cpu_moe=True), "gpu0", "experts") == []


@pytest.mark.parametrize("split", ["width", "experts"])
def test_a_profile_evens_the_load_among_cpu_workers(split):
    counts = ((100, 1) * 64,) * 48

    def first_workers_part(result):
        loads = [
            sum(n * len(p) for n, p in zip(counts[0], s.slices, strict=True))
            for s in result.plan.models[0].shards_of("experts", 0)
        ]
        return loads[0] / sum(loads)

    assert first_workers_part(planned(TWO_NODES, header("Q4_K"), split=split)) > 0.6
    assert first_workers_part(planned(TWO_NODES, header("Q4_K"), counts=counts, split=split)) == pytest.approx(
        0.5, abs=0.01
    )


@pytest.mark.parametrize(
    ("hardware", "options", "cause"),
    [
        (
            SMALL_GPU,
            {"gpu_layers": 99},
            r"on GPU worker 'gpu0', which has 8\.00 GiB: \d\.\d\d GiB too little\. --n-cpu-moe \d+ fits",
        ),
        (machine(gpus=[2]), {"gpu_layers": 99, "cpu_moe": True, "context": 40960}, r"-c \d+ fits"),
        (machine(gpus=[1]), {"gpu_layers": 99, "cpu_moe": True}, r"-ngl \d+ fits"),
        (machine([(8, 18)], is_wsl=True), {"context": 40960}, r"on this machine.*-c \d+ fits.*\.wslconfig"),
        (machine([(8, 8)]), {"model": header(dense=range(48), dense_width=98304)}, "--no-repack"),
        (machine([(8, 0.1)]), {}, "No one setting"),
        (machine([(8, 1), (8, 64)]), {"workers": [{"numa_node": 0}]}, "on NUMA node 0"),
    ],
)
def test_a_refusal_gives_the_shortfall_and_what_fits(hardware, options, cause):
    with pytest.raises(InputError, match=cause):
        planned(hardware, **options)


def test_the_context_that_is_offered_is_the_one_that_a_default_shrinks_to():
    with pytest.raises(InputError, match=f"-c {planned(machine([(8, 18)]), context=None).settings.model.context} fits"):
        planned(machine([(8, 18)]), context=40960)


def test_a_draft_has_its_own_placement_and_takes_room_from_the_model():
    keys = {"model": {"source": "m", "context": 4096}, "placement": {"no_host": True, "expert_cache": 0}}
    deployment = Deployment(**keys, draft={"model": "d", "placement": {"cpu_moe": 2, "no_host": True}})
    result = make_plan(deployment, ProfiledModel(QWEN3), SMALL_GPU, ProfiledModel(header(layers=6)))
    assert [shard.worker for shard in result.plan.models[1].shards if shard.kind == "experts"] == [0, 0, 1, 1, 1, 1]
    alone = planned(SMALL_GPU, no_host=True, expert_cache=0)
    assert result.settings.placement.cpu_moe > alone.settings.placement.cpu_moe + 4
    assert result.usage[1].need(result.plan.models[0].pages) <= 8 * GIB


def test_a_pattern_that_backtracks_without_end_is_refused():
    with pytest.raises(InputError, match="cannot be matched in 3 s"):
        planned(machine(), override_tensor=r"(.|.|.)*(.)\2\2\2=CPU")


@pytest.mark.parametrize(("nodes", "parts"), [(2, 1), (4, 1), (6, 1), (8, 2), (9, 2), (12, 3)])
def test_nodes_that_outnumber_the_four_kv_heads_divide_the_context(nodes, parts):
    shards = planned(machine([(8, 64)] * nodes), split="width").plan.models[0].shards_of("attention", 5)
    assert {shard.context.parts for shard in shards} == {parts}
    assert sum(shard.size for shard in shards) == 4 * parts
    assert len({shard.worker for shard in shards}) == len(shards)


def test_a_context_is_not_divided_at_the_cost_of_its_length():
    model_plan = planned(machine([(8, 5)] * 8), context=131072, split="width").plan.models[0]
    assert model_plan.pages * 32 == 131072
    assert {shard.context.parts for shard in model_plan.shards} == {1}
