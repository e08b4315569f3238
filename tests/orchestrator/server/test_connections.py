"""Connections that are too many, or that never say anything."""

import socket
from contextlib import ExitStack

import psutil

from tests.support import builds
from tests.support.processes import http_get, serving, wait_until, with_patch


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.http.rpartition(":")[2])), timeout=20)


def test_headers_that_never_end(granite, tmp_path):
    machine = with_patch(tmp_path, "from numoe_orchestrator.server import connections; connections.IDLE_SECONDS = 1")
    with serving("-m", granite.gguf, machine=machine) as server, connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n")
        assert connection.recv(100) == b""


def test_the_usual_limit_of_open_files_is_raised(granite):
    machine = builds.Machine(prefix=("prlimit", "--nofile=128:2048"))
    with serving("-m", granite.gguf, machine=machine) as server, ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(server))
        assert http_get(server.http, "/health")[0] == 200


def test_connections_beyond_a_hard_limit_are_refused(granite):
    machine = builds.Machine(prefix=("prlimit", "--nofile=700"))
    with serving("-m", granite.gguf, machine=machine) as server:
        with ExitStack() as stack:
            connections = [stack.enter_context(connect(server)) for _ in range(750)]
            assert connections[-1].recv(100).startswith(b"HTTP/1.1 503")
            assert server.client.generate("a", max_tokens=1, ignore_eos=True).token_ids
        wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) < 20)
        assert http_get(server.http, "/health")[0] == 200
    assert len(server.log) < 1000
