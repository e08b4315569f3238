"""The queue, deadlines, slow readers and draining."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from benchmarks import soak
from numoe import BusyError, Client, NumoeError, UnavailableError
from tests.support.processes import ANY_PORTS, http_get, serving, start, wait_until, with_patch

ENDLESS = {"prompt": "the", "ignore_eos": True}
SLOW = ("--isa", "portable", "--draft-max", 0)


def completion(server, **options):
    client = openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0)
    return client.completions.create(model="any", prompt="the", extra_body={"ignore_eos": True}, **options)


def test_a_full_queue_refuses_and_a_place_comes_back(granite):
    with serving("-m", granite.gguf, *SLOW, "-np", 1, "--max-queue", 1) as server:
        running, waiting = server.client.stream(**ENDLESS), None
        next(running)
        waiting = completion(server, stream=True)
        with pytest.raises(BusyError):
            server.client.generate("a")
        with pytest.raises(openai.RateLimitError):
            completion(server)
        waiting.close()
        wait_until(lambda: server.metric("numoe_request_success_total", finished_reason="abort") == 1)
        with Client(server.grpc, timeout=0.3) as hurried, pytest.raises(NumoeError, match="Deadline"):
            hurried.generate("a")
        running.close()
        wait_until(lambda: server.metric("numoe_request_success_total", finished_reason="abort") == 3)
        assert completion(server, max_tokens=1).usage.completion_tokens == 1


def test_the_services_own_deadline(granite):
    with serving("-m", granite.gguf, *SLOW, "--request-timeout", 1) as server, ThreadPoolExecutor() as pool:
        calls = [
            lambda: server.client.generate(**ENDLESS),
            lambda: completion(server),
            lambda: list(completion(server, stream=True)),
        ]
        errors = [future.exception() for future in [pool.submit(call) for call in calls]]
        assert all("limit of 1 s" in str(error) for error in errors)
        assert (errors[0].__cause__.code().name, errors[1].status_code) == ("DEADLINE_EXCEEDED", 504)
        wait_until(lambda: server.metric("numoe_kv_cache_usage_perc") == 0)


def raw_stream(server, window=None, **fields):
    body, client = json.dumps(ENDLESS | fields | {"stream": True}), socket.socket()
    if window:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    client.settimeout(30)
    client.connect(("127.0.0.1", int(server.http.rpartition(":")[2])))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {server.http}\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client


def impatient(folder, times=1):
    return with_patch(
        folder,
        "from numoe_orchestrator.server import event_stream as r; r.STALL_SECONDS, r.KEEP_ALIVE_SECONDS = 0.5, 0.1; "
        f"r.Translation.keep_alive *= {times}",
    )


def test_a_waiting_stream_is_kept_alive(granite, tmp_path):
    with serving("-m", granite.gguf, *SLOW, "-np", 1, machine=impatient(tmp_path)) as server:
        next(running := server.client.stream(**ENDLESS))
        with raw_stream(server, max_tokens=1) as waiting, waiting.makefile() as reply:
            assert next(line for line in reply if line.startswith((":", "data"))) == ": keep-alive\n"
            running.close()
            assert "data: [DONE]\n" in itertools.islice(reply, 1000)


def test_a_stream_that_is_not_read_is_dropped(granite, tmp_path):
    with (
        serving("-m", granite.gguf, "-np", 16, "-c", 65536, machine=impatient(tmp_path)) as server,
        raw_stream(server, window=4096, n=16, logprobs=20),
    ):
        wait_until(lambda: server.metric("numoe_request_success_total", finished_reason="abort") == 16, 60)
        assert server.client.generate(**ENDLESS, max_tokens=1).usage.completion_tokens == 1


def test_so_is_one_whose_keep_alives_are_not_read(granite, tmp_path):
    with serving("-m", granite.gguf, *SLOW, "-np", 1, machine=impatient(tmp_path, times=100_000)) as server:
        next(running := server.client.stream(**ENDLESS, n=16))
        with raw_stream(server, window=4096):
            wait_until(lambda: server.metric("numoe_request_success_total", finished_reason="abort") == 1)
        running.close()


def test_a_fault_of_the_services_own_ends_a_stream_with_an_error(granite, tmp_path):
    machine = with_patch(
        tmp_path, "from numoe_orchestrator.requests import output; del output.OutputProcessor._timings"
    )
    with start("serve", "--json", *ANY_PORTS, "-m", granite.gguf, machine=machine) as process:
        server = SimpleNamespace(http=json.loads(process.stdout.readline())["http"])
        with pytest.raises(openai.APIError, match="log says why"):
            list(completion(server, stream=True, max_tokens=3, timeout=10))
        process.terminate()
        assert "_timings" in process.finish(30)[1]


def test_sigterm_lets_requests_finish_for_a_time_and_takes_no_more(granite):
    with serving("-m", granite.gguf, *SLOW, "--drain-timeout", 4) as server:
        short, endless = server.client.stream(**ENDLESS, max_tokens=200), server.client.stream(**ENDLESS, n=8)
        pieces = [next(short), next(endless)]
        server.process.terminate()
        wait_until(lambda: server.client.status().state == "draining")
        assert [http_get(server.http, path)[0] for path in ("/health", "/live")] == [503, 200]
        with pytest.raises(UnavailableError, match="stopping"):
            server.client.generate("a")
        assert [pieces[0], *short][-1].usage.completion_tokens == 200
        with pytest.raises(UnavailableError):
            list(endless)
        assert server.process.wait(30) == 0


def test_many_unruly_clients(granite):
    with serving("-m", granite.gguf, "-c", 1024, "-np", 12, "--max-queue", 12) as server:
        outcome = soak.run(server.grpc, server.http, server.process.pid, clients=32, seconds=8)
    assert not outcome.faults
    assert {"answer", "cancelled", "refused as bad"} <= set(outcome.endings)
