"""The kinds of tool that coding agents offer, through OpenAI's own client."""

import json

import openai
import pytest

from tests.support.processes import serving, with_patch
from tests.support.scripted import BODIES, HI, call, said_everywhere, write_scripted

PIECES = ["<tool_call>", '{"name": "files__patch", ', '"arguments": {"input": "one', '\\ntwo"}}', "</tool_call>"]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: LINE"},
}
FILES = {"type": "namespace", "name": "files", "description": "", "tools": [PATCH]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        "-m", write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf", PIECES), "-t", 1, "--temp", 0
    ) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="any", max_retries=0) as client:
        yield client


def test_a_free_text_tool_in_a_namespace(client):
    events = list(client.responses.create(model="m", input="Hi", tools=[FILES, {"type": "web_search"}], stream=True))
    assert (
        "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == "one\ntwo"
    )
    for response in (events[-1].response, client.responses.create(model="m", input="Hi", tools=[FILES])):
        (item,) = response.output
        assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "files", "patch", "one\ntwo")


def test_a_free_text_tool_in_chat_completions(client, server):
    tools = [
        {"type": "custom", "custom": {"name": "files__patch", "format": {"grammar": {"definition": "start: LINE"}}}}
    ]
    (tool_call,) = client.chat.completions.create(model="m", messages=HI, tools=tools).choices[0].message.tool_calls
    assert (tool_call.type, tool_call.custom.name, tool_call.custom.input) == ("custom", "files__patch", "one\ntwo")
    assert "start: LINE" in call(server.http, "/apply-template", {"messages": HI, "tools": tools}).json["prompt"]


def test_a_streamed_call_is_the_same_on_every_api(server):
    tool = {"name": "files__patch", "parameters": {"type": "object"}}
    assert said_everywhere(server, [tool]) == ("", [{"input": "one\ntwo"}])


def test_allowed_tools(client):
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    functions = [{"name": name, "parameters": nothing} for name in ("files__patch", "other")]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]}
    tools = [{"type": "function", **function} for function in functions]
    options = {"model": "m", "parallel_tool_calls": False}
    assert client.responses.create(input="Hi", tools=tools, tool_choice=choice, **options).output[0].name == "other"

    tools = [{"type": "function", "function": function} for function in functions]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    reply = client.chat.completions.create(messages=HI, tools=tools, tool_choice=choice, **options)
    assert [each.function.name for each in reply.choices[0].message.tool_calls] == ["other"]
    with pytest.raises(openai.BadRequestError, match="'other' is not among"):
        client.chat.completions.create(messages=HI, tools=tools[:1], tool_choice=choice, **options)


def test_a_silent_response_is_kept_alive_with_events(granite, tmp_path):
    machine = with_patch(
        tmp_path, "from numoe_orchestrator.server import event_stream as e; e.KEEP_ALIVE_SECONDS = 0.001"
    )
    with serving("-m", granite.gguf, machine=machine) as server:
        reply = call(
            server.http,
            "/v1/responses",
            BODIES["/v1/responses"] | {"stream": True, "max_tokens": 200, "ignore_eos": True},
        )
    assert [event["type"] for event in reply.events].count("response.in_progress") > 1
    assert [event["sequence_number"] for event in reply.events] == list(range(len(reply.events)))
    assert "keep-alive" not in json.dumps(reply.text)
