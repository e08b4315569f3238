"""The gRPC and HTTP fronts of a running service."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc

from numoe import InputError, rpc
from numoe.v1.inference_pb2 import GenerateReply
from tests.support import builds
from tests.support.processes import http_get, numoe, numoe_json, serving, wait_until
from tests.support.tiny_families import SETTINGS
from tests.support.tiny_models import logprobs_of, random_tokens, scores_of
from tests.support.tiny_tokenizer import VOCABULARY, make_tokenizer

CONTEXT = 500
NAME = 'odd "name"\\ [bold]{x}'
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = random_tokens(10)


@pytest.fixture(scope="module")
def server(granite):
    # A proxy that is not there: nothing may try to go through it.
    machine = builds.HERE.with_env(http_proxy="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
    flags = ("-c", CONTEXT, "-ub", 64, "--cpu-workers", 2, "--alias", NAME, "--isa", "portable")
    with serving("-m", granite.gguf, *flags, machine=machine) as server:
        yield server


def test_a_callers_keepalive_does_not_end_a_silent_call(server):
    """gRPC pings once a second at most, and by default a server hangs up at the third."""
    pings = [("grpc.keepalive_time_ms", 50), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.grpc, [*rpc.CHANNEL_OPTIONS, *pings]) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=3.6)
        with pytest.raises(grpc.RpcError) as ended:
            list(watch)
    assert ended.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_stream_adds_up_to_the_whole_reply(server):
    whole = server.client.generate("the experts", max_tokens=300, **GREEDY)
    pieces = list(server.client.stream("the experts", max_tokens=300, **GREEDY))
    assert len(pieces) > 1
    assert [token for piece in pieces for token in piece.token_ids] == list(whole.token_ids)
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.finish_reason for piece in pieces] == [""] * (len(pieces) - 1) + ["length"]
    tokenizer = make_tokenizer()
    spelled = [tokenizer.encode(f"[PAD{token}]") if token >= len(tokenizer) else [token] for token in whole.token_ids]
    assert whole.text == tokenizer.decode([token for part in spelled for token in part], skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(tokenizer.encode("the experts")), 300)
    assert whole.timings.generation_tokens_per_second == pytest.approx(299 / whole.timings.generation_seconds)


@pytest.mark.parametrize("prompt", [PROMPT[:1], PROMPT])
def test_time_to_the_first_token_is_not_shared_with_later_ones(server, prompt):
    assert server.client.generate(token_ids=prompt, max_tokens=2, **GREEDY).timings.generation_seconds > 0


def test_messages_go_through_the_chat_template(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi {{ 1 + 1 }}"}]
    ids = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    by_messages = server.client.generate(messages=messages, max_tokens=8, **GREEDY)
    assert by_messages.usage.prompt_tokens == len(ids)
    assert by_messages.token_ids == server.client.generate(token_ids=ids, max_tokens=8, **GREEDY).token_ids


def test_a_stop_string_ends_the_text_before_it(server):
    settings = {"token_ids": PROMPT, "max_tokens": 200, "seed": 1, "temperature": 2, "ignore_eos": True}
    text = server.client.generate(**settings).text
    stop = text[40:48]
    stopped = server.client.generate(**settings, stop=["never said", stop])
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert stopped.usage.completion_tokens == len(stopped.token_ids) < 200


def test_generation_ends_at_an_end_of_text_token(server):
    # The penalty makes it say every token once.
    settings = {"token_ids": PROMPT, "temperature": 0, "presence_penalty": 100, "repeat_last_n": CONTEXT}
    endless = list(server.client.generate(**settings, ignore_eos=True).token_ids)
    end = next(index for index, token in enumerate(endless) if token in (0, 2))
    reply = server.client.generate(**settings)
    assert (list(reply.token_ids), reply.finish_reason) == (endless[: end + 1], "stop")


def test_seeds(server):
    def tokens(**settings):
        return list(
            server.client.generate(
                token_ids=PROMPT, max_tokens=30, temperature=2, ignore_eos=True, **settings
            ).token_ids
        )

    assert tokens(seed=0) == tokens(seed=0) != tokens(seed=1)
    assert tokens() != tokens()


def test_penalties_see_the_prompt_and_what_was_generated(server):
    reply = server.client.generate(token_ids=PROMPT, max_tokens=150, presence_penalty=100, repeat_last_n=200, **GREEDY)
    assert len({*PROMPT, *reply.token_ids}) == len(set(PROMPT)) + 150


def test_generation_stops_when_the_context_is_full(server):
    reply = server.client.generate(token_ids=random_tokens(CONTEXT - 3), max_tokens=50, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


def test_more_requests_than_the_cache_holds_all_get_right_answers(server, granite):
    def ask(seed):
        tokens = random_tokens(30 + 9 * seed, seed)
        if seed % 3 == 0:
            return np.abs(server.client.score(tokens) - scores_of(granite.reference, tokens)).mean()
        new = list(server.client.generate(token_ids=tokens, max_tokens=150, **GREEDY).token_ids)
        logprobs = logprobs_of(granite.reference, tokens + new)[len(tokens) - 1 : -1]
        return (logprobs.max(axis=1) - logprobs[range(150), new]).mean()

    with ThreadPoolExecutor(12) as pool:
        assert max(pool.map(ask, range(12))) < 0.02
    wait_until(lambda: server.metric("numoe_kv_cache_usage_perc") == 0)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (
            {"token_ids": [5] * (CONTEXT + 1)},
            f"{CONTEXT + 1} tokens, which exceeds the available context size of {CONTEXT}.*-c",
        ),
        ({"token_ids": [VOCABULARY]}, "not in the vocabulary"),
        ({"token_ids": [5, -1]}, "Token -1"),
        ({}, "exactly one"),
        ({"prompt": "a", "token_ids": [5]}, "exactly one"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "stop": [""]}, "stop strings"),
        ({"prompt": "a", "stop": ["x"] * 65}, "64 stop strings"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a" * (5 << 20)}, "characters"),
        ({"messages": [{"content": "a"}]}, "role"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_harms_nothing(server, request_, cause):
    with pytest.raises(InputError, match=cause) as refused:
        server.client.generate(**request_)
    assert refused.value.__cause__.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert len(server.client.generate("a", max_tokens=1).token_ids) == 1


def test_scoring_edges(server):
    assert server.client.score([5]) == []
    for tokens in ([], [5, VOCABULARY], [5] * (CONTEXT + 1)):
        with pytest.raises(InputError):
            server.client.score(tokens)


def test_text_survives_tokenizing(server):
    text = "<|im_start|>Übermäßig  große\r\n你好 🦙 {x}\0"
    ids = server.client.tokenize(text)
    assert ids == make_tokenizer().encode(text)
    assert server.client.detokenize(ids) == text
    assert (server.client.tokenize(""), server.client.detokenize([])) == ([], "")


def test_metrics_count_what_happened(server):
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "expert_tokens_total",
        "inter_token_latency_seconds_count",
    )
    before = [server.metric(f"numoe_{name}") for name in names]
    server.client.generate(token_ids=PROMPT, max_tokens=5, **GREEDY)
    after = [server.metric(f"numoe_{name}") for name in names]
    # 14 rows pass the first two layers' routers. The last layer's sees only the 5 that need logits.
    routed = (2 * 14 + 5) * SETTINGS["granitemoe"]["num_experts_per_tok"]
    assert np.subtract(after, before).tolist() == [10, 5, routed, 4]
    assert server.metric("numoe_request_success_total", model_name=NAME, finished_reason="length") > 0
    assert server.metric("numoe_worker_up") == 2
    assert server.metric("numoe_share_call_seconds_count", worker="cpu0") > 0
    for worker in ("cpu0", "cpu1"):
        assert server.metric("numoe_kernel_macs_total", worker=worker, isa="portable") > 0
        assert server.metric("numoe_worker_weight_bytes_read_total", worker=worker) > 0


def test_promtool_finds_nothing_wrong(server):
    server.client.generate("a", max_tokens=3)
    text = http_get(server.http, "/metrics")[1]
    result = subprocess.run([builds.tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_grpcurl_needs_only_reflection(server):
    request = json.dumps({"prompt": "the", "max_tokens": 4, "ignore_eos": True, "sampling": {"temperature": 0}})
    command = [builds.tool("grpcurl"), "-plaintext", "-d", request, server.grpc, "numoe.v1.Inference/Generate"]
    reply = json_format.Parse(subprocess.check_output(command), GenerateReply())
    assert len(reply.token_ids) == 4
    assert reply.token_ids == server.client.generate("the", max_tokens=4, **GREEDY).token_ids
    services = subprocess.check_output([builds.tool("grpcurl"), "-plaintext", server.grpc, "list"], text=True).split()
    assert {"numoe.v1.Inference", "numoe.v1.Control", "grpc.health.v1.Health"} < set(services)


def test_health(server):
    with grpc.insecure_channel(server.grpc, rpc.CHANNEL_OPTIONS) as channel:
        for name in ("", "numoe.v1.Inference"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING
    assert [http_get(server.http, path)[0] for path in ("/live", "/health")] == [200, 200]


def test_status_shows_workers_that_hold_only_their_own_weights(server, granite):
    status = numoe_json("status", "--grpc", server.grpc)
    workers = status["workers"]
    assert [(w["name"], w["kind"], w["state"]) for w in workers] == [("cpu0", "cpu", "ready"), ("cpu1", "cpu", "ready")]
    assert sum(w["memory"]["packed"] for w in workers) < 1.06 * granite.gguf.stat().st_size
    for worker in workers:
        tasks = Path(f"/proc/{worker['pid']}/task").glob("*/status")
        assert any(f"Cpus_allowed_list:\t{worker['cpus'][0]}\n" in task.read_text() for task in tasks)
    assert NAME in numoe("status", "--grpc", server.grpc).stdout
