"""Each model family, against transformers and against llama.cpp."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from numoe.models.reading import open_model
from tests.numoe.models.test_models import EXACT, ROUNDED, TOKENS, assert_matches, distance, without_a_choice
from tests.orchestrator.engine.test_batching import ENDLESS
from tests.orchestrator.engine.test_batching import distance as reply_distance
from tests.support import builds, plans
from tests.support.gpus import machine_with
from tests.support.llama_cpp import run_llama
from tests.support.processes import serving
from tests.support.tiny_families import FAMILIES, PUBLISHED
from tests.support.tiny_gguf import round_weights, write_gguf
from tests.support.tiny_models import logprobs_of, make_model, random_tokens, scores_of
from tests.worker.backends.gpu.test_gpu import assert_matches as assert_matches_briefly

OTHERS = [family for family in FAMILIES if family not in ("granitemoe", "qwen3moe")]  # Those two are everywhere else.
VECTORS = ("--isa", "portable")  # Tiles round to BF16.

LLAMA_SCORES = """
import numpy as np
result = {}
for family, path in job["files"].items():
    model = llama_cpp.Llama(path, n_ctx=256, logits_all=True, verbose=False, n_threads=1)
    model.eval(job["tokens"][:100])
    for token in job["tokens"][100:]:
        model.eval([token])
    logprobs = model.logits_to_logprobs(model.scores[: len(job["tokens"])])
    result[family] = logprobs[np.arange(len(job["tokens"]) - 1), job["tokens"][1:]].tolist()
"""


@pytest.mark.parametrize("family", OTHERS)
@pytest.mark.parametrize(("form", "workers"), [pytest.param("safetensors", 1, marks=pytest.mark.slow), ("gguf", 2)])
def test_on_cpu_workers(tiny, family, form, workers):
    flags = ("--quantize", "none", "--cpu-workers", workers, "--split", "width", *VECTORS)
    with serving("-m", getattr(tiny[family], form), *flags) as server:
        assert_matches(server.client, tiny[family].reference, EXACT)


@pytest.mark.parametrize(("family", "workers"), [("deepseek-v3", 4), ("qwen3next", 6), ("gpt-oss", 6)])
@pytest.mark.slow
def test_on_more_nodes_than_kv_heads(tiny, family, workers):
    with serving("-m", tiny[family].gguf, "--cpu-workers", workers, "--split", "width", *VECTORS) as server:
        assert_matches(server.client, tiny[family].reference, EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
@pytest.mark.parametrize("kind", ["webgpu", "cuda"])
def test_with_a_gpu_worker(tiny, family, kind):
    """The first two blocks' experts are streamed for the prompt, and stay with the CPU for its tokens."""
    flags = ("--gpu", kind, "-c", 128, "--n-cpu-moe", 2, "--host-buffers", "--offload-rows", 40, *VECTORS)
    with serving("-m", tiny[family].gguf, *flags, machine=machine_with(kind)) as server:
        assert_matches_briefly(server.client, tiny[family].reference)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in ("deepseek-v3", "qwen3next") else name
        for name in PUBLISHED
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_at_the_published_sizes_of_heads_and_routing(tmp_path, kind, family):
    model = make_model(family, **PUBLISHED[family])
    path = write_gguf(tmp_path / "m.gguf", model, family)
    if kind == "cpu":
        with serving("-m", path, "--cpu-workers", 2, *VECTORS) as server:
            assert_matches(server.client, model, EXACT)
    else:
        with serving("-m", path, "--gpu", kind, "-ngl", 99, "-c", 128, machine=machine_with(kind)) as server:
            assert_matches_briefly(server.client, model)


