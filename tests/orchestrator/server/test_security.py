"""Every call to every port, without the right token or certificate."""

import ssl
import urllib.error
import urllib.request

import grpc
import pytest
import trustme
from grpc_reflection.v1alpha import reflection_pb2

from numoe import rpc
from numoe.v1 import control_pb2, inference_pb2, worker_pb2
from tests.support import builds
from tests.support.faults import deployment, remote_workers
from tests.support.processes import ANY_PORTS, http_get, numoe, numoe_json, refusal, serving

TOKENS = {"NUMOE_TOKEN": "for-clients", "NUMOE_WORKER_TOKEN": "for-workers", "NUMOE_ADMIN_TOKEN": "for-admins"}
HEALTH, APPLY = "/grpc.health.v1.Health/Check", "/numoe.v1.Control/Apply"
PATHS = ("/metrics", "/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/x")


def methods(*modules):
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    return [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]


FOR_ADMINS = [f"/numoe.v1.Control/{name}" for name in ("Apply", "Rehearse", "Export")]
PUBLIC, PRIVATE = methods(inference_pb2, control_pb2, reflection_pb2), methods(worker_pb2)


def status_of(channel, method, token=None):
    try:
        list(channel.stream_stream(method)(iter([b""]), metadata=rpc.credentials(token), timeout=30))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_each_token_opens_only_its_own_calls(granite, tmp_path):
    machine = builds.HERE.with_env(**TOKENS)
    with remote_workers(tmp_path, 1, machine=machine) as (worker,):
        file = deployment(tmp_path, granite.gguf, [{}, {"address": worker.address}])
        with serving("-f", file, machine=machine) as server:
            for address, calls in ((server.grpc, PUBLIC), (worker.address, PRIVATE)):
                with grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
                    for method in calls:
                        right = (
                            "for-admins"
                            if method in FOR_ADMINS
                            else "for-clients"
                            if calls is PUBLIC
                            else "for-workers"
                        )
                        wrong = {None, "for-", *TOKENS.values()} - {right}
                        assert {status_of(channel, method, token) for token in wrong} == {"UNAUTHENTICATED"}, method
                    assert (
                        status_of(channel, calls[0], "for-clients" if calls is PUBLIC else "for-workers")
                        != "UNAUTHENTICATED"
                    )
                    assert calls is PRIVATE or status_of(channel, HEALTH) == "OK"
            assert {http_get(server.http, path, token)[0] for path in PATHS for token in (None, "for-admins")} == {401}
            assert [http_get(server.http, path)[0] for path in ("/live", "/health", "/")] == [200] * 3
            status, metrics = http_get(server.http, "/metrics", "for-clients")
        assert (status, "for-" in metrics + server.log) == (200, False)
        assert "token is missing or wrong" in refusal("run", "-p", "a", "-f", file)


def test_the_scheme_has_no_case_but_the_token_has():
    offers = ("Bearer key", "bearer key", "Bearer KEY", "Basic key", "key")
    assert [rpc.is_authorised([("authorization", offer)], "key") for offer in offers] == [True] * 2 + [False] * 3


def test_without_an_admin_token_nobody_may_apply(granite):
    with serving("-m", granite.gguf) as server, grpc.insecure_channel(server.grpc, rpc.CHANNEL_OPTIONS) as channel:
        assert {status_of(channel, APPLY, token) for token in (None, "None")} == {"UNAUTHENTICATED"}


def test_mutual_tls_on_every_port_and_metrics_on_their_own(granite, tmp_path):
    def get(address, path, certificate=None):
        context = ssl.create_default_context(cafile=ca)
        if certificate:
            certificate.configure_cert(context)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        try:
            return opener.open(f"https://{address}{path}", timeout=10).status
        except OSError as error:
            return getattr(error, "code", "refused")

    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    own, forged = authority.issue_cert("127.0.0.1"), trustme.CA().issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca)
    own.private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("--tls-cert", pem, "--tls-key", pem, "--tls-ca", ca, "--tls-client-ca", ca)
    with remote_workers(tmp_path, 1, *tls) as (worker,):
        file = deployment(tmp_path, granite.gguf, [{}, {"address": worker.address}])
        with serving("-f", file, *tls, "--metrics-listen", "127.0.0.1:0") as server:
            assert numoe_json("status", "--grpc", server.grpc, *tls)["state"] == "serving"
            pairs = ((None, None), (forged.private_key_pem.bytes(), forged.cert_chain_pems[0].bytes()))
            for address, method in ((server.grpc, PUBLIC[0]), (worker.address, PRIVATE[0])):
                channels = [
                    grpc.secure_channel(
                        address, grpc.ssl_channel_credentials(ca.read_bytes(), *pair), rpc.CHANNEL_OPTIONS
                    )
                    for pair in pairs
                ]
                for channel in (*channels, grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS)):
                    with channel:
                        assert status_of(channel, method) == "UNAVAILABLE"
            assert [get(server.http, "/v1/models", each) for each in (own, None, forged)] == [200, "refused", "refused"]
            assert [get(server.metrics, path) for path in ("/metrics", "/health", "/v1/models")] == [200, 200, 404]
            assert get(server.http, "/metrics", own) == 404
        assert numoe("run", "-p", "a", "-n", 1, "-f", file, *tls).returncode == 0
    assert "not a PEM certificate" in refusal("serve", "-m", granite.gguf, "--tls-cert", ca, "--tls-key", ca)


@pytest.mark.parametrize("words", ["serve --grpc 0.0.0.0:0", "serve --host ::", "worker --listen 0.0.0.0:0"])
def test_listening_beyond_loopback_must_be_guarded_or_asked_for_by_name(granite, words):
    command, *flags = words.split()
    assert "--insecure-no-auth" in refusal(
        command, *(("-m", granite.gguf, *ANY_PORTS) if command == "serve" else ()), *flags
    )
