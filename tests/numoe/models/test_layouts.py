"""The other ways in which files hold a family's tensors, and members that differ from its usual tiny model."""

import numpy as np
import pytest

from tests.numoe.models.test_families import VECTORS, resave
from tests.numoe.models.test_models import EXACT, TOKENS, assert_matches
from tests.support.processes import serving
from tests.support.tiny_gguf import stack, write_gguf
from tests.support.tiny_models import make_model, scores_of


def assert_serves(path, model):
    with serving("-m", path, "--quantize", "none", "--cpu-workers", 2, "--split", "width", *VECTORS) as server:
        assert_matches(server.client, model, EXACT)


@pytest.mark.parametrize("family", ["qwen2", "qwen4exp"])
def test_stacked_matrices(tiny, tmp_path, family):
    def stack_all(tensors):
        stack(tensors, "attn_qkv_gate", ("attn_qkv", "attn_gate"))
        stack(tensors, "attn_qkv", ("attn_q", "attn_k", "attn_v"))
        stack(tensors, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"))
        for stem in ("hc_attn", "hc_ffn"):
            stack(tensors, f"{stem}_down_inject", (f"{stem}_down", f"{stem}_inject"))

    model = tiny[family].reference
    assert_serves(write_gguf(tmp_path / "m.gguf", model, family, edit_tensors=stack_all), model)


def test_clovers_first_layout(tiny, tmp_path):
    def add_drafting(tensors):
        for block in [name.removesuffix("ssm_a") for name in tensors if name.endswith("ssm_a")]:
            tensors[f"{block}ssm_a"] = np.log(-tensors[f"{block}ssm_a"])
            for name in ("conv1d.weight_right", "bd_logit_scale.weight", "bd_history.weight", "bd_history.bias"):
                tensors[f"{block}ssm_{name}"] = np.ones(6, np.float32)

    model = tiny["clover"].reference
    assert_serves(write_gguf(tmp_path / "m.gguf", model, "clover", edit_tensors=add_drafting), model)


def test_qwen3_vls_published_experts_are_transposed(tiny, tmp_path):
    def as_published(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= {name: value.transpose(1, 2) for name, value in model.state_dict().items() if ".experts." in name}

    resave(model := tiny["qwen3vlmoe"].reference, tmp_path, as_published)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "nemotron",
            {"moe_latent_size": 32, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
        ),
        ("deepseek-v4", {"rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}}),
    ],
    ids=["Nemotron's latent experts", "V4's YaRN"],
)
def test_other_members_of_a_family(tmp_path, family, changes):
    (model := make_model(family, **changes)).save_pretrained(tmp_path)
    assert_serves(tmp_path, model)


def test_n_grams_do_not_reach_back_past_an_end_of_text(tiny):
    tokens = [*TOKENS[:9], 0, *TOKENS[9:14], 0, 0, *TOKENS[14:20]]
    with serving("-m", tiny["qwen4exp"].gguf, *VECTORS) as server:
        assert np.abs(server.client.score(tokens) - scores_of(tiny["qwen4exp"].reference, tokens)).max() < EXACT
