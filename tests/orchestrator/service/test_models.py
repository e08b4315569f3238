"""Several models behind one port: loading, leaving, taking turns, and what is said of them."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ollama
import openai
import psutil
import pytest

from numoe import Client
from numoe.errors import UnknownModelError
from numoe_orchestrator.service import arrangement
from numoe_orchestrator.service.arrangement import fit_together
from tests.support import builds
from tests.support.plans import header, machine, planned
from tests.support.processes import http_get, numoe_json, serving, wait_until
from tests.support.scripted import HI, call, write_scripted

REPLIES = {"ann": "I am Ann", "bob": "I am Bob", "cy": "I am Cy"}
QUICK = ("--gpu", "none", "--temp", 0)
ADMIN = builds.HERE.with_env(NUMOE_ADMIN_TOKEN="admin")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for name, reply in REPLIES.items():
        write_scripted(folder / f"{name}.gguf", (reply[:4], reply[4:]))
    (folder / "broken.gguf").write_text("<html>Not found</html>")
    return folder


@pytest.fixture(scope="module")
def one_at_a_time(folder):
    with serving("--models-dir", folder, "--models-max", 1, *QUICK, machine=ADMIN) as server:
        yield server


@pytest.fixture(scope="module")
def two_at_a_time(folder):
    with serving("--models-dir", folder, "--models-max", 2, "--metrics", *QUICK) as server:
        yield server


def loaded(server):
    return {model.name for model in server.client.status().models if model.state != "unloaded"}


def reply_of(server, name):
    return server.client.generate(messages=HI, model=name).text


def long_stream(server, name, tokens=8000):
    stream = server.client.stream(token_ids=[5], max_tokens=tokens, ignore_eos=True, model=name)
    assert next(stream).model == name
    return stream


@pytest.mark.parametrize(("fixture", "most"), [("one_at_a_time", 1), ("two_at_a_time", 2)])
def test_both_clients_chat_with_two_models_in_turn(request, fixture, most):
    server = request.getfixturevalue(fixture)
    open_ai = openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none")
    for name in ("ann", "bob"):
        reply = open_ai.chat.completions.create(model=name, messages=HI)
        assert (reply.model, reply.choices[0].message.content) == (name, REPLIES[name])
    loads = server.metric("numoe_model_loads_total")
    for name in ("ann", "bob"):
        assert ollama.Client(server.http).chat(name, HI).message.content == REPLIES[name]
    assert server.metric("numoe_model_loads_total") - loads == (2 if most == 1 else 0)
    assert [model.model for model in ollama.Client(server.http).ps().models] == ["ann", "bob"][-most:]
    assert [model.id for model in open_ai.models.list()] == ["ann", "bob", "broken", "cy"]
    assert [child.name() for child in psutil.Process(server.process.pid).children()].count("numoe-worker") == most


def test_the_least_recently_used_idle_model_leaves(two_at_a_time):
    for name in ("ann", "bob", "ann", "cy"):
        reply_of(two_at_a_time, name)
    assert loaded(two_at_a_time) == {"ann", "cy"}


def test_a_stream_is_never_cut_and_later_requests_wait_their_turn(one_at_a_time):
    stream = long_stream(one_at_a_time, "ann")
    with ThreadPoolExecutor() as pool:
        names = ["bob", "ann", "bob", "cy"]
        replies = pool.map(lambda name: reply_of(one_at_a_time, name), names)
        assert list(stream)[-1].usage.completion_tokens == 8000
        assert list(replies) == [REPLIES[name] for name in names]
    assert len(loaded(one_at_a_time)) == 1


@pytest.mark.slow
def test_loaded_models_take_turns(two_at_a_time):
    """Each reply must be under way before the other has ended."""
    reply_of(two_at_a_time, "bob")
    streams = {name: long_stream(two_at_a_time, name) for name in ("ann", "bob")}
    assert two_at_a_time.metric("numoe_num_requests_running") == 2
    for stream in streams.values():
        assert list(stream)[-1].usage.completion_tokens == 8000


@pytest.mark.parametrize("name", ["dan", "../ann", "ann.gguf/..", "/etc/passwd", "ibm-granite/granite", ""])
def test_an_unknown_name_is_a_404_that_lists_the_models(two_at_a_time, name):
    for path in ("/v1/chat/completions", "/v1/messages", "/api/chat", "/v1/embeddings", "/api/show"):
        reply = call(two_at_a_time.http, path, {"model": name, "messages": HI})
        assert reply.status == 404
        assert "The models are: ann, bob, broken, cy." in reply.text
    with pytest.raises(UnknownModelError, match="ann, bob"):
        reply_of(two_at_a_time, name)


def test_a_broken_file_is_named_and_sends_no_other_model_away(one_at_a_time):
    assert reply_of(one_at_a_time, "ANN.gguf") == REPLIES["ann"]
    reply = call(one_at_a_time.http, "/v1/chat/completions", {"model": "broken", "messages": HI})
    assert reply.status == 500
    assert "broken cannot be loaded" in reply.text
    assert loaded(one_at_a_time) == {"ann"}
    assert http_get(one_at_a_time.http, "/health")[0] == 200
    assert len(ollama.Client(one_at_a_time.http).list().models) == 4


def test_status_and_metrics_say_which_model(two_at_a_time):
    server = two_at_a_time
    before = server.metric("numoe_requests_rejected_total", model_name="", reason="invalid")
    for name in ("bob", "ann"):
        reply_of(server, name)
    call(server.http, "/v1/chat/completions", {"model": "dan", "messages": HI})
    status = numoe_json("status", "--grpc", server.grpc, "-m", "bob")
    assert (status["model"], len(status["workers"])) == ("bob", 1)
    assert {"name": "cy", "state": "unloaded"} in status["models"]
    assert server.client.status().model == "ann"
    for name in ("ann", "bob"):
        assert server.metric("numoe_worker_up", model_name=name, worker="cpu0") == 1
        assert server.metric("numoe_generation_tokens_total", model_name=name) >= 3
        assert server.metric("llamacpp:tokens_predicted_total", model_name=name) >= 3
    assert server.metric("numoe_state", model_name="cy", state="unloaded") == 1
    assert server.metric("numoe_requests_rejected_total", model_name="", reason="invalid") == before + 1
    lines = [line.rpartition(" ")[0] for line in http_get(server.http, "/metrics")[1].splitlines()]
    assert len(lines) == len(set(lines))


def test_what_apply_has_changed_outlasts_a_reload(one_at_a_time, folder):
    with Client(one_at_a_time.grpc, token="admin", model="cy") as admin:
        assert admin.apply(json.dumps({"model": {"source": str(folder / "cy.gguf"), "context": 96}})).context == 96
        for name in ("ann", "cy"):
            assert reply_of(one_at_a_time, name) == REPLIES[name]
        assert admin.status().context == 96
    assert str(folder) in one_at_a_time.client.export()


def test_ollama_loads_and_unloads_on_request(two_at_a_time):
    client = ollama.Client(two_at_a_time.http)
    assert client.generate("cy").done_reason == "load"
    assert "cy" in loaded(two_at_a_time)
    assert client.generate("cy", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "cy" not in loaded(two_at_a_time))


def test_one_model_sleeps_and_wakes_under_any_name(folder):
    with serving("-m", folder / "ann.gguf", "--sleep-idle-seconds", 1, *QUICK) as server:
        assert call(server.http, "/props").json["model_alias"] == "ann.gguf"
        wait_until(lambda: call(server.http, "/props").json["is_sleeping"] and call(server.http, "/slots").json == [])
        assert psutil.Process(server.process.pid).children() == []
        assert http_get(server.http, "/health")[0] == 200
        assert reply_of(server, "whatever") == REPLIES["ann"]
        assert server.metric("numoe_model_loads_total") >= 2


def test_a_killed_worker_of_one_model_leaves_the_other_alone(two_at_a_time):
    pids = {}
    for name in ("ann", "bob"):
        reply_of(two_at_a_time, name)
        with Client(two_at_a_time.grpc, model=name) as client:
            pids[name] = client.status().workers[0].pid
    stream = long_stream(two_at_a_time, "ann")
    os.kill(pids["ann"], signal.SIGKILL)
    assert reply_of(two_at_a_time, "bob") == REPLIES["bob"]
    assert list(stream)[-1].usage.completion_tokens == 8000
    assert two_at_a_time.client.status().workers[0].pid not in (0, pids["ann"])
    assert two_at_a_time.metric("numoe_worker_restarts_total", model_name="bob") == 0


def test_a_second_service_says_that_its_cores_are_taken_and_does_not_pin_its_threads(folder):
    def pinned_threads(server):
        threads = psutil.Process(server.client.status().workers[0].pid).threads()
        return sum(len(os.sched_getaffinity(thread.id)) == 1 for thread in threads)

    own_group = builds.HERE.with_env(NUMOE_CORE_GROUP=f"two-{os.getpid()}")
    flags = ("-m", folder / "ann.gguf", *QUICK)
    with serving(*flags, machine=own_group) as first, serving(*flags, machine=own_group) as second:
        if first.client.status().workers[0].threads < 2:
            pytest.skip("this needs two cores")
        assert reply_of(second, "") == REPLIES["ann"]
        assert pinned_threads(first) >= 2
        assert pinned_threads(second) == 0
    assert "Another numoe" not in first.log
    assert "Another numoe is using CPUs" in second.log


def test_models_fit_together_only_with_their_whole_contexts(monkeypatch):
    hardware = machine([(8, 8)], gpus=[4])
    monkeypatch.setattr(arrangement, "read_hardware", lambda: hardware)
    small = header(layers=6)
    on_cpu = planned(hardware, small, gpu_layers=0, no_host=True)
    on_gpu = planned(hardware, small, gpu_layers="all", no_host=True)
    long_context = planned(hardware, small, context=300_000, gpu_layers=0, no_host=True)
    assert fit_together(on_cpu, [on_cpu, on_gpu])
    assert not fit_together(on_cpu, [on_cpu, on_cpu, on_cpu])
    assert not fit_together(on_gpu, [on_gpu])
    assert not fit_together(on_cpu, [long_context])
    monkeypatch.setattr(arrangement, "read_hardware", lambda: replace(hardware, memory=1 << 30))
    assert not fit_together(on_cpu, [on_gpu])
