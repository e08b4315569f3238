"""Requests together, from the prefix cache, computed again, and with draft tokens, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.numoe.models.test_models import EXACT, without_a_choice
from tests.support import builds
from tests.support.gpus import machine_with
from tests.support.processes import numoe_json, refusal, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import logprobs_of, make_model, random_tokens

SHARED = random_tokens(70)
ENDLESS = {"ignore_eos": True, "logprobs": 3}


def distance(model, prompt, reply):
    """Of the sampled tokens' log-probabilities, and of the likeliest ones'."""
    expected = logprobs_of(model, prompt + list(reply.token_ids))[len(prompt) - 1 : -1]
    own = [each.logprob - row[each.token] for each, row in zip(reply.logprobs, expected, strict=True)]
    top = np.array([[x.logprob for x in each.top] for each in reply.logprobs]) - np.sort(expected)[:, :-4:-1]
    assert [each.token for each in reply.logprobs] == list(reply.token_ids)
    return max(np.abs(own).mean(), np.abs(top).mean())


@pytest.mark.parametrize(
    ("flags", "new"),
    [
        ("--cpu-workers 2 --split width", 60),
        ("--cpu-workers 2 --split layers", 60),
        pytest.param("--gpu webgpu --n-cpu-moe 1 --host-buffers --offload-rows 40", 30, marks=pytest.mark.slow),
        pytest.param("--gpu cuda -ngl 2 --cpu-moe --no-host", 7, marks=pytest.mark.slow),
    ],
)
def test_alone_together_from_the_cache_and_computed_again(tmp_path, flags, new):
    def ask(seed):
        prompt = SHARED + random_tokens(20 + seed, seed + 1)
        reply = server.client.generate(token_ids=prompt, max_tokens=new, seed=seed, presence_penalty=99, **ENDLESS)
        return distance(model, prompt, reply), reply.usage.cached_tokens

    machine = machine_with(flags.split()[1]) if "--gpu" in flags else builds.HERE
    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice("granitemoe"), "granitemoe")
    with serving("-m", path, "-c", 192, "--isa", "portable", *flags.split(), machine=machine) as server:
        with ThreadPoolExecutor(4) as pool:
            distances, cached = zip(ask(0), *pool.map(ask, range(1, 5)), strict=True)
        assert max(distances) < EXACT
        assert cached == (0, 64, 64, 64, 64)
        assert server.metric("numoe_prefix_cache_hits_total") == 4 * 64
        assert server.metric("numoe_num_preemptions_total") > 0


def test_draft_tokens_change_no_token(tiny, tmp_path):
    """The draft is the model less its last block, so it is right only at times."""

    def replies(*flags):
        with serving("-m", model.gguf, "--isa", "portable", "--cpu-workers", 2, *flags) as server:
            with ThreadPoolExecutor(3) as pool:
                answers = [server.client.generate(**cases[0]), *pool.map(lambda c: server.client.generate(**c), cases)]
            names = (f"numoe_spec_decode_num_{name}_tokens_total" for name in ("accepted", "draft"))
            counts = [server.metric(name, source="draft" if "-md" in flags else "lookup") for name in names]
        assert distance(model.reference, SHARED, answers[0]) < EXACT
        return [list(answer.token_ids) for answer in answers], counts

    model, common = tiny["qwen3moe"], {"token_ids": SHARED, "max_tokens": 80, **ENDLESS}
    few = dict.fromkeys((5, 6, 7), 20)  # With only three tokens to choose from, the text repeats itself.
    cases = [
        common | {"temperature": 0},
        common | {"seed": 1, "logit_bias": few},
        common | {"seed": 2, "repeat_penalty": 2},
    ]
    draft = make_model("qwen3moe", num_hidden_layers=2)
    draft.load_state_dict(model.reference.state_dict(), strict=False)
    plain, none = replies("--draft-max", 0)
    assert none == [0, 0]
    for flags in ((), ("-md", write_gguf(tmp_path / "draft.gguf", draft, "qwen3moe"))):
        tokens, (accepted, drafted) = replies("--draft-min", 3, "--draft-max", 4, *flags)
        assert tokens == plain
        assert 0 < accepted < drafted


@pytest.mark.slow
def test_a_draft_has_its_own_placement_and_one_that_is_the_model_is_always_right(granite):
    flags = ("--gpu", "webgpu", "-ngl", 0, "-md", granite.gguf, "-ngld", 99, "--n-cpu-moe-draft", 1, "--draft-min", 4)
    with serving("-m", granite.gguf, "-c", 128, "--isa", "portable", *flags, machine=machine_with("webgpu")) as server:
        server.client.generate(token_ids=SHARED, max_tokens=21, temperature=0, presence_penalty=99, ignore_eos=True)
        counts = [
            server.metric(f"numoe_spec_decode_num_{name}_tokens_total", source="draft")
            for name in ("accepted", "draft")
        ]
        assert counts[0] == counts[1] > 0
        assert server.metric("numoe_kernel_macs_total", isa="webgpu") > 0


def test_a_draft_needs_the_models_vocabulary(granite, tmp_path):
    make_model("qwen3moe", vocab_size=500).save_pretrained(tmp_path)
    assert "share a vocabulary" in refusal("run", "-m", granite.gguf, "-md", tmp_path, "-p", "a")


def test_the_load_benchmark(granite):
    with serving("-m", granite.gguf) as server:
        result = numoe_json("load", "--grpc", server.grpc, "--parallel", 3, "-r", 2, "-p", 8, "-n", 20, "--shared", 64)
        assert server.metric("numoe_generation_tokens_total") == 120
    totals = [round(result[f"{name}_per_s"] * result["seconds"]) for name in ("generated_tokens", "cached_tokens")]
    assert totals == [120, 5 * 64]
    assert all(0 < result[name]["p50"] <= result[name]["p99"] for name in ("first_token_s", "inter_token_s"))


def test_computed_prompt_tokens_move_with_each_step_and_leave_out_the_cache(granite):
    def computed():
        return server.metric("numoe_prompt_tokens_computed_total")

    prompt, seen = random_tokens(2000), set()
    with serving("-m", granite.gguf, "-ub", 2) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.client.generate, token_ids=prompt, max_tokens=3, ignore_eos=True)
        while not reply.done():
            seen.add(computed())
        assert seen - {0, 2000}
        assert computed() == reply.result().usage.prompt_tokens == 2000
        assert server.client.generate(token_ids=prompt, max_tokens=3).usage.cached_tokens == 1984
        assert (computed(), server.metric("numoe_prompt_tokens_total")) == (2016, 4000)
