"""What holds for any model, machine and policy."""

import random
import re
from dataclasses import replace

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from numoe.errors import InputError
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.latent_attention import LatentAttention
from numoe.plan_proto import plan_from_proto, plan_to_proto
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.deployment_writer import write_deployment
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_worker.executor.plan_checks import check_model_plan
from tests.support.plans import header, machine

any_of = st.sampled_from
IN_EVERY_SHARD = ("_norm.weight", ".attn_q_a.weight", ".attn_kv_a_mqa.weight", "_inp_shexp.weight")

kinds_of_block = any_of(
    [
        {},
        {"shared_width": 512, "dense": {0}, "dense_width": 1280},
        {"dense": range(9), "dense_width": 768},
        {"shared_width": 256, "recurrent": {0, 2}},
        {"shared_width": 256, "has_latent": True},
    ]
)


@st.composite
def profiled_models(draw):
    kv_heads, experts = draw(st.integers(1, 8)), draw(st.integers(1, 24))
    model = header(
        draw(any_of(["F16", "Q4_0", "Q8_0", "Q4_K"])),
        draw(st.booleans()),
        layers=draw(st.integers(1, 9)),
        hidden=256 * draw(st.integers(1, 24)),
        heads=4 * kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_size=draw(any_of([64, 128])),
        experts=experts,
        top_k=draw(st.integers(1, experts)),
        expert_width=256 * draw(st.integers(1, 11)),
        vocabulary=draw(st.integers(1, 200_000)),
        context_length=draw(any_of([100, 4096, 200_000])),
        **draw(kinds_of_block),
    )
    rng = random.Random(draw(st.integers()))
    counts = tuple(tuple(rng.choice([0, 1, 5, 900]) for _ in range(experts)) for _ in range(model.layers))
    return ProfiledModel(model, counts if draw(st.booleans()) else None)


nodes = st.tuples(st.integers(1, 20), any_of([32, 8, 2, 1, 0.3]))
machines = st.builds(machine, st.lists(nodes, min_size=1, max_size=4), st.lists(any_of([24, 4, 2, 0.5]), max_size=3))
names = st.lists(any_of(["cpu0", "CPU", "gpu0", "cpu1", "gpu1"]), min_size=1, max_size=2)
rules = st.fixed_dictionaries(
    {"workers": names}, optional={"layers": any_of(["0", "all", "0-2"]), "experts": any_of(["all", "none", "0", "0-3"])}
)
overrides = any_of(["exps=CPU", r"blk\.0\.=CUDA0", "up_exps=CUDA0", r"^output\.=cpu0", r"blk\.[13]\.attn=CPU"])
placements = st.fixed_dictionaries(
    {},
    optional={
        "gpu_layers": st.integers(0, 11) | st.just("all"),
        "cpu_moe": st.booleans() | st.integers(0, 10),
        "no_host": st.booleans(),
        "offload_rows": st.integers(0, 5000),
        "repack": any_of([True, True, False]),
        "split": any_of(["width", "experts", "layers"]),
        "threads": st.integers(1, 100),
        "expert_cache": any_of([0, "auto", "100MiB"]),
    },
)
pins = st.just({}) | st.fixed_dictionaries(
    {}, optional={"rules": st.lists(rules, max_size=2), "override_tensor": overrides}
)
deployments = st.builds(
    lambda context, rows, placement, pins: Deployment(
        model={"source": "m", "context": context, "step_rows": rows}, placement=placement | pins
    ),
    any_of([None, 1, 5000, 300_000]),
    any_of([2048, 1, 100]),
    placements,
    pins,
)


def assert_tiled(slices, total, granule):
    slices = sorted(filter(None, slices), key=lambda each: each.start)
    assert [0, *(each.stop for each in slices)] == [*(each.start for each in slices), total]
    assert all(each.start % granule == 0 for each in slices)


def parts_of(shards):
    (parts,) = {shard.context.parts for shard in shards}
    return parts


def assert_every_weight_has_one_holder(plan, model, workers):
    """Cuts must fall between the quantisation blocks of the matrix whose inputs they divide."""
    tensors = model.checkpoint.tensors
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(model.layers + 1))
    assert not any(workers[each.worker].is_gpu for each in (plan.stages[0], *plan.shards_of("embeddings", 0)))
    assert {(shard.kind, shard.layer) for shard in plan.shards} == model.all_modules.keys()
    for (kind, layer), module in model.all_modules.items():
        shards = plan.shards_of(kind, layer)
        if kind in ("embeddings", "output"):
            size, granule = model.vocabulary, 32
        elif kind == "attention":
            size, granule, _ = model.division(kind, layer)
        else:
            down = next(name for name in model.module_shapes(kind, layer) if "down" in name)
            size, granule = module.width, max(32, tensors[down].type.block_weights)
        held = [shard for shard in shards if not shard.streamed]
        variants = [[shard for shard in held if shard.context.number == part] for part in range(parts_of(shards))]
        if any(shard.streamed for shard in shards):
            variants.append([shard for shard in shards if workers[shard.worker].is_gpu])
        for variant in variants:
            for slices in zip(*(shard.slices for shard in variant), strict=True):
                assert_tiled(slices, size, granule)


