"""The replies of OpenAI's /v1/responses."""

import itertools
from collections.abc import Iterator
from typing import Any

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.content_blocks import ContentBlock, ContentBlockTranslation
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.responses_body import ResponsesBody
from numoe_orchestrator.server.apis.tools import free_text_added, free_text_of

# This API calls a content block an item. The keys here are the kinds of content block.
_PAYLOAD_NAMES = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_FREE_TEXT_PAYLOAD = "custom_tool_call_input"
_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}

_ECHOED_FIELDS = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}


class Response(ContentBlockTranslation[ResponsesBody]):
    takes = ResponsesBody

    def __init__(self, body: ResponsesBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._sequence_numbers = itertools.count()
        self._tools = {tool.full_name: tool for tool in body.callable_tools}

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.result())
        yield self._event("in_progress", response=self.result())

    def keep_alive_events(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.result())

    def content_opened(self, content: ContentBlock) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=content.index, item=self._item_json(content, "in_progress"))
        if content.kind != "call":
            yield self._item_event(content, "content_part.added", part=_part_json(content))

    def content_grown(self, content: ContentBlock, text: str) -> Iterator[Json]:
        if not self._is_free_text(content):
            yield self._item_event(content, f"{_PAYLOAD_NAMES[content.kind]}.delta", delta=text)
            return
        delta = free_text_added(content.text.removesuffix(text), text)
        if delta:
            yield self._item_event(content, f"{_FREE_TEXT_PAYLOAD}.delta", delta=delta)

    def content_closed(self, content: ContentBlock) -> Iterator[Json]:
        payload_done = f"{_PAYLOAD_NAMES[content.kind]}.done"
        if self._is_free_text(content):
            yield self._item_event(content, f"{_FREE_TEXT_PAYLOAD}.done", input=free_text_of(content.text))
        elif content.kind == "call":
            yield self._item_event(content, payload_done, name=self._call_json(content)["name"], arguments=content.text)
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
            "tools": [tool.echo() for tool in self.body.tools if tool.callable_tools()],
            **self.body.model_dump(include=_ECHOED_FIELDS),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        }

    def _closed_item(self, content: ContentBlock) -> Json:
        """Only the last item can be cut off. A call is cut off only in a stream, which sends it as it is written."""
        can_be_cut_off = content is self.contents[-1] and (content.kind != "call" or self.body.stream)
        is_cut_off = can_be_cut_off and self._status() == "incomplete"
        return self._item_json(content, "incomplete" if is_cut_off else "completed")

    def _item_json(self, content: ContentBlock, status: str) -> Json:
        item: Json = {"id": _item_id(content), "status": status}
        parts = [_part_json(content)] if content.text else []
        if content.kind == "call":
            item.update(self._call_json(content))
        elif content.kind == "text":
            item.update(type="message", role="assistant", content=parts)
        else:
            item.update(type="reasoning", summary=[], content=parts)
        return item

    def _call_json(self, content: ContentBlock) -> Json:
        tool = self._tools.get(content.tool_name)
        call: Json = {"call_id": content.id, "name": tool.name if tool else content.tool_name}
        if tool and tool.namespace:
            call["namespace"] = tool.namespace
        if self._is_free_text(content):
            return {"type": "custom_tool_call", **call, "input": free_text_of(content.text)}
        return {"type": "function_call", **call, "arguments": content.text}

    def _is_free_text(self, content: ContentBlock) -> bool:
        tool = self._tools.get(content.tool_name)
        return tool is not None and tool.is_free_text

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


def _usage_json(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
