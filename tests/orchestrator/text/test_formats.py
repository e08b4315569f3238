"""Each family's calls and reasoning, from request to reply. The turns are written out as its models write them."""

import json
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.requests.limits import TokenLimits
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.requests.parser import RequestParser
from numoe_orchestrator.server.apis.chat_completions import ChatCompletion
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer import byte_pairs
from numoe_orchestrator.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from numoe_orchestrator.text.tokenizer.tokenizer import SPACE, Tokenizer, Vocabulary, byte_of_character
from numoe_orchestrator.text.tool_calls.values import as_json


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


CONTROL = [
    *(
        "<|stop|>",
        "<|tool_call|>",
        "[TOOL_CALLS]",
        "[CALL_ID]",
        "[ARGS]",
        "<|python_tag|>",
        "<|tool_calls_section_begin|>",
    ),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *(deepseek(f"<|tool~{words}|>") for words in ("calls~begin", "call~begin", "sep", "call~end", "calls~end")),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", deepseek("|DSML|")),
]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
SIGNS = {
    "hermes": "<tool_call>",
    "granite": "<|tool_call|>",
    "mistral": "[TOOL_CALLS]",
    "mistral-args": "[TOOL_CALLS][ARGS]",
    "llama": "<|start_header_id|>ipython<|end_header_id|>",
    "deepseek-v3": deepseek("<|tool~sep|> ```json"),
    "deepseek-v3.1": deepseek("<|tool~sep|>"),
    "kimi": "<|im_middle|>",
    "glm": "<tool_call><arg_key>",
    "minimax": "<minimax:tool_call>",
    "qwen-xml": "<tool_call><function=<parameter=",
    "harmony": "<|channel|><|message|>",
    "gemma4": '<|tool_call><|"|>',
    "deepseek-v3.2": deepseek("|DSML|function_calls>"),
}
FIND = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}},
}
SCHEMAS = {"find": FIND, "now": {"type": "object", "properties": {}, "additionalProperties": False}}
CALLS = [("find", {"city": "10\n{é", "days": [1, 2]}), ("now", {})]
ARGS = '{"city": "10\\n{é", "days": [1, 2]}'
ONE, TWO = f'{{"name": "find", "arguments": {ARGS}}}', '{"name": "now", "arguments": {}}'
TURNS = {
    "hermes": f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    "granite": f"<|tool_call|>[{ONE}, {TWO}]",
    "mistral": f"[TOOL_CALLS][{ONE}, {TWO}]",
    "mistral-args": f"[TOOL_CALLS]find[CALL_ID]call00000[ARGS]{ARGS}[TOOL_CALLS]now[CALL_ID]call00001[ARGS]{{}}",
    "llama": f'<|python_tag|>{{"name": "find", "parameters": {ARGS}}}',
    "deepseek-v3": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>find\n```json\n{ARGS}\n```<|tool~call~end|>\n"
        "<|tool~call~begin|>function<|tool~sep|>now\n```json\n{}\n```<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek-v3.1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>find<|tool~sep|>{ARGS}<|tool~call~end|>"
        "<|tool~call~begin|>now<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"
    ),
    "kimi": (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{ARGS}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "minimax": (
        '<minimax:tool_call>\n<invoke name="find">\n<parameter name="city">10\n{é</parameter>\n'
        '<parameter name="days">[1, 2]</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>'
    ),
    "glm": (
        "<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>10\n{é</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>[1, 2]</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>"
    ),
    "qwen-xml": (
        "<tool_call>\n<function=find>\n<parameter=city>\n10\n{é\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "harmony": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGS}",
    "gemma4": ('<|tool_call>call:find{city:<|"|>10\n{é<|"|>,days:[1,2]}<tool_call|><|tool_call>call:now{}<tool_call|>'),
    "deepseek-v3.2": deepseek(
        '<|DSML|function_calls>\n<|DSML|invoke name="find">\n'
        '<|DSML|parameter name="city" string="true">10\n{é</|DSML|parameter>\n'
        '<|DSML|parameter name="days" string="false">[1, 2]</|DSML|parameter>\n</|DSML|invoke>\n'
        '<|DSML|invoke name="now">\n</|DSML|invoke>\n</|DSML|function_calls>'
    ),
}
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
SHOWS_ALL = "{# tools tool_calls #}{{ [messages, thinking | default(0), reasoning_effort | default(0)] | tojson }}"
SHOWS_TEXT = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"


@cache
def vocabulary(is_sentence_piece):
    """A token for each byte, so that the text is cut everywhere."""
    if is_sentence_piece:
        ids = {token: id for id, token in enumerate([*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), SPACE])}
        model = byte_pairs.sentence_piece(ids, [], True, Path())
    else:
        ids = {token: id for id, token in enumerate([*CONTROL, *byte_of_character()])}
        model = byte_pairs.byte_level(ids, [], PRE_TOKENIZERS["gpt-2"], Path())
    byte_pairs.add_whole_tokens(model, [(token, token in CONTROL) for token in CONTROL + TAGS])
    return Vocabulary(model, stop_tokens=frozenset([0]))


