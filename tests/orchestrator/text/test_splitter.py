"""Reasoning, text and tool calls, however the text is cut."""

import json
from dataclasses import replace

import pytest
from tokenizers import AddedToken

from numoe_orchestrator.text.grammar.grammar import Grammars, SchemaAnswer
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import Call
from numoe_orchestrator.text.tool_calls.formats import HERMES, format_of
from numoe_orchestrator.text.tool_calls.splitters import splitter_for

CALL = Call("f", {"text": "a</tool_call>\n}"})
JSON = json.dumps(CALL._asdict())
TOOLS = {"tools": {"f": {}}}


@pytest.mark.parametrize(
    ("options", "said", "reasoning", "text", "calls"),
    [
        ({}, " a <think> <b", "", " a <think> <b", 0),
        ({}, "\n<think>\na\n\nb\n</think>\n\nc \n d", "a\n\nb", "c \n d", 0),
        ({"prompt_end": "<think>\n"}, "\na</think>b", "a", "b", 0),
        ({}, "<think>a</th", "a</th", "", 0),
        ({}, "<thi", "", "<thi", 0),
        ({}, f"<tool_call>{JSON}", "", f"<tool_call>{JSON}", 0),
        (
            TOOLS,
            f"<think>a</think>\nb<tool_call>\n{JSON}\n</tool_call>\n<tool_call>\n{JSON}\n</tool_call>",
            "a",
            "b",
            2,
        ),
        (TOOLS, f"<think>{JSON}<tool_call></think>", f"{JSON}<tool_call>", "", 0),
        (TOOLS, f"<|tool_call|>[{JSON}, {JSON}]", "", "", 2),
        (TOOLS, f" {JSON}", "", "", 1),
        (TOOLS | {"is_json": True}, JSON, "", JSON, 0),
        (TOOLS, '{"name": "Ada"}', "", '{"name": "Ada"}', 0),
        (TOOLS, "[1] is a note", "", "[1] is a note", 0),
        (TOOLS, '<tool_call>{"name": "f", "argu', "", '<tool_call>{"name": "f", "argu', 0),
        (TOOLS, "Use <tool_call> and </tool_call>.", "", "Use <tool_call> and </tool_call>.", 0),
        (TOOLS, "End with <tool_call>", "", "End with <tool_call>", 0),
        (TOOLS, f"<tool_call>{JSON}\n{JSON}, {JSON}</tool_call>", "", "", 3),
        (TOOLS, f'<tool_call>{JSON}{{"name": "Ada"}}', "", '{"name": "Ada"}', 1),
        (TOOLS, f"<tool_call>{CALL._asdict()}</tool_call>", "", "", 1),
        (TOOLS, f"<tool_call>{JSON[:-1]},}}</tool_call>", "", "", 1),
        (TOOLS, "<tool_call>" + json.dumps({"name": "f", "arguments": json.dumps(CALL.arguments)}), "", "", 1),
        ({}, "</think>\n\nb", "", "b", 0),
        ({"prompt_end": "<think>\n"}, "<think>\na</think>b", "a", "b", 0),
        (
            TOOLS,
            '<tool_call>{"name": "f", "arguments": {"x": NaN}}',
            "",
            '<tool_call>{"name": "f", "arguments": {"x": NaN}}',
            0,
        ),
    ],
)
def test_splitting(options, said, reasoning, text, calls):
    for size in (1, 2, 7, len(said)):
        splitter, parts = splitter_for(HERMES, **{"tools": {}} | options), []
        for at in range(0, len(said), size):
            parts += splitter.feed(said[at : at + size])
        parts += splitter.feed("", is_last=True)
        of = {kind: [value for own, value in parts if own == kind] for kind in ("reasoning", "text", "call")}
        assert ("".join(of["reasoning"]), "".join(of["text"]), of["call"]) == (reasoning, text, [CALL] * calls)


def dsml(list_name, gap=""):
    tags = '<|{list}>\n<|invoke name="f">\n<|parameter name="a" string="false">1</|parameter>\n</|invoke>\n</|{list}>'
    return tags.format(list=list_name).replace("|", f"\uff5cDSML\uff5c{gap}")


@pytest.mark.parametrize(
    ("template", "said"),
    [
        pytest.param(
            "{% set m = '\uff5cDSML\uff5c' %}<{{ m }}tool_calls>{{ m.tool_calls }}",
            dsml("tool_calls"),
            id="deepseek-v4",
        ),
        pytest.param(
            "{% set m = '\uff5cDSML\uff5c' %}<{{ m }} calls>{{ m.tool_calls }}", dsml("calls", " "), id="deepseek-v4.1"
        ),
        pytest.param(
            "<tool_call><arg_key>", "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", id="glm-5"
        ),
        pytest.param(
            "<tool_call><arg_key>",
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            id="ling-3",
        ),
        pytest.param(
            "<tool_call><function=<parameter=",
            "<tool_call>\n<function=f>\n<parameter=a>1</parameter>\n</function>\n</tool_call>",
            id="mimo-v2",
        ),
    ],
)
def test_a_familys_own_layout_is_read(template, said):
    splitter = splitter_for(format_of(template), {"f": {}})
    parts = [part for character in said * 2 for part in splitter.feed(character)]
    assert parts + splitter.feed("", is_last=True) == [("call", Call("f", {"a": 1}))] * 2


def test_a_schema_lets_the_model_think_first_but_not_stop_there(granite):
    def allowed():
        return {token for token in range(size) if guide.mask[token // 8] >> token % 8 & 1}

    vocabulary = load_tokenizer(granite.safetensors).vocabulary
    vocabulary.model.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer, size = Tokenizer(replace(vocabulary)), vocabulary.model.get_vocab_size()
    (seven,), (start, end) = tokenizer.encode("7"), tokenizer.encode("<think></think>")
    guide = Grammars(tokenizer, size).guide(SchemaAnswer({"const": 7}), {}, HERMES, False, False)
    assert allowed() == {seven, start}
    assert all(map(guide.take, (start, seven, seven)))
    assert allowed() == set(range(size)) - vocabulary.stop_tokens
    assert (guide.take(end), allowed(), guide.take(seven)) == (True, {seven}, False)
