"""Trained models, by their hub names."""

import json

import anthropic
import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.make_models import GRANITE
from numoe import Client
from tests.support.processes import serving
from tests.support.tiny_models import scores_of

# Without a system message, the template would write today's date into the prompt.
QUESTION = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "What is the capital of France, and what is it known for?"},
]


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASTED = """--alias m --host 127.0.0.1 --port 0 --api-key k --jinja -fa on --threads -1 --ctx-size 16384 -ngl 99
    -ot .ffn_.*_exps.=CPU --temp 0.6 --top_p 0.95 --min_p 0.01"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
SYSTEM = {
    "role": "system",
    "content": "You are a helpful AI assistant with access to the following tools. When a tool is required to answer "
    "the user's query, respond with <|tool_call|> followed by a JSON list of tools used.",
}
ASKING = [{"role": "user", "content": "What is the current weather in Boston?"}]
RESULT = '{"temperature": "23 C", "sky": "sunny"}'


def downloaded(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} is not in the hub's cache, and the hub cannot be reached")


@pytest.fixture(scope="module")
def folder():
    return downloaded(GRANITE)


@pytest.fixture(scope="module")
def server(folder):
    with serving("--model", GRANITE, *PASTED.split()) as server, Client(server.grpc, token="k") as server.client:
        yield server


def test_openais_client_chats_calls_a_tool_and_gets_a_schema(server):
    class Capital(pydantic.BaseModel):
        city: str
        is_large: bool

    chat = openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="k").chat.completions
    ask = {"model": "m", "temperature": 0, "max_tokens": 80}
    chunks = chat.create(**ask, messages=QUESTION, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chat.parse(**ask, messages=QUESTION, response_format=Capital).choices[0].message.parsed.city == "Paris"

    ask["tools"] = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    message = chat.create(**ask, messages=[SYSTEM, *ASKING]).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert "23" in chat.create(**ask, messages=[SYSTEM, *ASKING, message, result]).choices[0].message.content


def test_anthropics_client_chats_and_calls_a_tool(server):
    def answer(messages, **options):
        with client.messages.stream(
            model="m", max_tokens=80, messages=messages, extra_body={"temperature": 0}, **options
        ) as stream:
            return stream.get_final_message()

    client = anthropic.Anthropic(base_url=f"http://{server.http}", api_key="k")
    assert "Paris" in answer(QUESTION[1:], system=QUESTION[0]["content"]).content[0].text
    options = {"system": SYSTEM["content"], "tools": [WEATHER | {"input_schema": CITY}]}
    (call,) = answer(ASKING, **options).content
    assert (call.name, call.input) == ("get_weather", {"city": "Boston"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call.to_dict()]}, {"role": "user", "content": [result]}]
    assert "23" in answer([*ASKING, *turns], **options).content[0].text


def test_granite_answers_and_agrees_with_transformers(server, folder):
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    reply = server.client.generate(messages=QUESTION, max_tokens=100, temperature=0)
    tokens = [*prompt, *reply.token_ids]
    scores = server.client.score(tokens)
    assert "Paris" in reply.text
    assert reply.usage.prompt_tokens == len(prompt)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # On the replies of docs/performance.md, llama.cpp's Q8_0 is 0.042 away.
    assert np.abs(scores - scores_of(reference, tokens))[len(prompt) :].mean() < 0.05


def test_smollm2_chats_and_agrees_with_transformers():
    folder = downloaded(SMOL)
    chat = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = chat.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    with serving("-m", SMOL, "--quantize", "none", "--isa", "portable") as server:
        reply = server.client.generate(messages=QUESTION, max_tokens=60, temperature=0)
        scores = server.client.score(tokens := [*prompt, *reply.token_ids])
    assert ("Paris" in reply.text, reply.usage.prompt_tokens) == (True, len(prompt))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert np.abs(scores - scores_of(reference, tokens)).mean() < 0.005