@pytest.fixture(scope="module")
def reader_of():
    readers = []

    @cache
    def make(family, template, is_sentence_piece):
        tokenizer = Tokenizer(
            replace(vocabulary(is_sentence_piece), chat_template=f"{{# {SIGNS[family]} #}}{template}")
        )
        limits = TokenLimits(tokenizer.vocabulary.model.get_vocab_size(), 9999, "")
        readers.append(RequestParser(Chat(tokenizer), lambda: limits, Defaults(pb.Sampling(), None, {})))
        return readers[-1]

    yield lambda family, template=SHOWS_ALL, is_sentence_piece=False: make(family, template, is_sentence_piece)
    for reader in readers:
        reader.chat.close()


def request(schemas=SCHEMAS, messages=({"role": "user", "content": "Hi"},), **fields):
    tools = [pb.Tool(name=name, description="Helps.", parameters=json.dumps(each)) for name, each in schemas.items()]
    return pb.GenerateRequest(messages=messages, tools=tools, **fields)


def allowed(guide):
    """An empty mask allows every token."""
    if not guide.mask:
        return range(1000)
    return [token for token in range(8 * len(guide.mask)) if guide.mask[token // 8] >> token % 8 & 1]


def reply_to(reader, asked, said):
    """Plays the model, which says a text, or tokens chosen by a function. None if a constraint forbids that."""
    (answer,) = reader.parse(asked)
    answer.timeline.first_token = answer.timeline.last_token = 1.0
    sequence, guide, pieces = answer.sequence, answer.policy.constraint, []
    script = iter([*reader.tokenizer.encode(said), 0] if isinstance(said, str) else said)
    while not sequence.finish_reason:
        token = next(script)
        token = token(allowed(guide)) if callable(token) else token
        if guide and token not in allowed(guide):
            return None
        sequence.tokens.append(token)
        if token == 0 or (guide and not guide.take(token)):
            sequence.finish_reason = "stop"
        pieces.append(answer.next_piece())
    return joined(pieces)


def parts_of(reply):
    return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def calls_of(family):
    return CALLS[:1] if family in ("llama", "harmony") else CALLS


def thought_of(family):
    return {"harmony": ANALYSIS, "gemma4": "<|channel>thought\nhm<channel|>"}.get(family, "<think>hm</think>")


def days_of(family):
    """Returns how the family's turn spells the items of `days`."""
    return "1,2" if family == "gemma4" else "1, 2"


@pytest.mark.parametrize("family", SIGNS)
def test_calls_are_read_after_reasoning_and_text(reader_of, family):
    text = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" if family == "harmony" else "Wait."
    reply = reply_to(reader_of(family), request(), thought_of(family) + text + TURNS[family])
    assert (*parts_of(reply), reply.finish_reason) == ("hm", "Wait.", calls_of(family), "tool_calls")
    assert parts_of(reply_to(reader_of(family), request(), TURNS[family])) == ("", "", calls_of(family))


def streamed_calls(reply):
    """An entry without an id goes on with the call before it."""
    calls = []
    for entry in reply.tool_calls:
        if entry.id:
            calls.append((entry.name, []))
        calls[-1][1].append(entry.arguments)
    return calls


@pytest.mark.parametrize("family", SIGNS)
def test_arguments_stream_as_they_are_written(reader_of, family):
    asked = request(partial_tool_calls=True)
    reply = reply_to(reader_of(family), asked, thought_of(family) + TURNS[family])
    calls = streamed_calls(reply)
    assert [(name, "".join(parts)) for name, parts in calls] == [
        (name, as_json(each)) for name, each in calls_of(family)
    ]
    assert (reply.text, "é" in calls[0][1]) == ("", True)

    cut_off = reply_to(reader_of(family), asked, TURNS[family].partition("é")[0] + "é")
    assert (cut_off.text, "".join(streamed_calls(cut_off)[0][1])) == ("", '{"city": "10\\n{é')


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a":25e-1,"b":[true,null,{"c":"\\ud83e\\udd99\\"\\n"}],"d":{}}',
        '{"a": "two\nlines", "b": 1}',
        '{"a": "x", \'b\': None,}',
        '{"a": "first", "b": [1], "a": "second"}',
    ],
)
def test_a_stream_has_the_same_arguments_however_they_are_spelled(reader_of, arguments):
    said = f'<tool_call>{{"name": "find", "arguments": {arguments}}}</tool_call>'
    ((_, _, (whole,)),) = [parts_of(reply_to(reader_of("hermes"), request(), said))]
    ((name, parts),) = streamed_calls(reply_to(reader_of("hermes"), request(partial_tool_calls=True), said))
    assert (name, json.loads("".join(parts))) == whole


