"""Gemma 4, against transformers and against llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from numoe.errors import InputError
from numoe.models.reading import open_model
from tests.numoe.models.test_families import LLAMA_SCORES, VECTORS
from tests.numoe.models.test_models import EXACT, ROUNDED, TOKENS, assert_matches, distance
from tests.support.gpus import machine_with
from tests.support.llama_cpp import run_llama
from tests.support.processes import serving
from tests.support.tiny_gguf import add_tokenizer
from tests.support.tiny_models import scores_of
from tests.support.tiny_tokenizer import VOCABULARY
from tests.worker.backends.gpu.test_gpu import assert_matches as assert_matches_briefly

HEAD = 32
FULL_HEAD = 64
SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 21,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": HEAD,
    "num_global_key_value_heads": 2,
    "global_head_dim": FULL_HEAD,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
    "final_logit_softcapping": 3.0,
    "max_position_embeddings": 8192,
}


def make_model(**changes):
    config = transformers.AutoConfig.for_model("gemma4_text", **SETTINGS | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        values = 1 + noise / 4 if noise.ndim == 1 else noise * noise.shape[-1] ** -0.5
        # Attention has no scale of its own, so its norms keep the scores moderate, as trained ones do.
        tensor.copy_(values / 2 if name.endswith(("q_norm.weight", "k_norm.weight")) else values)
    return model.eval()


def write_gguf(path, model, architecture="gemma4", logit_limit=SETTINGS["final_logit_softcapping"], add_more=None):
    out = gguf.GGUFWriter(path, architecture)
    slides = [kind == "sliding_attention" for kind in model.config.layer_types]
    out.add_block_count(len(slides))
    out.add_context_length(SETTINGS["max_position_embeddings"])
    out.add_embedding_length(SETTINGS["hidden_size"])
    out.add_embedding_length_per_layer_input(0)
    out.add_feed_forward_length(SETTINGS["intermediate_size"])
    out.add_expert_count(SETTINGS["num_experts"])
    out.add_expert_used_count(model.config.top_k_experts)
    out.add_expert_feed_forward_length(SETTINGS["moe_intermediate_size"])
    out.add_head_count(SETTINGS["num_attention_heads"])
    out.add_head_count_kv([4 if sliding else 2 for sliding in slides])
    out.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    out.add_sliding_window(SETTINGS["sliding_window"])
    out.add_sliding_window_pattern(slides)
    out.add_shared_kv_layers(0)
    out.add_final_logit_softcapping(logit_limit)
    for suffix, size, base in (("", FULL_HEAD, 1e6), ("_swa", HEAD, 1e4)):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            out.add_uint32(f"{architecture}.{key}{suffix}", size)
        out.add_float32(f"{architecture}.rope.freq_base{suffix}", base)
    add_tokenizer(out)
    if add_more:
        add_more(out)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(slides))
    endings = {
        "router.scale": "router.proj.scale",
        "router.per_expert_scale": "experts.down_proj.scale",
        "experts.gate_up_proj": "experts.gate_up_proj.weight",
        "experts.down_proj": "experts.down_proj.weight",
        "layer_scalar": "layer_scalar.weight",
    }
    for source, tensor in model.state_dict().items():
        for ending, known in endings.items():
            if source.endswith(ending):
                source = source.removesuffix(ending) + known
        if source != "lm_head.weight":
            out.add_tensor(names.get_name(source, (".weight", ".scale")), tensor.numpy())
    pairs = FULL_HEAD // 2
    out.add_tensor("rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def save(model, folder, **settings):
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("folder", "--cpu-workers 1"),
        ("gguf", "--cpu-workers 2 --split width"),
        ("folder", "--cpu-workers 3 --split experts"),
        ("gguf", "--cpu-workers 2 --split layers"),
    ],
)
def test_on_cpu_workers(model, tmp_path, form, flags):
    path = save(model, tmp_path) if form == "folder" else write_gguf(tmp_path / "m.gguf", model)
    with serving("-m", path, "--quantize", "none", *flags.split(), *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


@pytest.mark.parametrize(
    "changes",
    [
        {"enable_moe_block": False},
        {"attention_k_eq_v": False, "final_logit_softcapping": None},
        {"num_hidden_layers": 12, "layer_types": ["sliding_attention", "full_attention"] * 6, "top_k_experts": 7},
    ],
    ids=["dense", "values of its own", "twelve blocks"],
)
def test_other_members_of_the_family(tmp_path, changes):
    model = make_model(**changes)
    with serving("-m", save(model, tmp_path), "--quantize", "none", *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


def test_quantised_on_this_cpus_best_kernels(tmp_path):
    model = make_model(top_k_experts=SETTINGS["num_experts"])
    with serving("-m", save(model, tmp_path)) as server:
        assert_matches(server.client, model, ROUNDED)


def test_both_ways_of_giving_the_full_blocks_sizes(model, tmp_path):
    listed = save(model, tmp_path / "listed")
    keyed = save(model, tmp_path / "keyed", per_layer_config=None, global_head_dim=64, num_global_key_value_heads=2)
    assert open_model(keyed).blocks == open_model(listed).blocks


def test_llama_cpp_reads_the_same_file_alike(tmp_path):
    """Every token uses every expert, since llama.cpp's coarser arithmetic flips the routers' near ties."""
    model = make_model(top_k_experts=SETTINGS["num_experts"])
    job = {"files": {"gemma4": str(write_gguf(tmp_path / "m.gguf", model))}, "tokens": TOKENS}
    assert distance(run_llama(LLAMA_SCORES, job)["gemma4"], model) < 2 * EXACT


@pytest.mark.parametrize(
    "change", [{"hidden_activation": "silu"}, {"sliding_window": 22}, {"final_logit_softcapping": 4.0}], ids=str
)
def test_the_tolerance_would_catch_a_wrong_setting(model, change):
    assert distance(scores_of(make_model(**change), TOKENS), model) > 3 * EXACT


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_activation": "silu"}, "activation"),
        ({"hidden_size_per_layer_input": 16}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "not causal"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_arithmetic_that_is_not_implemented_is_refused(model, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        open_model(save(model, tmp_path, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["webgpu", "cuda"])
def test_with_a_gpu_worker(model, tmp_path, kind):
    flags = ("--gpu", kind, "-c", 128, "--n-cpu-moe", 1, *VECTORS)
    with serving("-m", write_gguf(tmp_path / "m.gguf", model), *flags, machine=machine_with(kind)) as server:
        assert_matches_briefly(server.client, model)
