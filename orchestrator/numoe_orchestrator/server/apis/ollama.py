"""Ollama's /api/chat and /api/generate."""

import json
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.images import PLACE
from numoe_orchestrator.server.apis.fields import (
    Items,
    Json,
    RequestObject,
    ResponseFormat,
    decoded_image,
    string_as_list,
)
from numoe_orchestrator.server.apis.request_body import RequestBody, can_go_on, with_system_messages_merged
from numoe_orchestrator.server.apis.tools import Function
from numoe_orchestrator.server.apis.translation import JoiningTranslation
from numoe_orchestrator.text.tokenizer.infill import Gap, Infill
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.values import partial_value


class Keeping(RequestObject):
    """What a request says about loading its model."""

    keep_alive: float | str | None = None
    messages: list[Any] | None = None
    prompt: Any = None

    @property
    def only_loads(self) -> bool:
        return not self.messages and not self.prompt

    @property
    def unloads(self) -> bool:
        """A keep_alive of zero may be a number, or a text with a unit, such as 0s."""
        return self.keep_alive is not None and re.fullmatch(r"0(\.0*)?[a-z]{0,2}", str(self.keep_alive)) is not None


class _OllamaBody(RequestBody):
    stream: bool = True
    stop: Annotated[Items[str], string_as_list()] = Field(default_factory=list)
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _options_are_fields(cls, fields: Any) -> Any:
        """Most options have the names of the other APIs' fields. Options for loading, such as num_ctx, are ignored."""
        if not isinstance(fields, dict) or not isinstance(fields.get("options"), dict):
            return fields
        options = dict(fields["options"])
        limit = options.pop("num_predict", None)
        is_unlimited = isinstance(limit, int) and limit < 0
        return {**options, "n_predict": None if is_unlimited else limit, **fields}

    def _ollama_request(self, **own_fields: Any) -> pb.GenerateRequest:
        response_format = ResponseFormat()
        if self.format:
            schema = None if self.format == "json" else self.format
            response_format = ResponseFormat(type="json_object", schema=schema)
        if isinstance(self.think, bool):
            self.enable_thinking = self.think
        effort = self.think if isinstance(self.think, str) else ""
        request = self._request_with(response_format, effort, stop=self.stop, **own_fields)
        request.partial_tool_calls = False
        if not request.messages:
            request.ClearField("chat_template_kwargs")
        return request


class _Call(RequestObject):
    function: Function = Function()


class _Message(RequestObject):
    role: str
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[_Call] = Field(default_factory=list)
    tool_name: str = ""

    def as_message(self) -> pb.Message:
        images = [decoded_image(image) for image in self.images]
        content = PLACE * len(images) + self.content
        return pb.Message(role=self.role.lower(), content=content, images=images, reasoning=self.thinking)


class _ChatBody(_OllamaBody):
    messages: Items[_Message] = Field(min_length=1)
    tools: Items[_Call] = Field(default_factory=list)

    def request(self) -> pb.GenerateRequest:
        messages = with_system_messages_merged(self._messages_with_ids())
        tools = [tool.function.as_tool() for tool in self.tools]
        return self._ollama_request(messages=messages, tools=tools, continue_last_message=can_go_on(messages[-1]))

    def _messages_with_ids(self) -> Iterator[pb.Message]:
        """Ollama's calls need no ids. A result answers the first open call of its tool, or else the first of any."""
        open_calls: list[pb.ToolCall] = []
        for number, given in enumerate(self.messages):
            message = given.as_message()
            if given.tool_calls:
                open_calls = [call.function.as_call(f"call_{number}_{i}") for i, call in enumerate(given.tool_calls)]
                message.tool_calls.extend(open_calls)
            elif message.role == "tool":
                message.name = given.tool_name
                if open_calls:
                    answered = next((call for call in open_calls if call.name == given.tool_name), open_calls[0])
                    open_calls.remove(answered)
                    message.tool_call_id = answered.id
            yield message


