"""llama-server's own routes, scoring as evaluation harnesses ask for it, and what the service shows of its requests."""

import re

import numpy as np
import pytest

from numoe.errors import InputError
from tests.support.processes import serving, with_patch
from tests.support.scripted import BODIES, CHATML, FIRST_PIECE, HI, call, write_scripted
from tests.support.tiny_models import logprobs_of, random_tokens

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf")
    with serving("-m", model, "-t", 1, "--temp", 0, "-c", 512, "-np", 3, "--metrics") as server:
        yield server


@pytest.fixture(scope="module")
def real(granite):
    with serving("-m", granite.gguf, "--isa", "portable", "-b", 50) as server:
        yield server


def post(server, path, **body):
    reply = call(server.http, path, body)
    assert reply.status == 200, reply.text
    return reply.events if body.get("stream") else reply.json


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "Good day", "eos"),
        ({"n_predict": 1}, "Good", "limit"),
        ({"n_predict": 0}, "", "limit"),
        ({"stop": ["da"]}, "Good ", "word"),
    ],
)
def test_completion(server, fields, content, stop_type):
    whole = post(server, "/completion", prompt=["H", 105], **fields)
    *pieces, last = post(server, "/completion", prompt="Hi", stream=True, **fields)
    assert (whole["content"], "".join(piece["content"] for piece in pieces)) == (content, content)
    for ending in (whole, last):
        assert (ending["stop"], ending["stop_type"], ending["tokens_evaluated"], ending["timings"]["prompt_n"]) == (
            True,
            stop_type,
            2,
            2,
        )


def test_completion_with_several_prompts_probabilities_and_biases(server):
    first, second = post(server, "/completion", prompt=["a", [98, 99]], n_probs=2, return_tokens=True)
    assert (first["tokens_evaluated"], second["tokens_evaluated"], second["index"]) == (1, 2, 1)
    assert (
        [each["id"] for each in first["completion_probabilities"]]
        == first["tokens"]
        == [FIRST_PIECE + i for i in range(3)]
    )
    assert len(first["completion_probabilities"][0]["top_logprobs"]) == 2
    assert (
        post(server, "/completion", prompt="a", n_predict=2, logit_bias=[["Z", 100], [FIRST_PIECE, False]])["content"]
        == "ZZ"
    )


def test_infill(server, tmp_path):
    assert "no tokens for filling" in call(server.http, "/infill", {"input_prefix": "a", "input_suffix": "b"}).text
    with serving(
        "-m", write_scripted(tmp_path / "m.gguf", [*FIM, "middle", "<|fim_pad|>", "more"]), "--temp", 0
    ) as coder:
        reply = post(coder, "/infill", input_prefix="ab", input_suffix=FIM[0], input_extra=[{"text": "c"}])
    assert (reply["content"], reply["tokens_evaluated"]) == ("middle", len("c\n\n") + len("ab") + len(FIM[0]) + 3)


def test_tokens_and_templates(server):
    assert post(server, "/tokenize", content="é<|im_start|>") == {"tokens": [195, 169, 257]}
    assert len(post(server, "/tokenize", content="<|im_start|>", parse_special=False)["tokens"]) == 12
    assert post(server, "/tokenize", content="aé", with_pieces=True)["tokens"][:2] == [
        {"id": 97, "piece": "a"},
        {"id": 195, "piece": [195]},
    ]
    assert post(server, "/detokenize", tokens=[195, 169, 257]) == {"content": "é<|im_start|>"}
    assert (
        post(server, "/apply-template", messages=HI)["prompt"]
        == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant"
    )


def test_what_the_service_says_of_itself(server):
    properties = call(server.http, "/props").json
    settings = properties["default_generation_settings"]
    assert (properties["chat_template"], properties["total_slots"], properties["modalities"]["vision"]) == (
        CHATML,
        3,
        False,
    )
    assert (settings["n_ctx"], settings["params"]["temperature"], settings["params"]["top_k"]) == (512, 0, 40)
    assert call(server.http, "/slots").json == [
        {"id": index, "n_ctx": 512, "is_processing": False} for index in range(3)
    ]
    assert call(server.http, "/v1/health").json == {"status": "ok"}
    assert call(server.http, "/models").json == call(server.http, "/v1/models").json
    assert post(server, "/v1/chat/completions", messages=HI)["timings"]["predicted_n"] == 3