@pytest.mark.parametrize("family", sorted(set(SIGNS) - {"harmony"}))
def test_a_call_in_reasoning_counts_only_if_the_turn_ends_with_it(reader_of, family):
    reader, turn = reader_of(family), TURNS[family]
    start, _, end = thought_of(family).partition("hm")
    assert parts_of(reply_to(reader, request(), f"{start}hm{turn}")) == ("hm", "", calls_of(family))
    assert parts_of(reply_to(reader, request(), f"{start}hm{turn}{end}No."))[1:] == ("No.", [])


@pytest.mark.parametrize("family", ["hermes", "harmony"])
def test_stop_strings_skip_reasoning_and_calls(reader_of, family):
    reader, thought = reader_of(family), thought_of(family).replace("hm", "h\n\nm") + "\n\n" * (family == "hermes")
    answer = FINAL * (family == "harmony") + "Yes.\n\nNo."
    assert parts_of(reply_to(reader, request(stop=["\n\n"]), thought + answer)) == ("h\n\nm", "Yes.", [])
    assert parts_of(reply_to(reader, request(stop=["city"]), TURNS[family]))[2] == calls_of(family)


@pytest.mark.parametrize("family", ["hermes", "harmony"])
@pytest.mark.parametrize(("form", "reasoning"), [("none", ""), ("deepseek-legacy", "hm")])
def test_reasoning_may_stay_in_the_text(reader_of, family, form, reasoning):
    said = thought_of(family) + FINAL * (family == "harmony") + "Yes."
    assert parts_of(reply_to(reader_of(family), request(reasoning_format=form), said)) == (
        reasoning,
        "<think>hm</think>Yes.",
        [],
    )


def test_mistral_has_tags_of_its_own(reader_of):
    reader = reader_of("mistral", "{# [THINK] #}" + SHOWS_ALL)
    assert parts_of(reply_to(reader, request(), "[THINK]hm[/THINK]Yes.")) == ("hm", "Yes.", [])
    assert reply_to(reader, request(reasoning_budget=1), "[THINK]hm[/THINK]Yes.") is None


@pytest.mark.parametrize("family", ["hermes", "harmony", "gemma4"])
def test_a_grammar_holds_the_answer_but_not_the_reasoning(reader_of, family):
    reader, asked = reader_of(family), request({}, grammar='root ::= "a" more\nmore ::= [0-9] more | "."')
    start = thought_of(family) + FINAL * (family == "harmony")
    assert parts_of(reply_to(reader, asked, f"{start}a12.")) == ("hm", "a12.", [])
    assert reply_to(reader, asked, f"{start}a1b") is None


@pytest.mark.parametrize("grammar", ["root ::= (", 'other ::= "a"', "root ::= missing", "root ::= " + "(" * 9999])
def test_a_grammar_that_is_not_valid(reader_of, grammar):
    with pytest.raises(InputError, match="grammar"):
        reader_of("hermes", SHOWS_TEXT + "<think>").parse(request({}, grammar=grammar))


