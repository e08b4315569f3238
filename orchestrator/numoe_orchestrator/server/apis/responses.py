"""OpenAI's /v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.content_blocks import ContentBlock, ContentBlockTranslation
from numoe_orchestrator.server.apis.fields import (
    Content,
    Function,
    Json,
    RequestObject,
    ResponseFormat,
    string_as_list,
    text_of,
)
from numoe_orchestrator.server.apis.request_body import RequestBody, with_system_messages_merged

# This API calls a content block an item. The keys here are the kinds of content block.
_PAYLOAD_NAMES = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}

_ECHOED_FIELDS = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}


class _InputItem(Function):
    """This has the fields of every type of item."""

    type: str = "message"
    role: str = "user"
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    output: Content = Field(default_factory=list)
    call_id: str = ""

    def as_message(self) -> pb.Message:
        match self.type:
            case "message":
                return pb.Message(role=self.role, content=text_of(self.content))
            case "reasoning":
                return pb.Message(role="assistant", reasoning=text_of(self.content or self.summary))
            case "function_call":
                return pb.Message(role="assistant", tool_calls=[self.as_call(self.call_id)])
            case "function_call_output":
                return pb.Message(role="tool", content=text_of(self.output), tool_call_id=self.call_id)
        raise InputError(f"numoe does not take input of the type {self.type!r:.60}.")


class _ResponsesTool(Function):
    type: str


class _TextOptions(RequestObject):
    format: ResponseFormat = ResponseFormat()


class _ResponsesBody(RequestBody):
    input: Annotated[list[_InputItem], string_as_list(lambda text: {"content": text}), Field(min_length=1)]
    instructions: str | None = None
    tools: list[_ResponsesTool] = Field(default_factory=list)
    tool_choice: str | _ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()

    @property
    def functions(self) -> list[_ResponsesTool]:
        """Agents also offer tools that only OpenAI can run. The model is not told of those."""
        return [tool for tool in self.tools if tool.type == "function"]

    def request(self) -> pb.GenerateRequest:
        request = self._request_with(
            self.text.format,
            messages=with_system_messages_merged(self._conversation()),
            tools=[tool.as_tool() for tool in self.functions],
            single_tool_call=not self.parallel_tool_calls,
        )
        if isinstance(self.tool_choice, str):
            request.tool_choice = self.tool_choice
        else:
            request.required_tool = self.tool_choice.name or self.tool_choice.type
        return request

    def _conversation(self) -> list[pb.Message]:
        messages = []
        if self.instructions:
            messages.append(pb.Message(role="system", content=self.instructions))
        for item in self.input:
            message = item.as_message()
            # One turn of the assistant is several items: its reasoning, its text and its calls.
            if message.role == "assistant" and messages and messages[-1].role == "assistant":
                message.content = messages[-1].content + message.content
                messages[-1].MergeFrom(message)
            else:
                messages.append(message)
        return messages


class Response(ContentBlockTranslation[_ResponsesBody]):
    takes = _ResponsesBody

    def __init__(self, body: _ResponsesBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._sequence_numbers = itertools.count()

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.result())
        yield self._event("in_progress", response=self.result())

    def content_opened(self, content: ContentBlock) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=content.index, item=_item_json(content, "in_progress"))
        if content.kind != "call":
            yield self._item_event(content, "content_part.added", part=_part_json(content))

    def content_grown(self, content: ContentBlock, text: str) -> Iterator[Json]:
        yield self._item_event(content, f"{_PAYLOAD_NAMES[content.kind]}.delta", delta=text)

    def content_closed(self, content: ContentBlock) -> Iterator[Json]:
        payload_done = f"{_PAYLOAD_NAMES[content.kind]}.done"
        if content.kind == "call":
            yield self._item_event(content, payload_done, name=content.tool_name, arguments=content.text)
        else:
            yield self._item_event(content, payload_done, text=content.text)
            yield self._item_event(content, "content_part.done", part=_part_json(content))
        yield self._event("output_item.done", output_index=content.index, item=self._closed_item(content))

    def reply_ended(self) -> Iterator[Json]:
        yield self._event(self._status(), response=self.result())

    def failure(self, status: int, message: str) -> Json:
        response = self.result()
        response["status"] = "failed"
        response["error"] = {"code": "server_error", "message": message}
        return self._event("failed", response=response)

    def result(self) -> Json:
        status = self._status()
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": None,
            "output": [self._closed_item(content) for content in self.contents],
            "usage": None if status == "in_progress" else _usage_json(self.final_chunk.usage),
            **self._echoed_settings(),
        }

    def _status(self) -> str:
        finish_reason = self.final_chunk.finish_reason
        if not finish_reason:
            return "in_progress"
        return "incomplete" if finish_reason == "length" else "completed"

    def _echoed_settings(self) -> Json:
        """A response repeats some of its request."""
        choice = self.body.tool_choice
        return {
            "tools": [tool.model_dump(exclude={"arguments"}) for tool in self.body.functions],
            **self.body.model_dump(include=_ECHOED_FIELDS),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        }

    def _closed_item(self, content: ContentBlock) -> Json:
        """Only the last item can be cut off, and never a call, which is sent whole or not at all."""
        is_cut_off = self._status() == "incomplete" and content is self.contents[-1] and content.kind != "call"
        return _item_json(content, "incomplete" if is_cut_off else "completed")

    def _item_event(self, content: ContentBlock, event_name: str, **fields: Any) -> Json:
        if content.kind != "call":
            fields["content_index"] = 0
        if event_name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(event_name, item_id=_item_id(content), output_index=content.index, **fields)

    def _event(self, event_name: str, **fields: Any) -> Json:
        return {"type": f"response.{event_name}", "sequence_number": next(self._sequence_numbers), **fields}


def _item_id(content: ContentBlock) -> str:
    return _ID_PREFIXES[content.kind] + content.id


def _part_json(content: ContentBlock) -> Json:
    part: Json = {"type": _PAYLOAD_NAMES[content.kind], "text": content.text}
    if content.kind == "text":
        part["annotations"] = []
    return part


def _item_json(content: ContentBlock, status: str) -> Json:
    item: Json = {"id": _item_id(content), "status": status}
    parts = [_part_json(content)] if content.text else []
    if content.kind == "call":
        item.update(type="function_call", call_id=content.id, name=content.tool_name, arguments=content.text)
    elif content.kind == "text":
        item.update(type="message", role="assistant", content=parts)
    else:
        item.update(type="reasoning", summary=[], content=parts)
    return item


def _usage_json(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
