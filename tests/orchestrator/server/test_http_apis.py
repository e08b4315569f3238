"""The official clients against a tiny model. Biases and schemas make it say what a test needs."""

import json
import urllib.error
import urllib.request

import anthropic
import jsonschema
import numpy as np
import openai
import pytest

from numoe import Client, InputError
from tests.support.processes import serving
from tests.support.tiny_models import logprobs_of
from tests.support.tiny_tokenizer import make_tokenizer

KEY, NAME = "sesame", "tiny/one"
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(',') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}"
    "{% if runaway %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "any", "messages": HI}
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"$defs": {"city": {"enum": ["Zürich", "Oslo"]}}, "additionalProperties": False}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
SEEDED = {
    "extra_body": {"seed": 5, "presence_penalty": 100, "ignore_eos": True}
}  # Without a penalty, it repeats a token.


@pytest.fixture(scope="module")
def server(granite, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "t.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    flags = ("-c", 512, "--alias", NAME, "--api-key", KEY, "--chat-template-file", template, "--isa", "portable")
    with serving("-m", granite.gguf, *flags) as server, Client(server.grpc, token=KEY) as server.client:
        yield server


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=f"http://{server.http}", api_key=KEY, max_retries=0)


def post(server, path, body, key=KEY):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"http://{server.http}{path}", data, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def tokens_of(*turns, end=""):
    text = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return make_tokenizer().encode(f"{text}<|im_start|>assistant\n{end}")


def test_every_api_says_the_same_whole_and_in_a_stream(server, gpt, claude):
    expected = server.client.generate(token_ids=tokens_of(("user", "Hi")), max_tokens=40, **SEEDED["extra_body"])
    chat, prompt = gpt.chat.completions.create(**ASK, max_tokens=40, **SEEDED), expected.usage.prompt_tokens
    chunks = list(
        gpt.chat.completions.create(
            **ASK, max_completion_tokens=40, stream=True, stream_options={"include_usage": True}, **SEEDED
        )
    )
    text = gpt.completions.create(model="any", prompt=tokens_of(("user", "Hi")), max_tokens=40, **SEEDED)
    response = gpt.responses.create(model="any", input="Hi", max_output_tokens=40, **SEEDED)
    events = list(gpt.responses.create(model="any", input=HI, max_output_tokens=40, stream=True, **SEEDED))
    with claude.messages.stream(**ASK, max_tokens=40, **SEEDED) as stream:
        message = stream.get_final_message()
    said = {chat.choices[0].message.content, text.choices[0].text, response.output_text, message.content[0].text}
    said |= {"".join(c.choices[0].delta.content or "" for c in chunks[:-1]), events[-1].response.output_text}
    said |= {"".join(e.delta for e in events if e.type == "response.output_text.delta")}
    assert (
        said
        == {expected.text, claude.messages.create(**ASK, max_tokens=40, **SEEDED).content[0].text}
        == {expected.text}
    )
    assert {(u.prompt_tokens, u.completion_tokens) for u in (chat.usage, chunks[-1].usage, text.usage)} == {
        (prompt, 40)
    }
    assert {(u.input_tokens, u.output_tokens) for u in (response.usage, message.usage)} == {(prompt, 40)}
    assert claude.messages.count_tokens(**ASK).input_tokens == prompt
    assert (chunks[-2].choices[0].finish_reason, response.status, message.stop_reason) == (
        "length",
        "incomplete",
        "max_tokens",
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [chat.model, *(model.id for model in gpt.models.list()), gpt.models.retrieve(NAME).id] == [NAME] * 3
    [listed] = claude.models.list()
    assert (listed.id, listed.type, listed.display_name) == (NAME, "model", NAME)
    assert listed.created_at.timestamp() == gpt.models.retrieve(NAME).created
    assert {response.output[-1].status, events[-2].item.status} == {"incomplete"}
    assert chunks[1].to_dict()["usage"] is None
    for whole in (chat, text, chunks[1], message, response, *events):
        type(whole).model_validate(whole.to_dict())


def test_several_answers_with_seeds_and_logprobs(granite, gpt):
    def ask(**options):
        return gpt.chat.completions.create(
            **ASK, max_tokens=12, temperature=2, extra_body={"ignore_eos": True}, **options
        )

    three = ask(n=3, seed=7, logprobs=True, top_logprobs=2)
    texts = [choice.message.content for choice in three.choices]
    assert (len(set(texts)), three.usage.completion_tokens) == (3, 36)
    assert texts[2] == ask(seed=9).choices[0].message.content
    streamed = ["", "", ""]
    for chunk in ask(n=3, seed=7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    expected = np.sort(logprobs_of(granite.reference, tokens_of(("user", "Hi")))[-1])[:-3:-1]
    assert [x.logprob for x in three.choices[1].logprobs.content[0].top_logprobs] == pytest.approx(expected, abs=0.02)
    legacy = gpt.completions.create(model="any", prompt=[tokens_of(("user", "Hi"))], max_tokens=1, logprobs=2, **SEEDED)
    assert list(legacy.choices[0].logprobs.top_logprobs[0].values())[:2] == pytest.approx(expected, abs=0.02)


def test_a_bias_and_a_stop_string(gpt, claude):
    bias = {str(make_tokenizer().encode("x")[0]): 100}
    assert gpt.completions.create(model="any", prompt="a", max_tokens=3, logit_bias=bias).choices[0].text == "xxx"
    stop = claude.messages.create(**ASK, max_tokens=40, **SEEDED).content[0].text[20:26]
    stopped = claude.messages.create(**ASK, max_tokens=40, stop_sequences=[stop], **SEEDED)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_a_schema_is_kept_to_by_a_random_model(server, gpt, claude):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 10, "maximum": 99}, "minItems": 2, "maxItems": 4}
    form = {"type": "json_schema", "name": "n", "schema": schema}
    choices = gpt.chat.completions.create(
        **ASK, n=4, response_format={"type": "json_schema", "json_schema": form}
    ).choices
    texts = [choice.message.content for choice in choices]
    texts.append(gpt.responses.create(model="any", input="Hi", text={"format": form}).output_text)
    texts.append(claude.messages.create(**ASK, max_tokens=99, output_config={"format": form}).content[0].text)
    texts.append(server.client.generate("Numbers:", json_schema=schema, ignore_eos=True).text)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert {choice.finish_reason for choice in choices} == {"stop"}


