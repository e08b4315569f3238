"""What holds for any model, machine and policy."""

import random
import re
from dataclasses import replace

from hypothesis import event, given, settings
from hypothesis import strategies as st

from numoe.checkpoint.config import Delta, Latent
from numoe.errors import InputError
from numoe.plan_proto import plan_from_proto, plan_to_proto
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.deployment_writer import write_deployment
from numoe_orchestrator.planner import Subject, make_plan
from numoe_worker.executor.plan_checks import check_model
from tests.support.plans import header, machine

any_of = st.sampled_from

kinds_of_block = any_of(
    [
        {},
        {"family": "glm4moe", "shared_width": 512, "dense": frozenset({0}), "dense_width": 1280},
        {"family": "qwen3", "dense": frozenset(range(9)), "dense_width": 768},
        {
            "family": "qwen35moe",
            "shared_width": 256,
            "recurrent": frozenset({0, 2}),
            "delta": Delta(4, 8, 128, 4, True),
        },
        {"family": "deepseek2", "shared_width": 256, "latent": Latent(512, 128, 256)},
    ]
)


@st.composite
def subjects(draw):
    kv_heads, experts = draw(st.integers(1, 8)), draw(st.integers(1, 24))
    checkpoint = header(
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
    counts = tuple(tuple(rng.choice([0, 1, 5, 900]) for _ in range(experts)) for _ in range(checkpoint.config.layers))
    return Subject(checkpoint, counts if draw(st.booleans()) else None)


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


def assert_every_weight_has_one_home(model, checkpoint, workers):
    c = checkpoint.config

    def assert_tiled(parts, total, granule):
        parts = sorted(filter(None, parts), key=lambda part: part.start)
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), total]
        assert all(part.start % granule == 0 for part in parts)

    assert [layer for stage in model.stages for layer in range(stage.first, stage.end)] == list(range(c.layers + 1))
    assert not any(workers[part.worker].is_gpu for part in (model.stages[0], *model.shards_of("embeddings", 0)))
    for kind, layer in (("embeddings", 0), ("output", c.layers)):
        assert_tiled([shard.parts[0] for shard in model.shards_of(kind, layer)], c.vocabulary, 32)
    for layer in range(c.layers):
        heads = [shard.parts[0] for shard in model.shards_of("attention", layer)]
        assert_tiled(heads, c.head_groups(layer), checkpoint.head_granule(layer))
        assert_tiled(
            [shard.parts[0] for shard in model.shards_of("dense", layer)],
            c.unrouted_width(layer),
            256 if checkpoint.tensors["token_embd.weight"].type.name == "Q4_K" else 32,
        )
        if layer in c.dense:
            continue
        shards, granule = model.shards_of("experts", layer), checkpoint.granule(f"blk.{layer}.ffn_down_exps.weight")
        variants = [[shard for shard in shards if not shard.streamed]]
        variants += [[s for s in shards if workers[s.worker].is_gpu]] * any(shard.streamed for shard in shards)
        for variant in variants:
            for parts in zip(*(shard.parts for shard in variant), strict=True):
                assert_tiled(parts, c.expert_width, granule)


def assert_within_budgets(result, checkpoint, hardware):
    model, workers, tensors = result.plan.models[0], result.plan.workers, checkpoint.tensors
    copy = "output.weight" not in tensors and workers[model.stages[-1].worker].is_gpu
    weights = sum(tensor.held_bytes for tensor in tensors.values()) + copy * tensors["token_embd.weight"].held_bytes
    c, held = checkpoint.config, sum(usage.buffers.total() for usage in result.usage)
    repeated = sum(result.problem.subject.groups[s.kind, s.layer].repeated_bytes for s in model.shards)
    assert -repeated <= weights - held <= 2 * len(model.shards)
    latents = sum(shard.kind == "attention" for shard in model.shards) * (512 + 32) * 32 * 2
    halves = len(set(range(c.layers)) - c.recurrent) * c.kv_heads * c.head_size * 32 * 2 * 2
    assert sum(usage.page for usage in result.usage) == (latents if c.latent else halves)
    needs = [(worker, usage.need(model.pages)) for worker, usage in zip(workers, result.usage, strict=True)]
    for node in hardware.nodes:
        assert sum(need for worker, need in needs if worker.numa_node == node.number) <= node.memory
    assert sum(need for worker, need in needs if not worker.is_gpu) <= hardware.memory
    assert all(need <= hardware.gpus[worker.device].memory for worker, need in needs if worker.is_gpu)


def assert_advice_works(message, deployment, subject, hardware):
    if match := re.search(r"(-c|-ngl|--n-cpu-moe) (\d+) fits", message):
        key = {"-c": "context", "-ngl": "gpu_layers", "--n-cpu-moe": "cpu_moe"}[match[1]]
        section = "model" if key == "context" else "placement"
        changed = getattr(deployment, section).changed(**{key: int(match[2])})
        make_plan(deployment.changed(**{section: changed}), subject, hardware)


@settings(max_examples=400)
@given(deployments, subjects(), machines)
def test_a_plan_is_whole_and_fits_or_is_clearly_refused(deployment, subject, hardware):
    try:
        result = make_plan(deployment, subject, hardware)
    except InputError as error:
        message = str(error)
    else:
        event("planned")
        assert result.plan == make_plan(deployment, replace(subject), hardware).plan
        check_model(result.plan.models[0], result.problem.subject.checkpoint, result.plan)
        assert plan_from_proto(plan_to_proto(result.plan)) == result.plan
        assert_every_weight_has_one_home(result.plan.models[0], subject.checkpoint, result.plan.workers)
        assert_within_budgets(result, subject.checkpoint, hardware)
        assert result.plan.models[0].pages * 32 >= (deployment.model.context or 1)
        return
    assert re.fullmatch(r"The model needs .* too little\. .*(fits|quantisation)\.|(Rule \d|-ot) names .*\.", message)
    assert_advice_works(message, deployment, subject, hardware)


@given(deployments, subjects(), st.builds(machine, st.just([(8, 512)] * 2), st.lists(any_of([24, 4, 2]), max_size=3)))
def test_written_settings_give_the_same_plan(tmp_path_factory, deployment, subject, hardware):
    try:
        result = make_plan(deployment, subject, hardware)
    except InputError:
        return
    write_deployment(result.settings, path := tmp_path_factory.mktemp("written") / "d.yaml")
    assert make_plan(load_deployment(path), subject, hardware).plan == result.plan