def expected_weight_bytes(plan, model, workers):
    """Every shard of a module holds the whole of a few of its tensors, and so does every worker of a team."""
    tensors = model.checkpoint.tensors
    size = sum(tensor.held_bytes for tensor in tensors.values())
    if "output.weight" not in tensors and workers[plan.stages[-1].worker].is_gpu:
        size += tensors["token_embd.weight"].held_bytes
    for kind, layer in model.all_modules:
        repeated = [name for name in model.module_shapes(kind, layer) if name.endswith(IN_EVERY_SHARD)]
        size += (len(plan.shards_of(kind, layer)) - 1) * sum(tensors[name].held_bytes for name in repeated)
        divided = model.module_shapes(kind, layer).keys() - repeated
        size += (parts_of(plan.shards_of(kind, layer)) - 1) * sum(tensors[name].held_bytes for name in divided)

    for layer, experts in enumerate(plan.cached_experts):
        if experts:
            routed = sum(tensors[name].held_bytes for name in model.module_shapes("experts", layer))
            size += len(experts) * routed // model.experts

    in_shards = {name for kind, layer in model.all_modules for name in model.module_shapes(kind, layer)}
    gpus = {index for index, worker in enumerate(workers) if worker.is_gpu}
    for stage in plan.stages:
        blocks = tuple(f"blk.{layer}." for layer in stage.layers)
        replicated = [name for name in tensors.keys() - in_shards if name.startswith(blocks)]
        size += len(plan.team_of(stage, gpus)[1:]) * sum(tensors[name].held_bytes for name in replicated)
    return size


def bytes_of_experts(shard, model):
    whole = sum(model.checkpoint.tensors[name].held_bytes for name in model.module_shapes("experts", shard.layer))
    return whole * sum(map(len, shard.slices)) / (model.experts * model.module("experts", shard.layer).width)


def expected_page_bytes(plan, model):
    size = 0
    for (kind, layer), module in model.all_modules.items():
        if isinstance(module, LatentAttention):
            size += len(plan.shards_of(kind, layer)) * (512 + 32) * 32 * 2
        elif isinstance(module, GroupedQueryAttention):
            size += parts_of(plan.shards_of(kind, layer)) * module.kv_heads * module.head_size * 32 * 2 * 2
    return size


def assert_within_budgets(result, model, hardware):
    plan, workers = result.plan.models[0], result.plan.workers
    held_bytes = sum(usage.buffers.total() for usage in result.usage)
    if plan.resident_fraction == 1:
        assert held_bytes == expected_weight_bytes(plan, model, workers)
    else:
        on_cpus = [shard for shard in plan.shards if shard.kind == "experts" and not workers[shard.worker].is_gpu]
        on_disk = (1 - plan.resident_fraction) * sum(bytes_of_experts(shard, model) for shard in on_cpus)
        rounding = len(on_cpus)
        assert held_bytes == pytest.approx(expected_weight_bytes(plan, model, workers) - on_disk, abs=rounding)
    assert sum(usage.page for usage in result.usage) == expected_page_bytes(plan, model)
    needs = [(worker, usage.need(plan.pages)) for worker, usage in zip(workers, result.usage, strict=True)]
    for node in hardware.nodes:
        assert sum(need for worker, need in needs if worker.numa_node == node.number) <= node.memory
    assert sum(need for worker, need in needs if not worker.is_gpu) <= hardware.memory
    assert all(need <= hardware.gpus[worker.device].memory for worker, need in needs if worker.is_gpu)


def assert_advice_works(message, deployment, profiled, hardware):
    if match := re.search(r"(-c|-ngl|--n-cpu-moe) (\d+) fits", message):
        key = {"-c": "context", "-ngl": "gpu_layers", "--n-cpu-moe": "cpu_moe"}[match[1]]
        section = "model" if key == "context" else "placement"
        changed = getattr(deployment, section).changed(**{key: int(match[2])})
        make_plan(deployment.changed(**{section: changed}), profiled, hardware)


@settings(max_examples=400)
@given(deployments, profiled_models(), machines)
def test_a_plan_is_whole_and_fits_or_is_clearly_refused(deployment, profiled, hardware):
    try:
        result = make_plan(deployment, profiled, hardware)
    except InputError as error:
        message = str(error)
    else:
        event("planned")
        assert result.plan == make_plan(deployment, replace(profiled), hardware).plan
        check_model_plan(result.plan.models[0], profiled.model, result.plan)
        assert plan_from_proto(plan_to_proto(result.plan)) == result.plan
        assert_every_weight_has_one_holder(result.plan.models[0], profiled.model, result.plan.workers)
        assert_within_budgets(result, profiled.model, hardware)
        assert result.plan.models[0].pages * 32 >= (deployment.model.context or 1)
        return
    assert re.fullmatch(r"The model needs .* too little\. .*(fits|quantisation)\.|(Rule \d|-ot) names .*\.", message)
    assert_advice_works(message, deployment, profiled, hardware)


@given(
    deployments,
    profiled_models(),
    st.builds(machine, st.just([(8, 512)] * 2), st.lists(any_of([24, 4, 2]), max_size=3)),
)
def test_written_settings_give_the_same_plan(tmp_path_factory, deployment, profiled, hardware):
    try:
        result = make_plan(deployment, profiled, hardware)
    except InputError:
        return
    write_deployment(result.settings, path := tmp_path_factory.mktemp("written") / "d.yaml")
    assert make_plan(load_deployment(path), profiled, hardware).plan == result.plan
