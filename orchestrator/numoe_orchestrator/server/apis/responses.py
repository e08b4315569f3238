"""OpenAI's /v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.base import Body, Content, Format, Json, Shape, conversation, listed, text_of
from numoe_orchestrator.server.apis.blocks import Block, BlockTranslation
from numoe_orchestrator.server.apis.completions import Function

_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}
_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


class _Item(Function):
    type: str = "message"
    role: str = "user"
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    output: Content = Field(default_factory=list)
    call_id: str = ""

    def message(self) -> pb.Message:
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


class _Tool(Function):
    type: str


class _Text(Shape):
    format: Format = Format()


class _Body(Body):
    input: Annotated[list[_Item], listed(lambda text: {"content": text}), Field(min_length=1)]
    instructions: str | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()

    @property
    def functions(self) -> list[_Tool]:
        """Agents also offer tools that only OpenAI can run. The model is not told of those."""
        return [tool for tool in self.tools if tool.type == "function"]

    def request(self) -> pb.GenerateRequest:
        messages = [pb.Message(role="system", content=self.instructions)] if self.instructions else []
        for message in (item.message() for item in self.input):
            if messages and message.role == messages[-1].role == "assistant":  # One turn is several items.
                message.content = messages[-1].content + message.content
                messages[-1].MergeFrom(message)
            else:
                messages.append(message)
        choice = self.tool_choice
        return self._request(
            self.text.format,
            messages=conversation(messages),
            tools=[tool.as_tool() for tool in self.functions],
            single_tool_call=not self.parallel_tool_calls,
            **{"tool_choice": choice} if isinstance(choice, str) else {"required_tool": choice.name or choice.type},
        )


def _part(block: Block) -> Json:
    return {"type": _PARTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _item(block: Block, status: str) -> Json:
    common, content = {"id": _PREFIXES[block.kind] + block.id, "status": status}, block.kind != "call" and block.text
    if block.kind == "call":
        return {**common, "type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
    own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    return {**common, **own, "content": [_part(block)] if content else []}


class Response(BlockTranslation[_Body]):
    takes = _Body

    def __init__(self, body: _Body, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._numbers = itertools.count()

    def start(self) -> Iterator[Json]:
        yield from (self._event(kind, response=self.result()) for kind in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        yield self._about(block, f"{_PARTS.get(block.kind, 'function_call_arguments')}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._about(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            yield self._about(block, f"{_PARTS[block.kind]}.done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._closed_item(block))

    def ended(self) -> Iterator[Json]:
        response = self.result()
        yield self._event(response["status"], response=response)

    def failure(self, status: int, message: str) -> Json:
        error = {"code": "server_error", "message": message}
        return self._event("failed", response=self.result() | {"status": "failed", "error": error})

    def result(self) -> Json:
        body, reason, usage = self.body, self.last.finish_reason, self.last.usage
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        details = {"input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}}
        details |= {"output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": {"": "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": list(map(self._closed_item, self.blocks)),
            "usage": {**counts, **details, "total_tokens": sum(counts.values())} if reason else None,
            "tools": [tool.model_dump(exclude={"arguments"}) for tool in body.functions],
            **body.model_dump(
                include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}
            ),
            "tool_choice": body.tool_choice
            if isinstance(body.tool_choice, str)
            else body.tool_choice.model_dump(exclude_unset=True),
        }

    def _closed_item(self, block: Block) -> Json:
        """A call is only ever sent whole."""
        is_cut = self.last.finish_reason == "length" and block is self.blocks[-1] and block.kind != "call"
        return _item(block, "incomplete" if is_cut else "completed")

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=_PREFIXES[block.kind] + block.id, output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
