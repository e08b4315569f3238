"""A model that always gives one reply, and a way to ask for it through each HTTP API."""

import json
import urllib.error
import urllib.request
from collections import defaultdict
from email.message import Message
from typing import NamedTuple

import gguf
import numpy as np

from numoe_orchestrator.text.tokenizer.tokenizer import byte_of_character

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}<|im_start|>assistant\n"
)
FIRST_PIECE = 258  # The pieces' tokens count from here.
_WIDTH = 64


def write_scripted(path, pieces=("Good", " day"), template=CHATML, edit_keys=lambda out: None):
    """Any token of a prompt leads to the first piece, each piece to the next, and the last to the end of the turn."""
    letters = {byte: character for character, byte in byte_of_character().items()}
    spelled = ["".join(letters[byte] for byte in piece.encode()) for piece in pieces]
    tokens = [*(letters[byte] for byte in range(256)), "~~", "<|im_start|>", *spelled, "<|im_end|>"]
    embeddings, output = np.zeros((2, len(tokens), _WIDTH), np.float32)
    embeddings[:FIRST_PIECE, 0] = embeddings[-1, 0] = 1
    embeddings[FIRST_PIECE:-1, 1 : len(pieces) + 1] = np.eye(len(pieces))
    output[FIRST_PIECE:, : len(pieces) + 1] = 5 * np.eye(len(pieces) + 1)

    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(1)
    out.add_context_length(8192)
    out.add_embedding_length(_WIDTH)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens)
    out.add_token_merges(["~ ~"])
    out.add_token_types([gguf.TokenType.CONTROL if t.startswith("<|") else gguf.TokenType.NORMAL for t in tokens])
    out.add_eos_token_id(len(tokens) - 1)
    out.add_chat_template(template)
    out.add_tensor("token_embd.weight", embeddings)
    out.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        out.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        out.add_tensor(f"blk.0.{name}.weight", np.zeros((_WIDTH, _WIDTH), np.float32))
    edit_keys(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


class Reply(NamedTuple):
    status: int
    text: str
    headers: Message

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]


def call(address, path, body=None, method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://{address}{path}", data, headers, method=method)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return Reply(reply.status, reply.read().decode(), reply.headers)


HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "temperature": 0},
    "/v1/responses": {"input": HI, "temperature": 0},
    "/v1/messages": {"messages": HI, "temperature": 0},
}


def _in_the_apis_shape(path, tool):
    if path == "/v1/messages":
        return {**tool, "input_schema": tool["parameters"]}
    return {"type": "function", **tool} if path == "/v1/responses" else {"type": "function", "function": tool}


def _whole(path, reply):
    if path == "/v1/chat/completions":
        message = reply["choices"][0]["message"]
        return message["content"] or "", [each["function"]["arguments"] for each in message.get("tool_calls", ())]
    if path == "/v1/messages":
        calls = [json.dumps(block["input"]) for block in reply["content"] if block["type"] == "tool_use"]
        return "".join(block.get("text", "") for block in reply["content"]), calls
    texts = [item["content"][0]["text"] for item in reply["output"] if item["type"] == "message"]
    return "".join(texts), [item["arguments"] for item in reply["output"] if item["type"] == "function_call"]


def _streamed(path, events):
    if path == "/v1/responses":
        return _whole(path, events[-1]["response"])
    if path == "/v1/messages":
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        calls = defaultdict(str)
        for event in events:
            if "partial_json" in event.get("delta", {}):
                calls[event["index"]] += event["delta"]["partial_json"]
        return "".join(d.get("text", "") for d in deltas), list(calls.values())
    deltas = [event["choices"][0]["delta"] for event in events]
    calls = defaultdict(str)
    for each in (each for delta in deltas for each in delta.get("tool_calls", ())):
        calls[each["index"]] += each["function"]["arguments"]
    return "".join(delta.get("content", "") for delta in deltas), list(calls.values())


def said_everywhere(server, tools=(), **fields):
    """The text and the calls' arguments, which must be the same on every API, streamed or not."""
    answers = []
    for path, body in BODIES.items():
        for stream in (False, True):
            offered = [_in_the_apis_shape(path, tool) for tool in tools]
            reply = call(server.http, path, {**body, **fields, "tools": offered, "stream": stream})
            assert reply.status == 200, reply.text
            text, calls = _streamed(path, reply.events) if stream else _whole(path, reply.json)
            answers.append((text, list(map(json.loads, calls))))
    assert answers == answers[:1] * len(answers)
    return answers[0]
