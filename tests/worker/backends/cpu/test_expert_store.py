"""A model that is larger than the memory that its workers are given, whose experts are read as they are needed."""

import json

import pytest

from tests.support.processes import numoe_json, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model, random_tokens

TOKENS = random_tokens(70)


def answers_of(client):
    reply = client.generate(token_ids=TOKENS[:9], max_tokens=12, temperature=0, ignore_eos=True)
    return client.score(TOKENS), list(reply.token_ids)


def deployment_that_is_short(folder, model, workers):
    """Gives each worker what it needs with all of its experts, less a third of its weights."""
    path = folder / "short.yaml"
    flags = ("-m", model, "-c", 128, "--gpu", "none", "--cpu-workers", workers, "--split", "experts")
    needs = [
        each["weights"] * 2 // 3 + each["context"] + each["compute"] for each in numoe_json("plan", *flags)["workers"]
    ]
    limits = [{"kind": "cpu", "memory": need} for need in needs]
    deployment = {"model": {"source": str(model), "context": 128}, "workers": limits, "placement": {"split": "experts"}}
    path.write_text(json.dumps(deployment))
    return flags, path


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_experts_from_the_disk_give_the_same_bits(tmp_path, workers):
    model = write_gguf(
        tmp_path / "m.gguf",
        make_model("qwen3moe", num_experts=64, hidden_size=512, moe_intermediate_size=512),
        "qwen3moe",
        "Q4_0",
    )
    flags, short = deployment_that_is_short(tmp_path, model, workers)
    with serving(*flags) as server:
        expected = answers_of(server.client)
        assert server.metric("numoe_expert_cache_queries_total") == 0
    with serving("-f", short) as server:
        assert answers_of(server.client) == expected
        assert 0 < server.metric("numoe_expert_cache_hits_total") < server.metric("numoe_expert_cache_queries_total")
        held_bytes = server.metric("numoe_worker_memory_bytes", buffer="packed")
        assert server.metric("numoe_expert_cache_read_bytes_total") > held_bytes  # So some experts had to leave.
    assert "larger than the memory" in server.log
