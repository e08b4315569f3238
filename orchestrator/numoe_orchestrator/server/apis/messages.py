"""Anthropic's /v1/messages."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.base import (
    AS_PART,
    Body,
    Content,
    Format,
    Json,
    Part,
    Shape,
    as_json,
    conversation,
    text_of,
)
from numoe_orchestrator.server.apis.blocks import Block, BlockTranslation

_ERRORS = {401: "authentication", 404: "not_found", 429: "rate_limit", 503: "overloaded", 504: "timeout"}
_DELTAS = {"text": ("text", "text"), "reasoning": ("thinking", "thinking"), "call": ("input_json", "partial_json")}
_NOT_SAID = ("thinking", "redacted_thinking", "tool_use", "tool_result")
# Some agents start the system prompt with a line that differs in each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*(\r?\n)*")


class _Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = Field(default_factory=list)
    is_error: bool = False

    def result(self) -> pb.Message:
        """Templates have no other way to show that a tool failed."""
        text = ("Error: " if self.is_error else "") + text_of(self.content)
        return pb.Message(role="tool", content=text, tool_call_id=self.tool_use_id)


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], AS_PART]


def _turn(role: str, blocks: list[_Block]) -> Iterator[pb.Message]:
    said = [block for block in blocks if block.type not in _NOT_SAID]
    results = [block for block in blocks if block.type == "tool_result"]
    yield from (block.result() for block in results)
    calls = [pb.ToolCall(id=b.id, name=b.name, arguments=as_json(b.input)) for b in blocks if b.type == "tool_use"]
    if said or not results:
        reasoning = "".join(block.thinking for block in blocks)
        yield pb.Message(role=role, content=text_of(said), reasoning=reasoning, tool_calls=calls)


class _Tool(Shape):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # Those that only Anthropic can run have none, and the model is not told of them.
    strict: bool = False

    def as_tool(self) -> pb.Tool:
        return pb.Tool(
            name=self.name, description=self.description, parameters=as_json(self.input_schema), strict=self.strict
        )


class _Choice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(Shape):
    format: Format = Format()
    effort: str = ""


class _Body(Body):
    messages: list[_Message] = Field(min_length=1)
    system: Content = Field(default_factory=list)
    stop_sequences: list[str] = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = _Choice()
    output_config: _Output = _Output()

    def request(self) -> pb.GenerateRequest:
        system = "\n".join(filter(None, (_BILLING_LINE.sub("", text_of([part])) for part in self.system)))
        messages = [pb.Message(role="system", content=system)] if system else []
        for role, run in itertools.groupby(self.messages, lambda message: message.role):  # The API makes it one turn.
            messages += _turn(role, [block for message in run for block in message.content])
        return self._request(
            self.output_config.format,
            self.output_config.effort,
            messages=conversation(messages),
            continue_last_message=messages[-1].role == "assistant",
            stop=self.stop_sequences,
            tools=[tool.as_tool() for tool in self.tools if tool.input_schema is not None],
            tool_choice={"any": "required", "tool": "required"}.get(self.tool_choice.type, self.tool_choice.type),
            required_tool=self.tool_choice.name,
            single_tool_call=self.tool_choice.disable_parallel_tool_use,
        )


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class Message(BlockTranslation[_Body]):
    takes, keep_alive = _Body, 'event: ping\ndata: {"type": "ping"}\n\n'

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
        kind = _ERRORS.get(status, "invalid_request" if status < 500 else "api")
        told = "prompt is too long. " * (code == "context_length_exceeded")  # Agents look for these words.
        return {
            "type": "error",
            "error": {"type": "request_too_large" if status == 413 else f"{kind}_error", "message": told + message},
        }

    def _stop(self) -> Json:
        ran_out = self.last.usage.completion_tokens < (self.body.token_limit or 0)
        reasons = {
            "stop": "stop_sequence" if self.last.stop_string else "end_turn",
            "length": "model_context_window_exceeded" if ran_out else "max_tokens",
            "tool_calls": "tool_use",
        }
        return {"stop_reason": reasons.get(self.last.finish_reason), "stop_sequence": self.last.stop_string or None}

    def _usage(self) -> Json:
        cached, written = self.last.usage.cached_tokens, self.last.usage.completion_tokens
        return {
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": written,
        }