def test_only_strict_schemas_are_refused_for_a_keyword_even_where_the_reply_starts_in_reasoning(reader_of):
    reader, unique = reader_of("hermes", "{# tools #}" + SHOWS_TEXT + "<think>"), {"type": "array", "uniqueItems": True}
    lenient = request({}, json_schema=json.dumps(unique), lenient_schema=True)
    assert parts_of(reply_to(reader, lenient, "hm</think>[1]")) == ("hm", "[1]", [])
    strict_tool = request({"f": {"properties": {"x": unique}}})
    strict_tool.tools[0].strict = True
    for asked in (request({}, json_schema=json.dumps(unique)), strict_tool):
        with pytest.raises(InputError, match="uniqueItems"):
            reader.parse(asked)


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize(
    ("message", "ending", "parts"),
    [
        ({"content": "<think>So"}, "<think>\nSo", (" far", "Yes.")),
        ({"reasoning": "So"}, "<think>\nSo", (" far", "Yes.")),
        ({"reasoning": "So", "content": "Oh"}, "<think>\nSo\n</think>\n\nOh", ("", " far</think>Yes.")),
        ({"content": "<think>\nSo\n</think>\n\nOh"}, "<think>\nSo\n</think>\n\nOh", ("", " far</think>Yes.")),
    ],
)
def test_a_begun_reply_goes_on_where_it_stopped(reader_of, opening, message, ending, parts):
    reader = reader_of("hermes", SHOWS_TEXT + "{{ " + json.dumps(opening) + " }}")
    begun = request(
        {}, [{"role": "user", "content": "Hi"}, {"role": "assistant", **message}], continue_last_message=True
    )
    assert prompt_of(reader, begun) == f"user: Hi;{ending}"
    assert parts_of(reply_to(reader, begun, " far</think>Yes."))[:2] == parts


def test_a_begun_answer_closes_the_reasoning_that_the_template_opens(reader_of):
    begun = request({}, [{"role": "assistant", "content": "Oh"}], continue_last_message=True)
    assert prompt_of(reader_of("hermes", "<think>"), begun) == "<think>\n</think>\n\nOh"


@pytest.mark.parametrize("family", SIGNS)
def test_a_call_that_is_cut_off_or_not_offered_is_text(reader_of, family):
    _, text, calls = parts_of(reply_to(reader_of(family), request(), TURNS[family].partition(days_of(family))[0]))
    assert ("{é" in text, text[-1], calls) == (True, "[", [])
    _, text, calls = parts_of(reply_to(reader_of(family), request(tool_choice="none"), TURNS[family]))
    assert (f"[{days_of(family)}]" in text, "<|" in text, calls) == (True, False, [])