def test_a_busy_slot_shows_only_counts(real):
    next(running := real.client.stream(token_ids=[5, 6, 7], ignore_eos=True, n=8))
    slot = call(real.http, "/slots").json[0]
    running.close()
    assert slot.keys() == {"id", "n_ctx", "is_processing", "n_prompt_tokens", "n_prompt_tokens_processed", "next_token"}
    assert (slot["is_processing"], slot["n_prompt_tokens"]) == (True, 3)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_as_transformers_does(real, granite, max_tokens):
    prompts = [random_tokens(70, seed=1), random_tokens(1), random_tokens(9, seed=2)]
    reply = post(real, "/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (80, 3 * max_tokens)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        expected = logprobs_of(granite.reference, prompt)
        scores = [*expected[np.arange(len(prompt) - 1), prompt[1:]], *[expected[-1].max()] * max_tokens]
        logprobs = choice["logprobs"]
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
        assert logprobs["token_logprobs"][1:] == pytest.approx(scores, abs=0.1)
        assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(
            expected.max(axis=1)[: len(scores)], abs=0.1
        )


def test_echo_repeats_the_text(server):
    assert [each["text"] for each in post(server, "/v1/completions", prompt=["a", "b"], echo=True, n=2)["choices"]] == [
        f"{p}Good day" for p in "aabb"
    ]


def test_stateful_samplers_give_the_same_text_in_single_steps_and_multi_steps(real):
    """A mask that allows everything makes each token a step of its own."""
    for settings in ({"mirostat": 2, "mirostat_eta": 0.9}, {"dry_multiplier": 2, "dry_allowed_length": 1, "top_k": 3}):
        options = {"token_ids": [5, 6, 7], "max_tokens": 60, "ignore_eos": True, "seed": 1}
        alone = real.client.generate(**options, **settings).token_ids
        crowd = real.client.stream(
            prompt="a", grammar="root ::= [a-z]+", ignore_eos=True, logit_bias=dict.fromkeys(range(3), -100)
        )
        next(crowd)
        assert (
            real.client.generate(**options, **settings).token_ids
            == alone
            != real.client.generate(**options, top_k=3).token_ids
        )
        crowd.close()


def test_a_last_assistant_message_is_continued_unless_that_is_switched_off(server, tmp_path):
    def prompt_tokens(service, path):
        conversation = {
            "input" if path == "/v1/responses" else "messages": [*HI, {"role": "assistant", "content": "Oh"}]
        }
        usage = post(service, path, cache_salt=path, **conversation)["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"]

    with serving("-m", write_scripted(tmp_path / "m.gguf"), "--no-prefill-assistant") as closing:
        assert [prompt_tokens(server, path) for path in BODIES] == [22] * 3
        assert [prompt_tokens(closing, path) for path in BODIES] == [35] * 3


def test_rejections_are_counted_by_reason(server):
    def counts():
        return [
            server.metric("numoe_requests_rejected_total", reason=reason)
            for reason in ("too_long", "invalid", "forbidden")
        ]

    before = counts()
    for path in BODIES:
        refusal = call(
            server.http,
            path,
            {"input" if path == "/v1/responses" else "messages": [{"role": "user", "content": "x" * 600}]},
        )
        assert (refusal.status, "exceeds the available context size" in refusal.text) == (400, True)
    call(server.http, "/completion", {})
    call(server.http, "/completion", {}, origin="https://stranger.example")
    with pytest.raises(InputError):
        server.client.generate("a", top_p=7)
    assert np.subtract(counts(), before).tolist() == [3, 2, 1]


def test_metrics_under_llama_servers_names(server, real):
    before = server.metric("llamacpp:tokens_predicted_total"), server.metric("llamacpp:prompt_tokens_total")
    server.client.generate("abcd")
    assert server.metric("llamacpp:tokens_predicted_total") == before[0] + 3
    assert server.metric("llamacpp:prompt_tokens_total") == before[1] + 4
    assert "llamacpp:" not in call(real.http, "/metrics").text


def test_each_request_has_a_line_in_the_log_and_a_long_prompt_shows_its_progress(granite, tmp_path):
    machine = with_patch(
        tmp_path, "from numoe_orchestrator.requests import request_log as r; r.PROGRESS_SECONDS = 0.01"
    )
    with serving("-m", granite.gguf, "-b", 4, machine=machine) as server:
        for _ in range(2):
            server.client.generate(token_ids=random_tokens(400), max_tokens=3, ignore_eos=True)
    assert re.search(r"Request 1 has read \d+ of its 400 prompt tokens", server.log)
    assert re.findall(r"Request (\d): 400 prompt tokens, (\d+) cached, .*; 3 generated, .*; length\.", server.log) == [
        ("1", "0"),
        ("2", "384"),
    ]
