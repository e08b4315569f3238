"""Ollama's API, through its own client."""

import json

import ollama
import pytest

from tests.support.processes import serving
from tests.support.scripted import HI, call, write_scripted

PIECES = (
    "<think>",
    "Hm.",
    "</think>",
    "Good",
    " day",
    "<tool_call>",
    '{"name": "add", "arguments": {"a": 1}}',
    "</tool_call>",
)
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {}}}}}
BRIEF = {"num_predict": 5, "num_ctx": 4096}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving("-m", write_scripted(tmp_path_factory.mktemp("ollama") / "m.gguf", PIECES), "--temp", 0) as server:
        yield server


@pytest.fixture
def client(server):
    return ollama.Client(server.http)


def test_a_chat_is_the_same_whole_and_streamed(client):
    whole = client.chat("any", HI, tools=[ADD], think=True)
    assert (whole.message.thinking, whole.message.content, whole.done_reason) == ("Hm.", "Good day", "stop")
    assert [(each.function.name, each.function.arguments) for each in whole.message.tool_calls] == [("add", {"a": 1})]
    assert whole.eval_count == len(PIECES) + 1

    *pieces, last = client.chat("any", HI, tools=[ADD], think=True, stream=True)
    assert "".join(piece.message.content for piece in pieces) == "Good day"
    assert [each for piece in pieces for each in piece.message.tool_calls or ()] == whole.message.tool_calls
    assert (last.done, last.prompt_eval_count) == (True, whole.prompt_eval_count)
    assert not any(piece.done for piece in pieces)


def test_it_streams_lines_unless_it_is_told_not_to(server):
    reply = call(server.http, "/api/generate", {"prompt": "Hi", "options": BRIEF})
    events = [json.loads(line) for line in reply.text.splitlines()]
    assert reply.headers["Content-Type"] == "application/x-ndjson"
    assert "".join(event["response"] for event in events) == "Good day"
    assert events[-1]["done_reason"] == "length"


def test_results_reach_their_calls_although_neither_has_an_id(client, server):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("add", "sub")]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in ("sub", "add")]
    history = [*HI, {"role": "assistant", "tool_calls": calls}, *results]
    with_ids = [
        *HI,
        {"role": "assistant", "tool_calls": [{"id": name, "name": name, "arguments": {}} for name in ("add", "sub")]},
        *({"role": "tool", "tool_call_id": name, "content": name} for name in ("add", "sub")),
    ]
    assert client.chat("m", history).prompt_eval_count == len(server.client.tokenize_prompt(messages=with_ids))


def test_options_and_formats_are_obeyed(client):
    assert client.generate("m", "Hi", options={"stop": [" day"], "num_predict": -1}).response == "Good"
    raw = client.generate("m", "Hi", raw=True, think=False, options=BRIEF)
    assert (raw.prompt_eval_count, raw.response) == (2, "".join(PIECES[:5]))
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(client.chat("m", HI, format=schema, options={"num_predict": 500}).message.content) == {"a": 7}


def test_the_model_is_described(client, server):
    (listed,) = client.list().models
    assert (listed.model, listed.details.family, listed.details.quantization_level) == ("m.gguf", "llama", "F32")
    shown = client.show("m.gguf")
    assert shown.modelinfo["llama.context_length"] == client.ps().models[0].context_length == 8192
    assert shown.capabilities[:2] == ["completion", "tools"]
    assert call(server.http, "/api/version").json["version"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"context": [1]}, "context"), ({"options": {"temperature": "hot"}}, "temperature"), ({"suffix": "a"}, "middle")],
)
def test_an_error_has_ollamas_shape(server, body, cause):
    reply = call(server.http, "/api/generate", {"prompt": "Hi", **body})
    assert reply.status == 400
    assert cause in reply.json["error"]