@pytest.mark.parametrize(
    ("family", "said", "reasoning", "text", "calls"),
    [
        ("mistral", f'[TOOL_CALLS] [{TWO[:-1]}, "id": "abcdefghi"}}]', "", "", 1),
        ("mistral-args", "Well.[TOOL_CALLS]now[ARGS]{}", "", "Well.", 1),
        ("mistral", "[TOOL] time", "", "[TOOL] time", 0),
        ("llama", '{"type": "function", "name": "now", "parameters": {}}', "", "", 1),
        ("llama", "<|python_tag|>print(1)", "", "print(1)", 0),
        ("deepseek-v3", "```json\n{}\n```", "", "```json\n{}\n```", 0),
        ("kimi", "<|tool_call_begin|> functions.now:12 <|tool_call_argument_begin|> {} <|tool_call_end|>", "", "", 1),
        ("glm", "\n<think></think>\n<tool_call>now</tool_call>", "", "", 1),
        ("glm", "<tool_call>is a tag.\nSee?", "", "<tool_call>is a tag.\nSee?", 0),
        ("glm", "Use <tool_call> and </tool_call>.", "", "Use <tool_call> and </tool_call>.", 0),
        ("qwen-xml", "So:<function=now>\n</function>\n</tool_call>", "", "So:", 1),
        ("qwen-xml", "a <function=x> b <function=", "", "a <function=x> b <function=", 0),
        ("qwen-xml", f"<tool_call>{TWO}</tool_call>", "", "", 1),
        ("gemma4", "<|channel>thought\n<channel|><|tool_call>call:now{ }", "", "", 1),
        ("gemma4", "<|tool_call>call:now{a:b}", "", "call:now{a:b}", 0),
        ("gemma4", "call:now{}", "", "call:now{}", 0),
        (
            "deepseek-v3.2",
            deepseek('So.\n\n<|DSML|function_calls>\n<|DSML|invoke name="now">\n\n</|DSML|invoke>'),
            "",
            "So.",
            1,
        ),
        ("harmony", f"{ANALYSIS}{FINAL} a <think>\n", "hm", " a <think>\n", 0),
        ("harmony", f"{ANALYSIS} to=functions.now<|channel|>commentary json<|message|>{{}}", "hm", "", 1),
        ("harmony", "<|channel|>analysis to=functions.now code<|message|>{}", "", "", 1),
        ("harmony", "<|channel|>analysis to=python<|message|>1+1", "1+1", "", 0),
        ("harmony", "<|channel|>commentary to=functions.now<|message|>[]", "", "[]", 0),
        ("harmony", f"{ANALYSIS}<|channel|>fin", "hm", "", 0),
        ("harmony", "No head.", "", "No head.", 0),
    ],
)
def test_what_else_models_write(reader_of, family, said, reasoning, text, calls):
    assert parts_of(reply_to(reader_of(family), request(), said)) == (reasoning, text, [("now", {})] * calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' "a"\n</parameter> or </function>\n', ' "a"\n</parameter> or </function>\n'),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, "12", 12),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": "array"}, "['a', None, {'b': true}]", ["a", None, {"b": True}]),
        ({"type": "array"}, "[open('x')]", "[open('x')]"),
        ({"type": "string"}, "['a']", "['a']"),
        ({"type": "string"}, "a\n<parameter=other>\nb", "a\n<parameter=other>\nb"),
        ({"type": "integer"}, "12 or so", "12 or so"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, "None", "None"),
    ],
)
def test_a_value_between_tags_has_the_schemas_type(reader_of, schema, text, value):
    said = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    reply = reply_to(reader_of("qwen-xml"), request({"f": {"properties": {"x": schema}}}), said)
    assert [call.arguments for call in reply.tool_calls] == [json.dumps({"x": value})]


@pytest.mark.parametrize(("family", "closer"), [("qwen-xml", "</parameter>\n"), ("glm", "</arg_value>")])
@pytest.mark.parametrize("left_open", [{0}, {1}, {0, 1}], ids=str)
def test_an_argument_that_is_left_open(reader_of, family, closer, left_open):
    *values, rest = TURNS[family].split(closer)
    said = "".join(value + closer * (index not in left_open) for index, value in enumerate(values)) + rest
    assert parts_of(reply_to(reader_of(family), request(), said)) == ("", "", CALLS)
    first_call = "".join(said.partition("</tool_call>")[:2])
    assert parts_of(reply_to(reader_of(family), request(), first_call)) == ("", "", CALLS[:1])


def gemma(text):
    return text.replace("`", '<|"|>')


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{a:`"\\n,b:}<|`,b:``}', {"a": '"\\n,b:}<|', "b": ""}),
        ("{a:[{b:[]},{c:-1.5e2}],d e:{`f:g`:null}}", {"a": [{"b": []}, {"c": -150.0}], "d e": {"f:g": None}}),
        ('{ true : True, 1:None, "c": "d\\n", }', {"true": True, "1": None, "c": "d\n"}),
    ],
)
def test_gemma_has_a_spelling_of_its_own(reader_of, written, arguments):
    said = gemma(f"<|tool_call>call:find{written}<tool_call|>")
    assert parts_of(reply_to(reader_of("gemma4"), request(), said)) == ("", "", [("find", arguments)])
    ((_, parts),) = streamed_calls(reply_to(reader_of("gemma4"), request(partial_tool_calls=True), said))
    assert "".join(parts) == as_json(arguments)


