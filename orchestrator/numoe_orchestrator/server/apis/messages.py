"""Anthropic's /v1/messages."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.content_blocks import ContentBlock, ContentBlockTranslation
from numoe_orchestrator.server.apis.fields import (
    STRING_AS_TEXT_PART,
    Content,
    ContentPart,
    Items,
    Json,
    RequestObject,
    ResponseFormat,
    content_of,
    optional_json,
    text_of,
)
from numoe_orchestrator.server.apis.request_body import RequestBody, can_go_on, with_system_messages_merged

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_TYPES_BESIDE_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")
# Some agents start the system prompt with a line that differs in each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*(\r?\n)*")


class _AnthropicContent(ContentPart):
    """A content block in a request. It has the fields of every type of content block."""

    known_types = (*ContentPart.known_types, *_TYPES_BESIDE_TEXT)

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = Field(default_factory=list)
    is_error: bool = False

    def as_call(self) -> pb.ToolCall:
        return pb.ToolCall(
            id=self.id,
            name=self.name,
            arguments=self.input if isinstance(self.input, str) else optional_json(self.input),
        )

    def as_result(self) -> pb.Message:
        result = pb.Message(role="tool", tool_call_id=self.tool_use_id, **content_of(self.content))
        if self.is_error:
            result.content = f"Error: {result.content}"  # Templates have no other way to show that a tool failed.
        return result


class _AnthropicTurn(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_AnthropicContent], STRING_AS_TEXT_PART]


class _AnthropicTool(RequestObject):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # Tools that only Anthropic can run have none, and the model is not told of them.
    strict: bool = False

    def as_tool(self) -> pb.Tool:
        parameters = optional_json(self.input_schema)
        return pb.Tool(name=self.name, description=self.description, parameters=parameters, strict=self.strict)


class _AnthropicToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(RequestObject):
    format: ResponseFormat = ResponseFormat()
    effort: str = ""


class _MessagesBody(RequestBody):
    messages: Items[_AnthropicTurn] = Field(min_length=1)
    system: Content = Field(default_factory=list)
    stop_sequences: Items[str] = Field(default_factory=list)
    tools: Items[_AnthropicTool] = Field(default_factory=list)
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice()
    output_config: _OutputConfig = _OutputConfig()

    def request(self) -> pb.GenerateRequest:
        messages = self._conversation()
        return self._request_with(
            self.output_config.format,
            self.output_config.effort,
            messages=with_system_messages_merged(messages),
            continue_last_message=can_go_on(messages[-1]),
            stop=self.stop_sequences,
            tools=[tool.as_tool() for tool in self.tools if tool.input_schema is not None],
            tool_choice=_TOOL_CHOICES[self.tool_choice.type],
            required_tool=self.tool_choice.name,
            single_tool_call=self.tool_choice.disable_parallel_tool_use,
        )

    def _conversation(self) -> list[pb.Message]:
        messages = []
        system_texts = [_BILLING_LINE.sub("", text_of([part])) for part in self.system]
        system_prompt = "\n".join(text for text in system_texts if text)
        if system_prompt:
            messages.append(pb.Message(role="system", content=system_prompt))

        # In this API, neighbouring messages of the same role are one turn.
        for role, neighbours in itertools.groupby(self.messages, lambda message: message.role):
            contents = []
            for message in neighbours:
                contents.extend(message.content)
            messages.extend(_messages_of_turn(role, contents))
        return messages


def _messages_of_turn(role: str, contents: list[_AnthropicContent]) -> list[pb.Message]:
    """Each tool's result becomes a message of its own. The rest of the turn follows as one message."""
    results = [content.as_result() for content in contents if content.type == "tool_result"]
    text_parts = [content for content in contents if content.type not in _TYPES_BESIDE_TEXT]
    if results and not text_parts:
        return results
    rest = pb.Message(
        role=role,
        **content_of(text_parts),
        reasoning="".join(content.thinking for content in contents),
        tool_calls=[content.as_call() for content in contents if content.type == "tool_use"],
    )
    return [*results, rest]


class Message(ContentBlockTranslation[_MessagesBody]):
    takes = _MessagesBody
    keep_alive = 'event: ping\ndata: {"type": "ping"}\n\n'

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def content_opened(self, content: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": content.index, "content_block": _content_json(content)}

    def content_grown(self, content: ContentBlock, text: str) -> Iterator[Json]:
        yield {"type": "content_block_delta", "index": content.index, "delta": _delta_json(content, text)}

    def content_closed(self, content: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": content.index}

    def reply_ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content_json(content) for content in self.contents],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
        general_type = "invalid_request_error" if status < 500 else "api_error"
        if code == "context_length_exceeded":
            message = f"prompt is too long. {message}"  # Agents look for these words.
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, general_type), "message": message}}

    def _stop_fields(self) -> Json:
        return {"stop_reason": self._stop_reason(), "stop_sequence": self.final_chunk.stop_string or None}

    def _stop_reason(self) -> str | None:
        final = self.final_chunk
        match final.finish_reason:
            case "stop":
                return "stop_sequence" if final.stop_string else "end_turn"
            case "length":
                ended_below_limit = final.usage.completion_tokens < (self.body.token_limit or 0)
                return "model_context_window_exceeded" if ended_below_limit else "max_tokens"
            case "tool_calls":
                return "tool_use"
        return None

    def _usage(self) -> Json:
        usage = self.final_chunk.usage
        return {
            "input_tokens": self.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _content_json(content: ContentBlock) -> Json:
    if content.kind == "call":
        arguments = json.loads(content.text or "{}")
        return {"type": "tool_use", "id": content.id, "name": content.tool_name, "input": arguments}
    if content.kind == "reasoning":
        return {"type": "thinking", "thinking": content.text, "signature": ""}
    return {"type": "text", "text": content.text}


def _delta_json(content: ContentBlock, text: str) -> Json:
    if content.kind == "call":
        return {"type": "input_json_delta", "partial_json": text}
    if content.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "text_delta", "text": text}