def test_minimaxs_published_folders_give_only_the_rotated_size(tiny, tmp_path):
    folder = shutil.copytree(tiny["minimax-m2"].safetensors, tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    (folder / "config.json").write_text(json.dumps(config))
    with serving("-m", folder, "--quantize", "none", *VECTORS) as server:
        assert_matches(server.client, tiny["minimax-m2"].reference, EXACT)


def test_llama_cpp_reads_the_same_files_alike(tiny):
    theirs = run_llama(LLAMA_SCORES, {"files": {name: str(tiny[name].gguf) for name in FAMILIES}, "tokens": TOKENS})
    distances = {}
    for family in FAMILIES:
        with serving("-m", tiny[family].gguf, *VECTORS) as server:
            distances[family] = np.abs(np.array(server.client.score(TOKENS)) - theirs[family]).mean()
    assert max(distances.values()) < 2 * EXACT, distances  # Both have rounded their KV caches.


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(
            (family, {"rope_parameters": {"rope_type": "default", "rope_theta": 200.0}})
            for family in ("llama", "qwen3")
        ),
        ("gpt-oss", {"sliding_window": 22}),
        ("gpt-oss", {"swiglu_limit": 99.0}),
        ("deepseek-v3", {"n_group": 1, "topk_group": 1}),
        ("deepseek-v2", {"routed_scaling_factor": 1.0}),
        ("qwen2moe", {"norm_topk_prob": True}),
    ],
    ids=str,
)
def test_the_tolerance_would_catch_a_wrong_setting(tiny, family, change):
    assert distance(scores_of(make_model(family, **change), TOKENS), tiny[family].reference) > 5 * EXACT


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_gpt_oss_does_not_round_its_ramp(tmp_path, form):
    model = make_model("gpt-oss", head_dim=64, rope_parameters=None, max_position_embeddings=131072)  # the real one's
    model.save_pretrained(tmp_path)
    rope = (
        open_model(write_gguf(tmp_path / "m.gguf", model, "gpt-oss") if form == "gguf" else tmp_path)
        .module("attention", 0)
        .rope
    )
    np.testing.assert_allclose(rope.frequencies, model.model.rotary_emb.inv_freq, rtol=1e-5)
    assert rope.magnitude == pytest.approx(model.model.rotary_emb.attention_scaling)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 40}),
        ("deepseek-v2", {"topk_method": "group_limited_greedy", "n_routed_experts": 12, "n_group": 4, "topk_group": 2}),
        ("glm4moe", {"use_qk_norm": False}),
    ],
    ids=["Mistral's window", "V2's groups", "GLM-4.5-Air"],
)
def test_other_members_of_a_family(tmp_path, family, changes):
    (model := make_model(family, **changes)).save_pretrained(tmp_path, max_shard_size="200KB")
    with serving("-m", tmp_path, "--quantize", "none", "--cpu-workers", 2, *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


@pytest.mark.parametrize("family", ["deepseek-v2", "gpt-oss", "qwen3next"])
@pytest.mark.slow
def test_a_quantised_file_that_is_mapped(tmp_path, family):
    """Those of its tensors that have to be rearranged are packed."""
    path = write_gguf(tmp_path / "m.gguf", without_a_choice(family), family, "Q8_0")
    with serving("-m", path, "--no-repack", "--cpu-workers", 2) as server:
        assert_matches(server.client, without_a_choice(family), 1.5 * ROUNDED)


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v2"])
def test_quantised_caches(tiny, family):
    """Q4_0's steps are 16 times Q8_0's, and so should its error be. A random model has no slack for it."""

    def with_cache(kind):
        with serving("-m", tiny[family].gguf, "-c", 256, "-ctk", kind, "-ctv", kind, *VECTORS) as server:
            (worker,) = server.client.status().workers
            return distance(server.client.score(TOKENS), tiny[family].reference), worker.memory["context"]

    (fine, large), (coarse, small) = with_cache("q8_0"), with_cache("q4_0")
    blocks = 3 * 256 * {"qwen3": 2 * 2, "deepseek-v2": 5}[family]
    assert EXACT / 2 < fine < ROUNDED / 2
    assert 4 * fine < coarse < 24 * fine
    assert (large, small) == (34 * blocks, 18 * blocks)


def resave(model, folder, edit, **settings):
    model.save_pretrained(folder)
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def test_fp8_safetensors_with_a_block_that_predicts_later_tokens(tmp_path):
    def encode(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            scales = 2.0 ** torch.randint(-9, -6, (-(-len(tensors[name]) // 32), -(-tensors[name].shape[1] // 48)))
            spread = scales.repeat_interleave(32, 0).repeat_interleave(48, 1)[
                : len(tensors[name]), : tensors[name].shape[1]
            ]
            tensors[name], tensors[f"{name}_scale_inv"] = (
                (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn),
                scales,
            )
            decoded[name] = tensors[name].float() * spread
        tensors["model.layers.3.eh_proj.weight"] = torch.zeros(4, 4)

    torch.manual_seed(0)
    model, decoded = make_model("deepseek-v3"), {}
    resave(model, tmp_path / "fp8", encode, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 48]})
    resave(model, tmp_path / "plain", lambda tensors: tensors.update(decoded))
    with serving("-m", tmp_path / "fp8", "--quantize", "none", "--cpu-workers", 2, *VECTORS) as server:
        assert_matches(server.client, type(model).from_pretrained(tmp_path / "plain"), EXACT)
    assert "Skipping 1 tensors" in server.log


def test_kimi_k2_is_deepseek_v3_without_groups(tmp_path):
    resave(model := make_model("deepseek-v3", n_group=1, topk_group=1), tmp_path, lambda _: None, model_type="kimi_k2")
    with serving("-m", tmp_path, "--quantize", "none", *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


def test_glm_flash_is_deepseek_v3_by_another_name(tmp_path):
    (model := make_model("deepseek-v3", "glm4_moe_lite")).save_pretrained(tmp_path)
    assert type(model).__name__ == "Glm4MoeLiteForCausalLM"
    with serving("-m", tmp_path, "--quantize", "none", *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


@pytest.mark.parametrize(
    ("family", "scoring"), [("deepseek-v2", "SOFTMAX"), ("deepseek-v3", "SIGMOID"), ("glm4moe", "SIGMOID")]
)
def test_a_file_that_does_not_name_its_gating(tmp_path, family, scoring):
    def forget(out):
        out.kv_data[0].pop(f"{FAMILIES[family][1]}.expert_gating_func", None)

    path = write_gguf(tmp_path / "m.gguf", make_model(family), family, edit_keys=forget)
    assert open_model(path).blocks[-1][1].branch.router.routing.scoring.name == scoring


def test_mxfp4_safetensors(tmp_path):
    def encode(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            weights = tensors.pop(name).transpose(1, 2).contiguous().numpy()
            blocks = gguf.quantize(weights, gguf.GGMLQuantizationType.MXFP4).reshape(*weights.shape[:2], -1, 17)
            codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
            tensors[f"{name}_blocks"] = torch.tensor(codes[..., ::2] | codes[..., 1::2] << 4)
            tensors[f"{name}_scales"] = torch.tensor(blocks[..., 0].copy())
            rounded = gguf.dequantize(blocks.reshape(*weights.shape[:2], -1), gguf.GGMLQuantizationType.MXFP4)
            model.get_parameter(name).data = torch.tensor(rounded).transpose(1, 2).contiguous()

    resave(model := without_a_choice("gpt-oss"), tmp_path, encode, quantization_config={"quant_method": "mxfp4"})
    assert open_model(tmp_path, "q8_0").checkpoint.tensors["blk.0.ffn_up_exps.weight"].held_as.name == "MXFP4"
    with serving("-m", tmp_path, "--quantize", "none", "--cpu-workers", 2) as server:
        assert_matches(server.client, model, ROUNDED)


def test_a_language_model_beside_a_vision_tower(tiny, tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors |= {"model.visual.patch_embed.weight": torch.zeros(2, 3, 2, 2, 2), "mtp.fc.weight": torch.zeros(2, 2)}

    resave(model := tiny["qwen35moe"].reference, tmp_path, nest)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    with serving("-m", tmp_path, "--quantize", "none", "--cpu-workers", 2, *VECTORS) as server:
        assert_matches(server.client, model, EXACT)
    assert server.log.count("Skipping 2 tensors") == 1


@pytest.mark.parametrize(
    ("flags", "new"),
    [("--cpu-workers 2 -md DRAFT", 60), pytest.param("--gpu webgpu --cpu-moe", 24, marks=pytest.mark.slow)],
)
def test_recurrent_states_in_batches_from_snapshots_with_drafts_and_computed_again(tmp_path, flags, new):
    def ask(prompt, **options):
        reply = server.client.generate(token_ids=prompt, max_tokens=new, seed=len(prompt), **ENDLESS, **options)
        assert reply_distance(model, prompt, reply) < EXACT
        return reply.usage.cached_tokens

    shared, few = random_tokens(70), dict.fromkeys((5, 6), 20)  # With two tokens to choose from, a text repeats itself.
    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice("qwen35moe"), "qwen35moe")
    draft = write_gguf(tmp_path / "draft.gguf", round_weights(without_a_choice("qwen35moe"), "Q4_0"), "qwen35moe")
    flags = ("-c", 256, "--draft-min", 3, *VECTORS, *flags.replace("DRAFT", str(draft)).split())
    with serving("-m", path, *flags, machine=machine_with("webgpu")) as server, ThreadPoolExecutor(4) as pool:
        prompts = [shared + random_tokens(40 + seed, seed + 1) for seed in range(6)]
        assert [ask(prompts[0]), ask(prompts[0] + [7] * 9), ask(prompts[1])] == [0, 96, 0]
        answers = [pool.submit(ask, prompt, logit_bias=few if len(prompt) % 2 else {}) for prompt in prompts[2:]]
        assert [answer.result() for answer in answers] == [64] * 4
        totals = [server.metric(f"numoe_spec_decode_num_{name}_tokens_total") for name in ("accepted", "draft")]
        assert 0 < totals[0] < totals[1]
        assert server.metric("numoe_num_preemptions_total") > 0


@pytest.mark.parametrize(
    ("family", "workers", "isa"),
    [
        ("qwen3next", 4, "portable"),
        ("gpt-oss", 6, "portable"),
        pytest.param("qwen3moe", 5, "amx", marks=pytest.mark.slow),
    ],
)
def test_workers_that_share_a_kv_head_divide_its_context(tmp_path, family, workers, isa):
    """The context has three partitions."""
    model = make_model(family, num_key_value_heads=2, max_position_embeddings=8 * 201)
    path = write_gguf(tmp_path / "model.gguf", model, family)
    plan = plans.planned(plans.machine([(1, 8)] * workers), open_model(path), context=1600, split="width").plan
    assert max(shard.context.parts for shard in plan.models[0].shards) > 1
    tokens = random_tokens(1300)
    flags = ("--cpu-workers", workers, "--split", "width", "--isa", isa)
    with serving("-m", path, *flags, machine=builds.machine_for(isa)) as server:
        scores = server.client.score(tokens)
        new = list(server.client.generate(token_ids=tokens, max_tokens=8, temperature=0, ignore_eos=True).token_ids)
    allowed = ROUNDED if isa == "amx" else EXACT
    assert np.abs(np.array(scores) - scores_of(model, tokens)).mean() < allowed
    logprobs = logprobs_of(model, tokens + new)[len(tokens) - 1 : -1]
    assert (logprobs.max(axis=1) - logprobs[range(8), new]).mean() < allowed
