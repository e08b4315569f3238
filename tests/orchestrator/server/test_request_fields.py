"""A field that would change the answer is obeyed, or refused by name."""

import json
import socket

import pytest

from numoe.errors import InputError
from numoe_orchestrator.server.apis.chat_completions import ChatCompletion
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.server.apis.text_completions import TextCompletion
from tests.support.processes import serving, wait_until
from tests.support.scripted import BODIES, HI, call, said_everywhere, write_scripted

APIS = {
    ChatCompletion: {"messages": HI},
    Message: {"messages": HI},
    Response: {"input": HI},
    TextCompletion: {"prompt": "Hi"},
}


def request_of(api, **fields):
    return api.takes.model_validate_json(json.dumps(APIS[api] | fields)).request()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving("-m", write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf"), "-t", 1) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar_lazy": True},
        {"lora": [{"id": 0, "scale": 1}]},
        {"functions": [{"name": "f"}]},
        {"function_call": {"name": "f"}},
        {"min_tokens": 5},
        {"guided_regex": "a+"},
        {"guided_choice": ["a"]},
        {"structured_outputs": {"regex": "a"}},
        {"dynatemp_range": 0.5},
        {"mirostat_mode": 2},
        {"skip_special_tokens": False},
        {"chat_template": "{{ 1 }}"},
        {"modalities": ["text", "audio"]},
        {"suffix": "end"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_api_refuses_by_name(fields):
    for api in APIS:
        with pytest.raises(InputError, match=next(iter(fields))):
            request_of(api, **fields)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Response, {"stop": ["a"]}),
        (Response, {"top_logprobs": 2}),
        (Message, {"n": 2}),
        (ChatCompletion, {"echo": True}),
        (Message, {"response_format": {"type": "json_object"}}),
        (ChatCompletion, {"stop_sequences": ["a"]}),
        (ChatCompletion, {"system": "Be brief."}),
        (ChatCompletion, {"add_generation_prompt": False}),
        (TextCompletion, {"tools": [{}]}),
    ],
)
def test_another_apis_field_is_refused(api, fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        request_of(api, **fields)


def test_fields_that_change_nothing_pass():
    idle = {"grammar": "", "lora": [], "min_tokens": 0, "tfs_z": 1.0, "dynatemp_range": 0, "n": 1, "echo": None}
    idle |= {
        "adaptive_target": -1,
        "n_predict": -1,
        "user": "u",
        "store": False,
        "cache_prompt": True,
        "brand_new": {"a": 1},
    }
    for api in APIS:
        plain, with_idle = request_of(api), request_of(api, **idle)
        with_idle.ClearField("n")
        assert with_idle == plain


def test_a_refusal_has_the_status_400(server):
    for path, body in BODIES.items():
        reply = call(server.http, path, body | {"min_tokens": 2})
        assert (reply.status, "min_tokens" in json.loads(reply.text)["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "name", ["n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"]
)
def test_each_name_for_the_length(server, name):
    assert said_everywhere(server, **{name: 1}) == ("Good", [])


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"const": 7}},
        {"guided_json": '{"const": 7}'},
        {"output_format": {"type": "json_schema", "schema": {"const": 7}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_name_for_a_schema(server, fields):
    assert said_everywhere(server, **fields) == ("7", [])


def test_thinking_has_one_meaning_on_every_api():
    for api in (ChatCompletion, Message, Response):
        for off in ({"enable_thinking": False}, {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}):
            assert json.loads(request_of(api, **off).chat_template_kwargs) == {"enable_thinking": False}
        assert request_of(api, thinking={"type": "enabled", "budget_tokens": 9}).reasoning_budget == 9
    assert "high" in request_of(Message, output_config={"effort": "high"}).chat_template_kwargs


def test_a_failed_tool_says_so():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No such file", "is_error": True}
    assert (
        request_of(Message, messages=[{"role": "user", "content": [result]}]).messages[0].content
        == "Error: No such file"
    )


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_the_billing_line_is_dropped(line_end):
    billing = "x-anthropic-billing-header: cch=1;"
    for system in (
        f"{billing}{line_end}Be brief.",
        [{"type": "text", "text": text} for text in (billing, "Be brief.")],
    ):
        assert request_of(Message, system=system).messages[0].content == "Be brief."


def test_a_request_whose_client_has_gone_stops(granite):
    body = json.dumps({"prompt": [5, 6], "ignore_eos": True, "max_tokens": 4000}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with serving("-m", granite.gguf, "-np", 1) as server:
        host, _, port = server.http.rpartition(":")
        for _ in range(256):
            with socket.create_connection((host, int(port))) as connection:
                connection.sendall(head + body)
        server.client.generate(token_ids=[5], max_tokens=1)
        wait_until(
            lambda: server.metric("numoe_num_requests_running") + server.metric("numoe_num_requests_waiting") == 0
        )
        assert server.metric("numoe_request_success_total", finished_reason="length") == 1