NUMBER = {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({}, ["``", "1.5", "[true,{a b:null}]", "{}"], ["a", "[1,]", "{a}"]),
        ({"type": "string", "minLength": 1}, ["`a\n`"], ["``", "1", '"a"']),
        ({"enum": ["a", 1, {"b": [None]}]}, ["`a`", "1", "{b:[null]}"], ["`b`", "12", "{b:[]}"]),
        ({"items": NUMBER, "minItems": 2, "maxItems": 3}, ["[1,2]", "[1,2,3]"], ["[1]", "[1,2,3,4]"]),
        ({"type": "array", "prefixItems": [NUMBER, {}], "items": False}, ["[]", "[1,``]"], ["[``]", "[1,2,3]"]),
        ({"properties": {"c": {}, "B": {}, "a": {}}}, ["{}", "{B:1}", "{a:1,c:1}"], ["{,c:1}", "{c:1,a:1}", "{d:1}"]),
        ({"properties": {"a": {}, "b:": {}}, "required": ["b:"]}, ["{`b:`:1}", "{a:1,`b:`:1}"], ["{}", "{a:1}"]),
        ({"properties": {"a": NUMBER}, "additionalProperties": True}, ["{a:1,ab:``}", "{b:1}"], ["{a:``}"]),
        ({"type": "array", "items": {"$ref": "#/properties/x"}}, ["[[],[[]]]"], ["[[1]]"]),
    ],
)
def test_gemma_is_held_to_a_schema_in_its_own_spelling(reader_of, schema, fitting, others):
    asked = request({"f": {"properties": {"x": schema}}}, required_tool="f")
    for value in [*fitting, *others]:
        reply = reply_to(reader_of("gemma4"), asked, gemma(f"<|tool_call>call:f{{x:{value}}}<tool_call|>"))
        assert (reply is not None and len(reply.tool_calls) == 1) == (value in fitting), value


@pytest.mark.parametrize(
    ("is_string", "text", "value"),
    [("true", "12", "12"), ("true", "\n[1]\n", "\n[1]\n"), ("false", "12", 12), ("false", '{"a": [1]}', {"a": [1]})],
)
def test_deepseek_marks_each_value_as_text_or_json(reader_of, is_string, text, value):
    said = deepseek(
        f'<|DSML|function_calls>\n<|DSML|invoke name="f">\n<|DSML|parameter name="x" string="{is_string}">{text}'
        "</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls>"
    )
    for choice in ("auto", "required"):
        asked = request({"f": {"properties": {"x": {}}}}, tool_choice=choice)
        assert parts_of(reply_to(reader_of("deepseek-v3.2"), asked, said)) == ("", "", [("f", {"x": value})])


def with_strict(*names):
    asked = request()
    for tool in asked.tools:
        tool.strict = tool.name in names
    return asked


@pytest.mark.parametrize("family", SIGNS)
def test_a_strict_tool_binds_only_its_own_arguments(reader_of, family):
    reader, turn = reader_of(family), TURNS[family]
    said = thought_of(family) + turn
    assert parts_of(reply_to(reader, with_strict("find", "now"), said)) == ("hm", "", calls_of(family))
    assert reply_to(reader, with_strict("find"), FINAL * (family == "harmony") + "No.").text == "No."
    for right, wrong in (("2]", "22]"), ("city", "town"), ("{é", "{é and more")):
        assert reply_to(reader, with_strict("find"), turn.replace(right, wrong)) is None
        assert reply_to(reader, with_strict("now"), turn.replace(right, wrong)).tool_calls


def test_a_strict_call_that_could_not_be_guided_is_still_checked(reader_of):
    name_last = f'<tool_call>{{"arguments": {ARGS}, "name": "find"}}</tool_call>'
    assert parts_of(reply_to(reader_of("hermes"), with_strict("find"), name_last)) == ("", "", CALLS[:1])
    with pytest.raises(NumoeError, match="does not fit its schema"):
        reply_to(reader_of("hermes"), with_strict("find"), name_last.replace("city", "town"))


@pytest.mark.parametrize("family", ["hermes", "harmony"])
def test_reasoning_ends_at_its_budget(reader_of, family):
    reader, answer = reader_of(family), FINAL * (family == "harmony") + "Yes."
    assert parts_of(reply_to(reader, request(reasoning_budget=2), thought_of(family) + answer)) == ("hm", "Yes.", [])
    assert reply_to(reader, request(reasoning_budget=1), thought_of(family) + answer) is None


def test_gemmas_reasoning_ends_at_its_budget(reader_of):
    reader, said = reader_of("gemma4"), thought_of("gemma4") + "Yes."
    assert parts_of(reply_to(reader, request(reasoning_budget=3), said)) == ("hm", "Yes.", [])
    assert reply_to(reader, request(reasoning_budget=2), said) is None


