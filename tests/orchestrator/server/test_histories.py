"""A history that a client cannot change must never end its conversation."""

import itertools
import json
from dataclasses import replace

import pytest

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.requests.limits import TokenLimits
from numoe_orchestrator.requests.parser import RequestParser
from numoe_orchestrator.server.apis.chat_completions import ChatCompletion
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.server.json_bodies import parse_body
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from tests.support.scripted import CHATML, HI, write_scripted

STRICT = (
    "{% set turns = [] %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
    "{% if m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
    "{{ raise_exception('stray') }}{% endif %}"
    "{% if m.role not in ('system', 'tool') and not m.tool_calls %}{% do turns.append(m.role) %}{% endif %}{% endfor %}"
    "{% if turns != ['user', 'assistant'] * (turns | length // 2) + ['user'] %}"
    "{{ raise_exception('take turns') }}{% endif %}"
)
TWO_ROLES = "{% for m in messages if m.role not in ('user', 'assistant') %}{{ raise_exception('role') }}{% endfor %}"


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    vocabulary = load_tokenizer(write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf")).vocabulary
    parsers = {}

    def prompt_of(api, body, template=CHATML):
        if template not in parsers:
            chat = Chat(Tokenizer(replace(vocabulary, chat_template=template)))
            parsers[template] = RequestParser(
                chat, lambda: TokenLimits(999, 9999, ""), Defaults(pb.Sampling(), None, {})
            )
        parser = parsers[template]
        return parser.tokenizer.decode(parser.prompt_of(parse_body(json.dumps(body).encode(), api.takes).request()))

    yield prompt_of
    for parser in parsers.values():
        parser.chat.close()


def assistant(*content, **fields):
    return {"role": "assistant", "content": list(content), **fields}


def chat_call(arguments):
    return {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("api", "item", "shown"),
    [
        (
            ChatCompletion,
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "AAAA"}}]},
            "[image omitted]",
        ),
        (ChatCompletion, assistant(tool_calls=[chat_call('{"city": "Os')]), '{\\"city\\": \\"Os'),
        (ChatCompletion, assistant(tool_calls=[chat_call("[1]")]), "[1]"),
        (ChatCompletion, assistant(tool_calls=[chat_call('{"a": "x\\ud83d"}')]), '{"a": "x?"}'),
        (
            ChatCompletion,
            assistant(tool_calls=[{"type": "custom", "custom": {"name": "f", "input": "x"}}]),
            '{"input": "x"}',
        ),
        (ChatCompletion, assistant(function_call={"name": "f", "arguments": '{"a": 1}'}), '{"a": 1}'),
        (ChatCompletion, {"role": "user", "content": "cut \ud83d, whole \U0001f999"}, "cut ?, whole \U0001f999"),
        (Message, {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}, "[image omitted]"),
        (
            Message,
            assistant({"type": "web_search_tool_result", "content": {"error": 1}, "text": 5}),
            "[web_search_tool_result omitted]",
        ),
        (Message, assistant({"type": "tool_use", "name": "f", "input": "half"}), "half"),
        (Response, {"type": "computer_call_output", "output": {"image_url": "AAAA"}}, "[computer_call_output omitted]"),
        (Response, {"type": "web_search_call", "action": {}}, "assistant\n[web_search_call omitted]"),
        (Response, {"type": "function_call_output", "output": [{"type": "input_image"}]}, "[image omitted]"),
        (
            Response,
            {"type": "custom_tool_call", "name": "f", "namespace": "n", "input": "x"},
            '"n__f", "arguments": {"input": "x"}',
        ),
    ],
)
def test_what_the_model_cannot_read_is_shown_as_far_as_it_can_be(prompt_of, api, item, shown):
    prompt = prompt_of(api, {"input" if api is Response else "messages": [*HI, item, *HI]})
    assert shown in prompt
    assert "AAAA" not in prompt


@pytest.mark.parametrize("rule", [STRICT, STRICT + TWO_ROLES], ids=["order", "order and roles"])
def test_every_order_of_roles_reaches_a_strict_template_whole(prompt_of, rule):
    for roles in itertools.product(("system", "user", "assistant", "call", "tool"), repeat=3):
        messages = [{"role": role, "content": f"text{index}"} for index, role in enumerate(roles)]
        for message in messages:
            if message["role"] == "call":
                message.update(role="assistant", tool_calls=[chat_call("{}")])
        prompt = prompt_of(ChatCompletion, {"messages": messages, "continue_final_message": False}, rule + CHATML)
        assert prompt.index("text0") < prompt.index("text1") < prompt.index("text2"), roles


def test_a_template_may_join_any_default_to_its_text(prompt_of):
    template = (
        "{% for p in tools[0].function.parameters.properties.values() %}{{ 'default: ' + p.default + ';' }}{% endfor %}"
    )
    properties = {str(index): {"default": value} for index, value in enumerate([3, 0.5, None, True, ["a"], "b"])}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    prompt = prompt_of(ChatCompletion, {"messages": HI, "tools": tools}, template)
    assert prompt.replace("default: ", "") == '3;0.5;null;true;["a"];b;'
