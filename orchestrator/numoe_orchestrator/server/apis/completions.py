"""OpenAI's /v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.server.apis.fields import (
    Content,
    Function,
    Int32,
    Json,
    RequestObject,
    ResponseFormat,
    string_as_list,
    text_of,
)
from numoe_orchestrator.server.apis.request_body import RequestBody, with_system_messages_merged
from numoe_orchestrator.server.apis.translation import Translation, new_id

_LOWEST_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.


class _ChatTool(RequestObject):
    """This one shape serves for a tool, for a call of a tool, and for the choice of a tool."""

    type: Literal["function"] = "function"
    id: str = ""
    function: Function


class _ChatMessage(RequestObject):
    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_ChatTool] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    refusal: str = ""
    function_call: Json | None = None

    def as_message(self) -> pb.Message:
        if self.function_call or self.role == "function":
            raise InputError("numoe does not implement function_call, or the role function. Use tool_calls instead.")
        return pb.Message(
            role=self.role,
            content=text_of(self.content) or self.refusal,
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=[call.function.as_call(call.id) for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


class _StreamOptions(RequestObject):
    include_usage: bool = False


class _CompletionBody(RequestBody):
    n: Int32 | None = None
    stop: Annotated[list[str], string_as_list()] = Field(default_factory=list)
    logit_bias: dict[Int32, float] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat()
    stream_options: _StreamOptions = _StreamOptions()
    best_of: int = 1

    @property
    def choice_count(self) -> int:
        return self.n or 1

    def _completion_request(self, **own_fields: Any) -> pb.GenerateRequest:
        if self.best_of > self.choice_count:
            raise InputError("numoe does not implement a best_of that is more than n.")
        return self._request_with(
            self.response_format, n=self.n, stop=self.stop, logit_bias=self.logit_bias, **own_fields
        )


class _ChatBody(_CompletionBody):
    messages: list[_ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: list[_ChatTool] = Field(default_factory=list)
    tool_choice: str | _ChatTool = ""
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def request(self) -> pb.GenerateRequest:
        if not self.add_generation_prompt and not self.continue_final_message:
            raise InputError("numoe takes add_generation_prompt as false only with continue_final_message.")
        wants_logprobs = self.logprobs or self.top_logprobs != 0
        request = self._completion_request(
            messages=with_system_messages_merged(message.as_message() for message in self.messages),
            continue_last_message=self.continue_final_message,
            logprobs=self.top_logprobs if wants_logprobs else None,
            tools=[tool.function.as_tool() for tool in self.tools],
            single_tool_call=not self.parallel_tool_calls,
        )
        if isinstance(self.tool_choice, str):
            request.tool_choice = self.tool_choice
        else:
            request.required_tool = self.tool_choice.function.name
        return request


class _TextBody(_CompletionBody):
    prompt: Annotated[list[str] | list[Int32] | list[list[Int32]], string_as_list()]
    logprobs: Int32 | None = None
    add_special_tokens: bool = True

    def request(self) -> pb.GenerateRequest:
        prompt = self._only_prompt()
        if not isinstance(prompt, str):
            return self._completion_request(token_ids=prompt, logprobs=self.logprobs)
        if not self.add_special_tokens:
            raise InputError("numoe does not implement add_special_tokens as false. Send token ids instead.")
        return self._completion_request(prompt=prompt, logprobs=self.logprobs)

    def _only_prompt(self) -> Any:
        """Returns a text, or a list of token ids."""
        if self.prompt and isinstance(self.prompt[0], int):
            return self.prompt
        if len(self.prompt) != 1:
            raise InputError("Give one prompt in each request. Requests that arrive together run together.")
        return self.prompt[0]


_CompletionBodyT = TypeVar("_CompletionBodyT", bound=_CompletionBody)


class _CompletionTranslation(Translation[_CompletionBodyT]):
    """In both APIs, a result and an event have the same shape: an object with a list of choices."""

    ending = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, body: _CompletionBodyT, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._id = new_id(self.id_prefix)
        self._chunks: list[pb.GenerateReply] = []

    @abstractmethod
    def _own_choice_fields(self, reply: pb.GenerateReply) -> Json:
        """`reply` is a chunk in a stream, and otherwise a whole reply."""

    def feed(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        if not self.body.stream:
            self._chunks.append(chunk)
            return
        if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.finish_reason:
            yield self._completion([self._choice(chunk)])
        if chunk.HasField("usage") and self.body.stream_options.include_usage:
            yield self._completion([], chunk.usage)

    def result(self) -> Json:
        first = joined(self._chunks)
        choices = [self._choice(reply) for reply in (first, *first.others)]
        return self._completion(choices, first.usage)

    def _choice(self, reply: pb.GenerateReply) -> Json:
        return {
            "index": reply.index,
            "logprobs": None,
            **self._own_choice_fields(reply),
            "finish_reason": reply.finish_reason or None,
        }

    def _completion(self, choices: list[Json], usage: pb.Usage | None = None) -> Json:
        completion: Json = {
            "id": self._id,
            "object": self.event_object if self.body.stream else self.result_object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        if usage is not None:
            completion["usage"] = _usage_json(usage)
        elif self.body.stream_options.include_usage:
            completion["usage"] = None
        return completion


class ChatCompletion(_CompletionTranslation[_ChatBody]):
    takes = _ChatBody
    id_prefix = "chatcmpl-"
    result_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: _ChatBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._calls_sent: Counter[int] = Counter()  # The key is a choice's index.

    def start(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        for index in range(self.body.choice_count):
            yield self._completion([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _own_choice_fields(self, reply: pb.GenerateReply) -> Json:
        message: Json = {}
        if reply.text:
            message["content"] = reply.text
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = self._tool_calls(reply)

        fields: Json = {}
        if self.body.stream:
            fields["delta"] = message
        else:
            empty_content = None if reply.tool_calls else ""
            fields["message"] = {"role": "assistant", "content": empty_content, "refusal": None, **message}
        if reply.logprobs:
            fields["logprobs"] = {"content": [_chat_logprobs(token) for token in reply.logprobs], "refusal": None}
        return fields

    def _tool_calls(self, reply: pb.GenerateReply) -> list[Json]:
        entries = []
        for call in reply.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": call.id, "type": "function", "function": function}
            if self.body.stream:
                entry["index"] = self._calls_sent[reply.index]
                self._calls_sent[reply.index] += 1
            entries.append(entry)
        return entries


class TextCompletion(_CompletionTranslation[_TextBody]):
    takes = _TextBody
    id_prefix = "cmpl-"
    result_object = "text_completion"
    event_object = "text_completion"

    def __init__(self, body: _TextBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._characters_sent: Counter[int] = Counter()  # The key is a choice's index.

    def _own_choice_fields(self, reply: pb.GenerateReply) -> Json:
        if not reply.logprobs:
            return {"text": reply.text}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in reply.logprobs:
            text = _token_text(token)
            top = {_token_text(candidate): _finite_logprob(candidate) for candidate in (*token.top, token)}
            logprobs["tokens"].append(text)
            logprobs["token_logprobs"].append(_finite_logprob(token))
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(self._characters_sent[reply.index])
            self._characters_sent[reply.index] += len(text)
        return {"text": reply.text, "logprobs": logprobs}


def _token_text(token: pb.TokenLogprob) -> str:
    return token.text.decode(errors="backslashreplace")


def _finite_logprob(token: pb.TokenLogprob) -> float:
    return token.logprob if token.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _token_json(token: pb.TokenLogprob) -> Json:
    return {"token": _token_text(token), "logprob": _finite_logprob(token), "bytes": list(token.text)}


def _chat_logprobs(token: pb.TokenLogprob) -> Json:
    return {**_token_json(token), "top_logprobs": [_token_json(candidate) for candidate in token.top]}


def _usage_json(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