@pytest.mark.parametrize("family", SIGNS)
def test_a_forced_call_has_the_familys_format(reader_of, family):
    reader, asked, turn = reader_of(family), request(tool_choice="required"), TURNS[family]
    assert parts_of(reply_to(reader, asked, thought_of(family) + turn)) == ("hm", "", calls_of(family))
    for right, wrong in (("find", "lose"), ("2]", "22]"), ("city", "town"), ("{é", "{é and more"), (turn, "No.")):
        assert reply_to(reader, asked, turn.replace(right, wrong)) is None


@pytest.mark.parametrize(
    ("family", "is_sentence_piece"), [*((family, False) for family in SIGNS), ("mistral", True), ("hermes", True)]
)
def test_whatever_a_forced_model_says_is_a_valid_call(reader_of, family, is_sentence_piece):
    mixed = {"a": {"anyOf": [{"enum": ["x", "xy", 3]}, {"type": "null"}]}, "b": {"type": "boolean"}}
    schemas = SCHEMAS | {"mix": {"properties": mixed, "required": ["a", "b"], "additionalProperties": False}}
    reader, dice = reader_of(family, is_sentence_piece=is_sentence_piece), random.Random(0)
    thinks = [reader.tokenizer.token_of(tag) for tag in ("<think>", "<|channel>")]

    def choose(tokens):
        whole = [token for token in tokens if token not in thinks]
        return dice.choice([token for token in whole if token < len(CONTROL)] or whole)

    for name in schemas:
        reply = reply_to(reader, request(schemas, required_tool=name), [choose] * 999)
        _, text, ((called, arguments),) = parts_of(reply)
        assert (text, called) == ("", name)
        jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("family", SIGNS)
def test_a_schema_leaves_a_choice_of_answer_and_call(reader_of, family):
    reader, asked = reader_of(family), request(json_schema='{"type": "object"}')
    start = thought_of(family) + FINAL * (family == "harmony")
    assert parts_of(reply_to(reader, asked, start + TWO)) == ("hm", TWO, [])
    assert parts_of(reply_to(reader, asked, TURNS[family])) == ("", "", calls_of(family))
    assert reply_to(reader, asked, f"{start}[]") is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"x": {"maxLength": "9"}}}, "maxLength"),
        (
            {"properties": {f"x{i}": {"type": "array"} for i in range(200)}, "$defs": {"a": "a" * 99999}},
            "grammar of more",
        ),
    ],
)
def test_a_schema_that_cannot_be_followed(reader_of, schema, cause):
    with pytest.raises(InputError, match=cause):
        reader_of("glm").parse(request({"f": schema}, required_tool="f"))


def test_sentence_piece_drops_the_space_before_a_message_only(reader_of):
    reader = reader_of("mistral", is_sentence_piece=True)
    begun = request({}, [{"role": "assistant", "content": "Oh"}], continue_last_message=True)
    said = [reply_to(reader, each, "a b").text for each in (request({}), begun, pb.GenerateRequest(prompt="Oh"))]
    assert said == ["a b", " a b", " a b"]


HISTORY = [
    pb.Message(role="system", content="Be brief."),
    pb.Message(
        role="assistant",
        content="Wait.",
        reasoning="hm",
        tool_calls=[pb.ToolCall(id=f"id-{name}", name=name, arguments=json.dumps(each)) for name, each in CALLS],
    ),
    pb.Message(role="tool", content="noon", tool_call_id="id-now"),
    pb.Message(role="tool", content="here", tool_call_id="id-find"),
]


def prompt_of(reader, asked):
    return reader.tokenizer.decode(reader.prompt_of(asked))


def given_to(reader):
    return json.loads(prompt_of(reader, request(messages=HISTORY)))[0][1:]


@pytest.mark.parametrize(
    ("family", "ids"),
    [
        ("hermes", ["id-find", "id-now"]),
        ("mistral", ["call00000", "call00001"]),
        ("kimi", ["functions.find:0", "functions.now:1"]),
    ],
)
def test_earlier_calls_have_the_ids_that_the_family_knows(reader_of, family, ids):
    turn, *results = given_to(reader_of(family))
    assert [call["id"] for call in turn["tool_calls"]] == [each["tool_call_id"] for each in results] == ids


