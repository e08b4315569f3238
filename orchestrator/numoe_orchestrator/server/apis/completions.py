"""OpenAI's /v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.server.apis.base import (
    Body,
    Content,
    Format,
    Int32,
    Json,
    Shape,
    Translation,
    as_json,
    conversation,
    listed,
    new_id,
    text_of,
)


class Function(Shape):
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    arguments: str | Json = ""

    def as_tool(self) -> pb.Tool:
        return pb.Tool(
            name=self.name, description=self.description, parameters=as_json(self.parameters), strict=self.strict
        )

    def as_call(self, id: str) -> pb.ToolCall:
        arguments = self.arguments if isinstance(self.arguments, str) else as_json(self.arguments)
        return pb.ToolCall(id=id, name=self.name, arguments=arguments)


class _Tool(Shape):
    """Or a call of one, or the choice of one."""

    type: Literal["function"] = "function"
    id: str = ""
    function: Function


class _Message(Shape):
    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Tool] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    refusal: str = ""
    function_call: Json | None = None

    def message(self) -> pb.Message:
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


class _StreamOptions(Shape):
    include_usage: bool = False


class _Body(Body):
    n: Int32 | None = None
    stop: Annotated[list[str], listed()] = Field(default_factory=list)
    logit_bias: dict[Int32, float] = Field(default_factory=dict)
    response_format: Format = Format()
    stream_options: _StreamOptions = _StreamOptions()
    best_of: int = 1

    def _completion_request(self, **fields: Any) -> pb.GenerateRequest:
        if self.best_of > (self.n or 1):
            raise InputError("numoe does not implement a best_of that is more than n.")
        return self._request(self.response_format, n=self.n, stop=self.stop, logit_bias=self.logit_bias, **fields)


class _ChatBody(_Body):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | _Tool = ""
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def request(self) -> pb.GenerateRequest:
        if not self.add_generation_prompt and not self.continue_final_message:
            raise InputError("numoe takes add_generation_prompt as false only with continue_final_message.")
        choice = self.tool_choice
        return self._completion_request(
            messages=conversation(message.message() for message in self.messages),
            continue_last_message=self.continue_final_message,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            tools=[tool.function.as_tool() for tool in self.tools],
            single_tool_call=not self.parallel_tool_calls,
            **{"tool_choice": choice} if isinstance(choice, str) else {"required_tool": choice.function.name},
        )


class _TextBody(_Body):
    prompt: Annotated[list[str] | list[Int32] | list[list[Int32]], listed()]
    logprobs: Int32 | None = None
    add_special_tokens: bool = True

    def request(self) -> pb.GenerateRequest:
        prompts: list[Any] = self.prompt if not self.prompt or not isinstance(self.prompt[0], int) else [self.prompt]
        if len(prompts) != 1:
            raise InputError("Give one prompt in each request. Requests that arrive together run together.")
        is_text = isinstance(prompts[0], str)
        if is_text and not self.add_special_tokens:
            raise InputError("numoe does not implement add_special_tokens as false. Send token ids instead.")
        return self._completion_request(**{"prompt" if is_text else "token_ids": prompts[0]}, logprobs=self.logprobs)


C = TypeVar("C", bound=_Body)


class _Choices(Translation[C]):
    ending = "data: [DONE]\n\n"
    names: ClassVar[tuple[str, str, str]]  # the id's prefix, and the object of a result and of an event

    def __init__(self, body: C, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._id, self._pieces, self._sent = new_id(self.names[0]), list[pb.GenerateReply](), Counter[int]()

    @abstractmethod
    def _choice(self, reply: pb.GenerateReply) -> Json: ...

    def feed(self, piece: pb.GenerateReply) -> Iterator[Json]:
        if not self.body.stream:
            self._pieces.append(piece)
            return
        if piece.text or piece.reasoning or piece.tool_calls or piece.logprobs or piece.finish_reason:
            yield self._object([self._whole_choice(piece)])
        if piece.HasField("usage") and self.body.stream_options.include_usage:
            yield self._object([]) | _usage(piece.usage)

    def result(self) -> Json:
        whole = joined(self._pieces)
        return self._object([self._whole_choice(each) for each in (whole, *whole.others)]) | _usage(whole.usage)

    def _whole_choice(self, reply: pb.GenerateReply) -> Json:
        return {
            "index": reply.index,
            "logprobs": None,
            **self._choice(reply),
            "finish_reason": reply.finish_reason or None,
        }

    def _object(self, choices: list[Json]) -> Json:
        kind = self.names[1 + self.body.stream]
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices} | ({"usage": None} if self.body.stream_options.include_usage else {})


class ChatCompletion(_Choices[_ChatBody]):
    takes, names = _ChatBody, ("chatcmpl-", "chat.completion", "chat.completion.chunk")

    def start(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        for index in range(self.body.n or 1):
            yield self._object([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _choice(self, reply: pb.GenerateReply) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": self._sent[reply.index] + index} if self.body.stream else {})
            for index, call in enumerate(reply.tool_calls)
        ]
        self._sent[reply.index] += len(calls)
        said = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
        message = {key: value for key, value in said.items() if value}
        tokens = [_explained(each) | {"top_logprobs": list(map(_explained, each.top))} for each in reply.logprobs]
        logprobs = {"logprobs": {"content": tokens, "refusal": None}} if tokens else {}
        if self.body.stream:
            return {"delta": message, **logprobs}
        return {
            "message": {"role": "assistant", "content": None if calls else "", "refusal": None, **message},
            **logprobs,
        }


class TextCompletion(_Choices[_TextBody]):
    takes, names = _TextBody, ("cmpl-", "text_completion", "text_completion")

    def _choice(self, reply: pb.GenerateReply) -> Json:
        if not reply.logprobs:
            return {"text": reply.text}
        tokens, offsets = [_text(each) for each in reply.logprobs], []
        for token in tokens:
            offsets.append(self._sent[reply.index])
            self._sent[reply.index] += len(token)
        tops = [{_text(x): _logprob(x) for x in (*each.top, each)} for each in reply.logprobs]
        logprobs = {"tokens": tokens, "token_logprobs": list(map(_logprob, reply.logprobs)), "top_logprobs": tops}
        return {"text": reply.text, "logprobs": logprobs | {"text_offset": offsets}}


def _text(token: pb.TokenLogprob) -> str:
    return token.text.decode(errors="backslashreplace")


def _logprob(token: pb.TokenLogprob) -> float:
    """JSON has no infinity."""
    return token.logprob if token.logprob > -9999 else -9999.0


def _explained(token: pb.TokenLogprob) -> Json:
    return {"token": _text(token), "logprob": _logprob(token), "bytes": list(token.text)}


def _usage(usage: pb.Usage) -> Json:
    counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    details |= {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
    return {"usage": {**counts, "total_tokens": sum(counts.values()), **details}}