class _GenerateBody(_OllamaBody):
    prompt: str
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[str] = Field(default_factory=list)
    template: str = ""
    context: list[Any] = Field(default_factory=list)

    def request(self) -> pb.GenerateRequest:
        if self.template or self.context:
            raise InputError("numoe does not implement template and context. Use raw, or /api/chat.")
        if self.images and (self.raw or self.suffix):
            raise InputError("Images go only through the chat template, and so not with raw or suffix.")
        if self.suffix:
            return self._ollama_request()
        if self.raw:
            return self._ollama_request(prompt=self.prompt)
        messages = [pb.Message(role="system", content=self.system)] if self.system else []
        messages.append(_Message(role="user", content=self.prompt, images=self.images).as_message())
        return self._ollama_request(messages=messages)

    def requests(self, tokenizer: Tokenizer) -> list[pb.GenerateRequest]:
        request = self.request()
        if self.suffix:
            infill = Infill(tokenizer)
            request.token_ids.extend(infill.prompt(Gap(self.prompt, self.suffix), ()))
            request.stop_token_ids.extend(infill.stop_tokens)
        return [request]


_BodyT = TypeVar("_BodyT", bound=_OllamaBody)


class OllamaTranslation(JoiningTranslation[_BodyT]):
    """A stream has one JSON object on each line."""

    stream_type = "application/x-ndjson"

    def __init__(self, body: _BodyT, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._started = time.monotonic()

    @classmethod
    @abstractmethod
    def _own_fields(cls, reply: pb.GenerateReply) -> Json: ...

    @classmethod
    def event_of(cls, model: str, reply: pb.GenerateReply) -> Json:
        event = {"model": model, "created_at": datetime.now(UTC).isoformat(), **cls._own_fields(reply), "done": False}
        if reply.finish_reason:
            event.update(done=True, done_reason="stop" if reply.finish_reason == "tool_calls" else reply.finish_reason)
        return event

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
        return {"error": message}

    def text_of(self, event: Json) -> str:
        return json.dumps(event) + "\n"

    def keep_alive_events(self) -> Iterator[Json]:
        yield self.event_of(self.model, pb.GenerateReply())

    def events_of(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        if chunk.text or chunk.reasoning or chunk.tool_calls:
            content = pb.GenerateReply(text=chunk.text, reasoning=chunk.reasoning, tool_calls=chunk.tool_calls)
            yield self.event_of(self.model, content)
        if chunk.finish_reason:
            yield self.event_of(self.model, pb.GenerateReply(finish_reason=chunk.finish_reason)) | self._counts(chunk)

    def result_of(self, whole: pb.GenerateReply) -> Json:
        return self.event_of(self.model, whole) | self._counts(whole)

    def _counts(self, reply: pb.GenerateReply) -> Json:
        timings = reply.timings
        return {
            "total_duration": nanoseconds(time.monotonic() - self._started),
            "load_duration": 0,
            "prompt_eval_count": timings.tokens.prompt_tokens,
            "prompt_eval_duration": nanoseconds(timings.prompt_seconds),
            "eval_count": timings.tokens.completion_tokens,
            "eval_duration": nanoseconds(timings.generation_seconds),
        }


class OllamaChat(OllamaTranslation[_ChatBody]):
    takes = _ChatBody

    @classmethod
    def _own_fields(cls, reply: pb.GenerateReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["thinking"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_call_json(call) for call in reply.tool_calls]
        return {"message": message}


class OllamaGenerate(OllamaTranslation[_GenerateBody]):
    takes = _GenerateBody

    @classmethod
    def _own_fields(cls, reply: pb.GenerateReply) -> Json:
        fields: Json = {"response": reply.text}
        if reply.reasoning:
            fields["thinking"] = reply.reasoning
        return fields


def nanoseconds(seconds: float) -> int:
    """Clients divide by a duration, so no duration is 0."""
    return max(1, round(1e9 * seconds))


def _call_json(call: pb.ToolCall) -> Json:
    """A call that was cut off has as many of its arguments as were written."""
    arguments = partial_value(call.arguments)
    return {
        "id": call.id,
        "function": {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {}},
    }
