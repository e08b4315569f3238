"""What one client, or a web page, must not be able to do or learn."""

import json
import ssl
import urllib.request

import grpc
import pytest
import trustme

from numoe import Client, InputError, rpc
from numoe.v1 import inference_pb2, inference_pb2_grpc
from tests.support.builds import HERE
from tests.support.processes import ANY_PORTS, refusal, serving
from tests.support.scripted import BODIES, call, write_scripted

PROMPT = list(range(100))
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf")


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (("--api-key", ""), {}, "a key is empty"),
        (("--api-key", "a,,b"), {}, "a key is empty"),
        ((), {"NUMOE_TOKEN": ""}, "NUMOE_TOKEN is set, but is empty"),
        (("--tls-client-ca", ""), {}, "--tls-client-ca is empty"),
        ((), {"NUMOE_TLS_CERT": ""}, "NUMOE_TLS_CERT is set"),
        (("--api-key", "a,b"), {"NUMOE_WORKER_TOKEN": "b"}, "NUMOE_WORKER_TOKEN must differ"),
        (("--api-key", "a,b"), {"NUMOE_ADMIN_TOKEN": "b"}, "NUMOE_ADMIN_TOKEN must differ"),
        (("--cors-origin", "example.org"), {}, "not an origin"),
    ],
)
def test_a_guard_that_would_be_off_by_accident_is_refused(model, flags, env, cause):
    assert cause in refusal("serve", "-m", model, *ANY_PORTS, *flags, machine=HERE.with_env(**env))


@pytest.mark.parametrize("env", [{"NUMOE_TOKEN": "for-clients"}, {"NUMOE_WORKER_TOKEN": ""}], ids=str)
def test_a_clients_key_does_not_guard_a_worker(env):
    assert "NUMOE_WORKER_TOKEN" in refusal("worker", "--listen", "127.0.0.1:0", machine=HERE.with_env(**env))


def test_each_key_and_each_salt_has_a_cache_of_its_own(model):
    def over_grpc(key, **fields):
        with Client(server.grpc, token=key) as client:
            return client.generate(token_ids=PROMPT, max_tokens=1, **fields).usage.cached_tokens

    def over_http(key, **fields):
        reply = call(server.http, "/v1/completions", {"prompt": PROMPT, "max_tokens": 1, **fields}, x_api_key=key)
        return json.loads(reply.text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving("-m", model, "--api-key", "a, b", "--api-key", "c") as server:
        with Client(server.grpc, token="c") as scorer:
            scorer.score(PROMPT)
        assert [over_grpc("a"), over_http("a"), over_http("b"), over_grpc("b"), over_grpc("c")] == [0, 96, 0, 96, 96]
        salted = [over_http("a", cache_salt="x"), over_grpc("a", cache_salt="x"), over_http("b", cache_salt="x")]
        assert salted == [0, 96, 0]
        with pytest.raises(InputError, match="missing or wrong"):
            over_grpc("a, b")


def test_each_client_certificate_has_a_cache_of_its_own(model, tmp_path):
    def over_http(certificate):
        context = ssl.create_default_context(cafile=ca)
        certificate.configure_cert(context)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
        with urllib.request.build_opener(*handlers).open(f"https://{server.http}/v1/completions", body) as reply:
            return json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(certificate):
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        with grpc.secure_channel(
            server.grpc, grpc.ssl_channel_credentials(ca.read_bytes(), *pair), rpc.CHANNEL_OPTIONS
        ) as channel:
            request = inference_pb2.GenerateRequest(token_ids=PROMPT, max_tokens=1)
            return inference_pb2_grpc.InferenceStub(channel).Generate(request).usage.cached_tokens

    authority, ca, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    first, second = authority.issue_cert("first"), authority.issue_cert("second")
    with serving("-m", model, "--tls-cert", own, "--tls-key", own, "--tls-client-ca", ca) as server:
        assert [over_http(first), over_grpc(first), over_grpc(second), over_http(second)] == [0, 96, 0, 96]


def test_without_a_key_only_local_and_listed_pages_may_call(model):
    def from_page(origin, **fields):
        reply = call(server.http, CHAT, BODIES[CHAT] | fields, Origin=origin)
        return reply.status, reply.headers["Access-Control-Allow-Origin"]

    with serving("-m", model, "--cors-origin", "HTTPS://Chat.example/", "--metrics-listen", "127.0.0.1:0") as server:
        for origin in ("http://localhost:3000", "http://127.0.0.1", "http://[::1]:1", "https://chat.example"):
            assert from_page(origin) == from_page(origin, stream=True) == (200, origin)
            assert from_page(origin, n=0) == (400, origin)
        for origin in (
            "https://evil.example",
            "null",
            "http://localhost.evil.example",
            "http://chat.example",
            "http://[",
        ):
            assert from_page(origin) == (403, None)
        hosts = {"localhost:1": 200, "chat.example": 200, "evil.example": 403, "127.0.0.1.evil.example:8080": 403}
        for address, path in ((server.http, "/v1/models"), (server.metrics, "/metrics")):
            assert {host: call(address, path, Host=host).status for host in hosts} == hosts


def test_with_a_key_a_page_needs_it_but_a_preflight_does_not(model, tmp_path):
    (file := tmp_path / "d.yaml").write_text(f"model: {model}\nserve: {{cors_origins: [https://chat.example]}}")
    asks = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key"}
    with serving("-f", file, "--api-key", "k") as server:
        reply = call(server.http, CHAT, method="OPTIONS", Origin="https://chat.example", **asks)
        assert (reply.status, reply.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
        assert call(server.http, CHAT, method="OPTIONS", Origin="https://evil.example", **asks).status == 403
        assert call(server.http, CHAT, BODIES[CHAT], Origin="https://chat.example").status == 401
        reply = call(
            server.http, CHAT, BODIES[CHAT], Origin="https://evil.example", Host="proxy.example", x_api_key="k"
        )
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, None)
