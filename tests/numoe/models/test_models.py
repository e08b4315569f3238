"""Tiny models against transformers, through a real orchestrator and real workers."""

import numpy as np
import pytest
import torch

import numoe_native
from tests.native.test_kernels import SLOW_ISAS
from tests.support import builds
from tests.support.processes import serving
from tests.support.tiny_families import SETTINGS
from tests.support.tiny_gguf import round_weights, write_gguf
from tests.support.tiny_models import logprobs_of, make_model, random_tokens, scores_of

TOKENS = random_tokens(150)
# Mean distances between log-probabilities. A near tie in a router can make any one token far off.
EXACT = 0.005  # float32 weights, with the KV cache in halves
ROUNDED = 0.08  # activations in int8 or BF16
MISTAKE = 0.2

every_usable_isa = pytest.mark.parametrize(
    "isa",
    [
        pytest.param(isa, marks=pytest.mark.slow if isa in SLOW_ISAS else ())
        for isa in numoe_native.ISAS
        if isa != "neon" or not numoe_native.obstacle(isa)
    ],
)
every_family = pytest.mark.parametrize("family", ["granitemoe", "qwen3moe"])


def distance(scores, model):
    return np.abs(np.array(scores) - scores_of(model, TOKENS)).mean()


def without_a_choice(family, **changes):
    """Every token uses every expert. Rounded activations flip near-tied routers, and the flips would drown all else."""
    counts = (SETTINGS[family].get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    return make_model(family, num_experts_per_tok=next(filter(None, counts)), **changes)


def assert_matches(client, model, allowed):
    assert distance(client.score(TOKENS), model) < allowed
    # Greedy text may part from the reference's only at a near tie, so each token is judged on its own past.
    new = list(client.generate(token_ids=TOKENS[:20], max_tokens=50, temperature=0, ignore_eos=True).token_ids)
    logprobs = logprobs_of(model, TOKENS[:20] + new)[19:-1]
    assert len(new) == 50
    assert (logprobs.max(axis=1) - logprobs[range(50), new]).mean() < allowed / 2


@pytest.mark.parametrize(
    ("family", "form", "workers"),  # Every pair of values meets once.
    [
        ("granitemoe", "safetensors", 1),
        ("granitemoe", "gguf", 2),
        pytest.param("qwen3moe", "safetensors", 2, marks=pytest.mark.slow),
        ("qwen3moe", "gguf", 1),
    ],
)
@every_usable_isa
def test_float_weights(tiny, family, form, workers, isa):
    flags = ("-m", getattr(tiny[family], form), "--quantize", "none", "--isa", isa, "--cpu-workers", workers)
    with serving(*flags, machine=builds.machine_for(isa)) as server:
        assert [worker.isa for worker in server.client.status().workers] == [isa] * workers
        assert_matches(server.client, tiny[family].reference, ROUNDED if isa == "amx" else EXACT)


@pytest.mark.parametrize(("family", "kind", "workers"), [("granitemoe", "Q4_0", 2), ("qwen3moe", "Q8_0", 1)])
@every_usable_isa
def test_quantised_weights(tmp_path, family, kind, workers, isa):
    path = write_gguf(tmp_path / "model.gguf", without_a_choice(family), family, kind)
    with serving("-m", path, "--isa", isa, "--cpu-workers", workers, machine=builds.machine_for(isa)) as server:
        assert_matches(server.client, round_weights(without_a_choice(family), kind), ROUNDED)


@every_family
def test_safetensors_are_quantised_while_loading(tiny, tmp_path, family):
    without_a_choice(family).save_pretrained(tmp_path)
    with serving("-m", tmp_path) as server:
        assert_matches(server.client, round_weights(without_a_choice(family), "Q8_0"), ROUNDED)
        floats = 4 * sum(parameter.numel() for parameter in tiny[family].reference.parameters())
        assert server.client.status().workers[0].memory["packed"] < 0.6 * floats


@every_family
@pytest.mark.parametrize(
    ("split", "workers"),
    [
        pytest.param("width", 3, marks=pytest.mark.slow),
        ("width", 4),
        pytest.param("width", 6, marks=pytest.mark.slow),
        ("experts", 2),
        pytest.param("experts", 4, marks=pytest.mark.slow),
        pytest.param("experts", 6, marks=pytest.mark.slow),
        ("layers", 2),
        pytest.param("layers", 4, marks=pytest.mark.slow),
    ],
)
def test_every_split_gives_the_same_results(tiny, tmp_path, family, split, workers):
    (tmp_path / "d.yaml").write_text(f"model: {tiny[family].gguf}\nplacement: {{split: {split}}}")
    with serving("-f", tmp_path / "d.yaml", "--cpu-workers", workers, "--isa", "portable") as server:
        assert_matches(server.client, tiny[family].reference, EXACT)


@every_family
def test_rules_that_pass_the_rows_back_and_forth(tiny, tmp_path, family):
    rules = (
        "[{layers: 1, experts: 0-2, workers: [cpu0, cpu2]}, {layers: '0,2', workers: cpu1}, {workers: [cpu2, cpu0]}]"
    )
    (tmp_path / "d.yaml").write_text(f"model: {tiny[family].gguf}\nplacement: {{rules: {rules}}}")
    with serving("-f", tmp_path / "d.yaml", "--cpu-workers", 3, "--isa", "portable") as server:
        assert_matches(server.client, tiny[family].reference, EXACT)


@pytest.mark.parametrize(("family", "kind", "workers"), [("granitemoe", "Q4_0", 2), ("qwen3moe", "Q8_0", 1)])
def test_a_mapped_file(tmp_path, family, kind, workers):
    path = write_gguf(tmp_path / "model.gguf", without_a_choice(family), family, kind)
    with serving("-m", path, "--no-repack", "--cpu-workers", workers) as server:
        assert_matches(server.client, round_weights(without_a_choice(family), kind), ROUNDED)
        assert not any(worker.memory["packed"] for worker in server.client.status().workers)
        assert server.metric("numoe_worker_memory_bytes", buffer="mapped") == pytest.approx(
            path.stat().st_size, rel=0.05
        )


@pytest.mark.parametrize("rows", [1, 7])
def test_short_steps(granite, rows):
    with serving("-m", granite.gguf, "-b", rows, "--cpu-workers", 2, "--isa", "portable") as server:
        assert_matches(server.client, granite.reference, EXACT)


def test_routes_that_are_not_normalised_and_sharded_bf16(tmp_path):
    model = make_model("qwen3moe", norm_topk_prob=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with serving("-m", tmp_path, "--quantize", "none", "--isa", "portable") as server:
        assert_matches(server.client, model.float(), EXACT)


def test_a_split_gguf_with_fused_experts_named_by_its_second_shard(granite, tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if "ffn_gate_exps" in name]:
            halves = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)

    options = {"split_max_tensors": 12, "small_first_shard": True}
    write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, edit_tensors=fuse, **options)
    with serving("-m", next(tmp_path.glob("m-00002-of-*")), "--isa", "portable") as server:
        assert_matches(server.client, granite.reference, EXACT)
        assert server.client.detokenize(server.client.tokenize("the experts")) == "the experts"


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granitemoe", {"num_experts_per_tok": 2}),
        ("granitemoe", {"embedding_multiplier": 1.0}),
        ("granitemoe", {"residual_multiplier": 1.0}),
        ("granitemoe", {"attention_multiplier": 0.25}),
        ("granitemoe", {"logits_scaling": 1.0}),
        ("granitemoe", {"rope_theta": 10000.0}),
        ("qwen3moe", {"num_experts_per_tok": 2}),
        ("qwen3moe", {"norm_topk_prob": False}),
        ("qwen3moe", {"rope_theta": 10000.0}),
    ],
    ids=str,
)
def test_the_tolerances_would_catch_a_wrong_setting(tiny, family, change):
    assert distance(scores_of(make_model(family, **change), TOKENS), tiny[family].reference) > MISTAKE


@every_family
def test_the_tolerances_would_catch_the_wrong_rope_pairing(tiny, family):
    model = make_model(family)
    size = model.model.layers[0].self_attn.head_dim
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
            paired = parameter.data.reshape(-1, size // 2, 2, *parameter.shape[1:]).transpose(1, 2)
            parameter.data = paired.reshape(parameter.shape)
    assert distance(scores_of(model, TOKENS), tiny[family].reference) > MISTAKE