def test_a_call_without_a_result_keeps_its_place(reader_of):
    messages = json.loads(prompt_of(reader_of("hermes"), request(messages=HISTORY[:3])))[0]
    assert [message["content"] for message in messages[2:]] == ["(no result)", "noon"]


def test_an_id_that_is_used_again_names_the_latest_call(reader_of):
    said = [
        message
        for name in SCHEMAS
        for message in (
            pb.Message(role="assistant", tool_calls=[pb.ToolCall(id="0", name=name)]),
            pb.Message(role="tool", tool_call_id="0"),
        )
    ]
    messages = json.loads(prompt_of(reader_of("hermes"), request(messages=said)))[0]
    assert [message["name"] for message in messages[1::2]] == list(SCHEMAS)


@pytest.mark.parametrize("family", ["llama", "harmony"])
def test_templates_of_one_call_a_turn_get_each_with_its_result(reader_of, family):
    messages = given_to(reader_of(family))
    said = [[call["id"] for call in m["tool_calls"]] if "tool_calls" in m else m["content"] for m in messages]
    assert said == [["id-find"], "here", ["id-now"], "noon"]


@pytest.mark.parametrize("family", sorted(set(SIGNS) - {"llama", "harmony"}))
def test_calls_are_written_out_for_a_template_that_would_drop_them(reader_of, family):
    assert f"assistant: Wait.{TURNS[family]};" in prompt_of(reader_of(family, SHOWS_TEXT), request({}, HISTORY))


@pytest.mark.parametrize(("family", "role"), [("harmony", "user"), ("qwen-xml", "user"), ("hermes", "system")])
def test_a_late_system_message_takes_a_role_that_the_template_shows(reader_of, family, role):
    said = [pb.Message(role=each, content=text) for each, text in (("system", "a"), ("user", "b"), ("system", "c"))]
    assert f"system: a;user: b;{role}: c;" in prompt_of(reader_of(family, SHOWS_TEXT), request({}, said))


def test_deepseek_is_told_of_tools_that_cannot_forge_a_token(reader_of):
    reader, marker = reader_of("deepseek-v3.1", SHOWS_TEXT), deepseek("<|tool~calls~begin|>")
    asked = request({"f": {"title": marker}}, HISTORY[:1])
    prompt = prompt_of(reader, asked)
    assert prompt.startswith("system: Be brief.\n\n## Tools")
    assert f'### f\nDescription: Helps.\n\nParameters: {{"title": "{marker}"}}' in prompt
    assert (prompt.count(marker), list(reader.prompt_of(asked)).count(CONTROL.index(marker))) == (2, 1)


def test_gemma_gets_the_text_beside_its_latest_calls_as_reasoning(reader_of):
    reader = reader_of("gemma4")
    assert (given_to(reader)[0]["reasoning_content"], given_to(reader)[0]["content"]) == ("hm\n\nWait.", "")
    later = request(messages=[*HISTORY, pb.Message(role="user", content="And?")])
    assert json.loads(prompt_of(reader, later))[0][1]["content"] == "Wait."


def test_gpt_oss_gets_thinking_and_goes_on_in_the_final_channel(reader_of):
    reader = reader_of("harmony")
    assert (given_to(reader)[0]["thinking"], given_to(reader)[0]["content"]) == ("hm\n\nWait.", "")
    begun = request({}, [{"role": "assistant", "content": "Oh"}], continue_last_message=True)
    assert prompt_of(reader, begun).endswith(f"{FINAL}Oh")
    assert reply_to(reader, begun, " well").text == " well"


@pytest.mark.parametrize(
    ("family", "effort", "variables"),
    [("harmony", "high", [0, "high"]), ("harmony", "none", [0, "low"]), ("deepseek-v3.1", "none", [False, 0])],
)
def test_the_reasoning_effort_reaches_the_template(reader_of, family, effort, variables):
    chat = ChatCompletion.takes(messages=[{"role": "user", "content": "Hi"}], reasoning_effort=effort)
    for body in (chat, Response.takes(input="Hi", reasoning={"effort": effort})):
        assert prompt_of(reader_of(family), body.request()).endswith(json.dumps(variables)[1:])