def test_a_tool_call_and_its_result_in_every_api(server, gpt, claude):
    def expected(arguments):
        written = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=False)
        call = f"<tool_call>\n{written}\n</tool_call>"
        jsonschema.validate(arguments, CITY)
        return len(tokens_of(("tools", "weather"), ("user", "Hi"), ("assistant", call), ("tool", "Rain")))

    ask = {"model": "any", "tools": [{"type": "function", "function": WEATHER}]}
    with gpt.chat.completions.stream(
        **ask | {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
        messages=HI,
        tool_choice="required",
        parallel_tool_calls=False,
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    messages = [*HI, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    usage = gpt.chat.completions.create(**ask, messages=messages, max_tokens=1).usage
    assert (choice.finish_reason, usage.prompt_tokens) == ("tool_calls", expected(json.loads(call.function.arguments)))

    ask = {"model": "any", "tools": [{"type": "function", **WEATHER}, {"type": "web_search"}]}
    with gpt.responses.stream(**ask, input=HI, tool_choice={"type": "function", "name": "weather"}) as stream:
        (call,) = stream.get_final_response().output
    items = [*HI, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    usage = gpt.responses.create(**ask, input=items, max_output_tokens=1).usage
    assert usage.input_tokens == expected(json.loads(call.arguments))

    ask = {"model": "any", "tools": [{"name": "weather", "input_schema": CITY}]}
    with claude.messages.stream(
        **ask, messages=HI, max_tokens=200, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    messages = [*HI, {"role": "assistant", "content": [call.to_dict()]}, {"role": "user", "content": [result]}]
    count = claude.messages.count_tokens(**ask, messages=messages).input_tokens
    assert (message.stop_reason, count) == ("tool_use", expected(call.input))

    (call,) = server.client.generate(messages=HI, tools=[WEATHER], required_tool="weather").tool_calls
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    assert len(server.client.tokenize_prompt(messages=messages, tools=[WEATHER])) == expected(
        json.loads(call.arguments)
    )


def test_reasoning_is_kept_apart(gpt, claude):
    body = {"extra_body": SEEDED["extra_body"] | {"chat_template_kwargs": {"enable_thinking": True}}}
    chat = gpt.chat.completions.create(**ASK, max_tokens=9, **body)
    message = chat.choices[0].message
    with claude.messages.stream(**ASK, max_tokens=9, thinking={"type": "adaptive"}, **SEEDED) as stream:
        (block,) = stream.get_final_message().content
    events = list(gpt.responses.create(model="any", input="Hi", max_output_tokens=9, stream=True, **body))
    response = events[-1].response
    assert [event.part.text for event in events if "content_part" in event.type] == ["", block.thinking]
    assert chat.usage.completion_tokens_details.reasoning_tokens == 9
    assert message.reasoning_content == block.thinking == response.output[0].content[0].text != ""
    assert (message.content, response.output_text, response.usage.output_tokens_details.reasoning_tokens) == ("", "", 9)


def test_content_parts_developers_and_an_answer_that_is_begun(gpt, claude):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "system", "content": "s"},
        {"role": "developer", "content": "d"},
        {"role": "user", "content": parts},
    ]
    usage = gpt.chat.completions.create(model="any", messages=messages, max_tokens=1, stop=None).usage
    assert usage.prompt_tokens == len(tokens_of(("system", "s\n\nd"), ("user", "a\nb")))
    count = claude.messages.count_tokens(model="any", messages=[*HI, {"role": "assistant", "content": "The"}])
    assert count.input_tokens == len(tokens_of(("user", "Hi"), end="The"))


def test_anthropics_messages_of_one_role_are_one_turn(claude):
    count = claude.messages.count_tokens(model="any", messages=HI * 2)
    assert count.input_tokens == len(tokens_of(("user", "Hi\nHi")))


def test_a_full_context_is_told_from_max_tokens(claude):
    room = 512 - len(tokens_of(("user", "")))
    message = claude.messages.create(
        model="any", messages=[{"role": "user", "content": "\x01" * (room - 5)}], max_tokens=99, **SEEDED
    )
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 6)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def with_schema(schema):
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 100000, 400, "Invalid JSON"),
        (b" " * (33 << 20), 413, "32 MiB"),
        ([], 400, "The body"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": 1}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"text": "a"}]}]}, 400, "type"),
        ({"messages": [{"role": "user", "content": "x " * 600}]}, 400, "context size of 512"),
        (ASK | {"max_tokens": 2**40}, 400, "max_tokens"),
        (ASK | {"temperature": 1e300}, 400, "temperature"),
        (ASK | {"n": 17}, 400, "n is 17"),
        (ASK | {"top_logprobs": 21}, 400, "logprobs"),
        (ASK | {"logit_bias": {"9999": 1}}, 400, "vocabulary"),
        (ASK | {"tool_choice": "required"}, 400, "no tools"),
        (ASK | {"tools": [{"function": WEATHER}] * 2}, 400, "own name"),
        (ASK | {"chat_template_kwargs": {"runaway": True}}, 400, "more than 3 s"),
        (with_schema(nested(70)), 400, "64 deep"),
        (with_schema({"type": "fish"}), 400, "schema"),
        (with_schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "schema"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_has_openais_shape_and_harms_nothing(server, body, status, cause):
    answer = post(server, "/v1/chat/completions", body)
    assert (answer[0], set(answer[1]["error"])) == (status, {"message", "type", "param", "code"})
    assert cause in answer[1]["error"]["message"]
    assert (
        post(server, "/v1/chat/completions", b"\xef\xbb\xbf" + json.dumps(ASK | {"max_tokens": 1}).encode())[0] == 200
    )


def test_other_refusals(server, gpt, claude):
    for path in ("chat/completions", "completions", "responses", "messages", "messages/count_tokens", "models"):
        assert post(server, f"/v1/{path}", ASK, key="wrong")[0] == 401
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        claude.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": "x " * 600}])
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        gpt.responses.create(model="any", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.AuthenticationError) as refused:
        gpt.with_options(api_key="wrong").models.list()
    assert refused.value.response.headers["WWW-Authenticate"] == "Bearer"
    with pytest.raises(openai.APIStatusError) as refused:
        gpt.get("/responses", cast_to=object)
    assert (refused.value.status_code, refused.value.response.headers["Allow"]) == (405, "POST")
    with pytest.raises(openai.APIStatusError, match=r"501.*--embeddings"):
        gpt.embeddings.create(model="any", input="Hi")
    with pytest.raises(InputError, match="not valid JSON"):
        server.client.generate("a", json_schema='{"const": NaN}')
