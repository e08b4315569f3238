"""Adapters, overridden keys and scaled ropes, against transformers with the same change made by hand."""

import copy

import gguf
import numpy as np
import pytest
import torch

from numoe.checkpoint.changes import Adapter, Changes
from numoe.checkpoint.contents import float_columns
from numoe.errors import InputError
from numoe.models.reading import open_model
from tests.numoe.models.test_models import EXACT, ROUNDED, TOKENS, distance, without_a_choice
from tests.support.processes import numoe_json, refusal, serving
from tests.support.tiny_gguf import round_weights, write_gguf
from tests.support.tiny_models import make_model

FAMILY = "qwen3moe"
RANK, ALPHA = 4, 6.0
VECTORS = ("--isa", "portable")


def write_adapter(path, pairs, architecture=FAMILY):
    out = gguf.GGUFWriter(path, architecture)
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", ALPHA)
    for name, (down, up) in pairs.items():
        out.add_tensor(f"{name}.lora_a", down)
        out.add_tensor(f"{name}.lora_b", up)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def adapt(model, path, scale, seed):
    """Changes the model in place, and writes the same change as an adapter."""
    random, pairs, layer = np.random.default_rng(seed), {}, model.model.layers[1]
    targets = {
        "blk.1.attn_q.weight": layer.self_attn.q_proj.weight,
        "blk.1.attn_output.weight": layer.self_attn.o_proj.weight,
        "blk.1.ffn_down_exps.weight": layer.mlp.experts.down_proj,
    }
    for name, weight in targets.items():
        *experts, columns, depth = weight.shape
        down = random.normal(0, 0.2, (*experts, RANK, depth)).astype(np.float32)
        up = random.normal(0, 0.2, (*experts, columns, RANK)).astype(np.float32)
        weight.data += torch.tensor(scale * ALPHA / RANK * up @ down)
        pairs[name] = down, up
    return write_adapter(path, pairs)


@pytest.mark.parametrize(("kind", "allowed"), [("F32", EXACT), ("Q4_0", ROUNDED)])
def test_adapters_add_up(tmp_path, kind, allowed):
    path = write_gguf(tmp_path / "m.gguf", without_a_choice(FAMILY), FAMILY, kind)
    base = round_weights(without_a_choice(FAMILY), kind)
    adapted = copy.deepcopy(base)
    first, second = adapt(adapted, tmp_path / "a.gguf", 1, seed=1), adapt(adapted, tmp_path / "b.gguf", -0.5, seed=2)
    with serving("-m", path, "--lora", first, "--lora-scaled", second, "-0.5", "--cpu-workers", 2, *VECTORS) as server:
        scores = server.client.score(TOKENS)
    assert distance(scores, adapted) < allowed < distance(scores, base)


def test_a_written_deployment_keeps_its_changes(tiny, tmp_path):
    adapter = adapt(make_model(FAMILY), tmp_path / "a.gguf", 1, seed=1)
    flags = ("--lora-scaled", f"{adapter}:0.25", "--rope-scale", 2, "--override-kv", "general.name=str:a,b")
    settings = numoe_json("plan", "-m", tiny[FAMILY].gguf, *flags, "--write", tmp_path / "d.yaml")["settings"]
    assert numoe_json("plan", "-f", tmp_path / "d.yaml")["settings"] == settings
    assert all(word in (tmp_path / "d.yaml").read_text() for word in ("a.gguf:0.25", "rope_scale: 2", "str:a,b"))


@pytest.mark.parametrize(
    ("name", "columns", "architecture", "cause"),
    [
        ("blk.1.attn_q.weight", 7, FAMILY, "made for another model"),
        ("blk.9.attn_q.weight", 128, FAMILY, "made for another model"),
        ("blk.1.attn_q.weight", 128, "llama", "an adapter for 'llama'"),
        ("token_embd.weight", 128, FAMILY, "token_embd"),
    ],
)
def test_an_adapter_that_does_not_fit(tiny, tmp_path, name, columns, architecture, cause):
    pair = np.zeros((RANK, 128), np.float32), np.zeros((columns, RANK), np.float32)
    adapter = write_adapter(tmp_path / "a.gguf", {name: pair}, architecture)
    with pytest.raises(InputError, match=cause):
        open_model(tiny[FAMILY].gguf, changes=Changes(adapters=(Adapter(str(adapter)),)))


@pytest.mark.parametrize(("value", "scale"), [(np.nan, 1), (np.inf, 1), (1, 1e300), (1, 1e6)])
def test_an_adapter_that_would_ruin_the_weights(tiny, tmp_path, value, scale):
    name = "blk.1.attn_q.weight"
    columns, depth = open_model(tiny[FAMILY].gguf).checkpoint.tensors[name].shape
    pair = np.full((RANK, depth), value, np.float32), np.ones((columns, RANK), np.float32)
    adapter = Adapter(str(write_adapter(tmp_path / "a.gguf", {name: pair})), scale)
    merged = open_model(tiny[FAMILY].gguf, changes=Changes(adapters=(adapter,))).checkpoint.tensors[name]
    with pytest.raises(InputError, match=r"a\.gguf would change a weight by more than"):
        float_columns(merged, 0, range(columns))


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
@pytest.mark.parametrize(
    ("flags", "rope"),
    [
        ("--rope-freq-scale 0.25", {"rope_type": "linear", "factor": 4.0}),
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32 --yarn-beta-fast 2 --rope-freq-base 50",
            {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 32,
                "beta_fast": 2,
                "rope_theta": 50.0,
            },
        ),
    ],
    ids=["linear", "yarn"],
)
def test_a_scaled_rope(tiny, form, flags, rope):
    plain = tiny[FAMILY].reference
    scaled = make_model(FAMILY, rope_parameters=plain.config.rope_parameters | rope)
    with serving("-m", getattr(tiny[FAMILY], form), "--quantize", "none", *flags.split(), *VECTORS) as server:
        scores = server.client.score(TOKENS)
    assert distance(scores, scaled) < EXACT < distance(scores, plain)


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_a_scaled_rope_lengthens_the_context(tiny, form):
    path = getattr(tiny[FAMILY], form)
    scaled = open_model(path, changes=Changes(("rope.scaling.factor=float:4",)))
    assert scaled.context_length == 4 * open_model(path).context_length


def test_overridden_keys_reach_the_model_and_the_tokenizer(tiny):
    overrides = (
        "qwen3moe.expert_used_count=int:1,tokenizer.ggml.add_bos_token=bool:true,tokenizer.ggml.bos_token_id=int:1"
    )
    with serving("-m", tiny[FAMILY].gguf, "--override-kv", overrides, *VECTORS) as server:
        assert distance(server.client.score(TOKENS), make_model(FAMILY, num_experts_per_tok=1)) < EXACT
        assert server.client.tokenize_prompt("a")[0] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--override-kv qwen3moe.expert_used_count=4", "KEY=TYPE:VALUE"),
        ("--override-kv llama.expert_used_count=int:4", "no key 'llama.expert_used_count'"),
        ("--override-kv qwen3moe.expert_usd_count=int:4", "expert_usd_count"),
        ("--lora MODEL", "not a LoRA adapter"),
        ("--lora nowhere.gguf", "nowhere.gguf"),
    ],
)
def test_a_change_that_cannot_be_made(tiny, flags, cause):
    model = tiny[FAMILY].gguf
    assert cause in refusal("plan", "-m", model, *flags.replace("MODEL", str(model)).split())
