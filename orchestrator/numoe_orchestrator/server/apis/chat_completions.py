"""OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import ClassVar, Literal

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.completions import CompletionBody, CompletionTranslation, logprobs_json
from numoe_orchestrator.server.apis.fields import Content, Int32, Items, Json, RequestObject, TypedObject, content_of
from numoe_orchestrator.server.apis.request_body import can_go_on, with_system_messages_merged
from numoe_orchestrator.server.apis.tools import Function, free_text_added, only_allowed


class _ChatTool(TypedObject):
    """This one shape serves for a tool, for a call of a tool, and for the choice of a tool."""

    known_types: ClassVar[Collection[str]] = ("function", "custom")

    type: str = "function"
    id: str = ""
    function: Function = Function()
    custom: Function = Function()

    @property
    def is_callable(self) -> bool:
        return self.type in self.known_types

    @property
    def is_free_text(self) -> bool:
        return self.type == "custom"

    @property
    def inner(self) -> Function:
        return self.custom if self.is_free_text else self.function


class _AllowedTools(RequestObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_ChatTool]


class _ToolChoice(_ChatTool):
    known_types = (*_ChatTool.known_types, "allowed_tools")

    allowed_tools: _AllowedTools | None = None


class _ChatMessage(RequestObject):
    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[_ChatTool] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    refusal: str = ""
    function_call: Function | None = None  # This field and the role "function" are the API's older form.

    def as_message(self) -> pb.Message:
        calls = [call.inner.as_call(call.id, call.is_free_text) for call in self.tool_calls if call.is_callable]
        if self.function_call:
            calls.append(self.function_call.as_call(""))
        placeholders = [call.placeholder for call in self.tool_calls if not call.is_callable]
        message = pb.Message(
            role="tool" if self.role == "function" else self.role,
            **content_of(self.content),
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
        )
        message.content = (message.content or self.refusal) + "".join(placeholders)
        return message


class ChatBody(CompletionBody):
    messages: Items[_ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: Items[_ChatTool] = Field(default_factory=list)
    tool_choice: str | _ToolChoice = ""
    parallel_tool_calls: bool = True
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True

    @property
    def asks_to_continue(self) -> bool:
        return bool(self.continue_final_message)

    def request(self) -> pb.GenerateRequest:
        messages = with_system_messages_merged(message.as_message() for message in self.messages)
        continues = can_go_on(messages[-1]) if self.continue_final_message is None else self.continue_final_message
        if not self.add_generation_prompt and not continues:
            raise InputError("numoe takes add_generation_prompt as false only with continue_final_message.")

        tools = [tool.inner.as_tool(tool.is_free_text) for tool in self.tools if tool.is_callable]
        choice = self.tool_choice
        if isinstance(choice, str):
            choice_fields = {"tool_choice": choice}
        elif choice.allowed_tools:
            tools = only_allowed(tools, {tool.inner.name for tool in choice.allowed_tools.tools if tool.is_callable})
            choice_fields = {"tool_choice": choice.allowed_tools.mode}
        else:
            choice_fields = {"required_tool": choice.inner.name or choice.type}
        wants_logprobs = self.logprobs or self.top_logprobs != 0
        return self._completion_request(
            messages=messages,
            continue_last_message=continues,
            logprobs=self.top_logprobs if wants_logprobs else None,
            tools=tools,
            single_tool_call=not self.parallel_tool_calls,
            **choice_fields,
        )


class ChatCompletion(CompletionTranslation[ChatBody]):
    takes = ChatBody
    id_prefix = "chatcmpl-"
    result_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._calls: dict[int, list[pb.ToolCall]] = defaultdict(list)  # The key is a choice's index.
        self._free_text_tools = {tool.inner.name for tool in body.tools if tool.is_free_text}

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
            message["tool_calls"] = [self._call_entry(call, self._calls[reply.index]) for call in reply.tool_calls]

        fields: Json = {}
        if self.body.stream:
            fields["delta"] = message
        else:
            empty_content = None if reply.tool_calls else ""
            fields["message"] = {"role": "assistant", "content": empty_content, "refusal": None, **message}
        if reply.logprobs:
            fields["logprobs"] = {"content": map(logprobs_json, reply.logprobs), "refusal": None}
        return fields

    def _call_entry(self, call: pb.ToolCall, calls_so_far: list[pb.ToolCall]) -> Json:
        """An entry without an id goes on with the choice's last call."""
        if call.id:
            calls_so_far.append(pb.ToolCall(name=call.name))
        whole = calls_so_far[-1]
        if whole.name in self._free_text_tools:
            kind = "custom"
            fields = {"input": free_text_added(whole.arguments, call.arguments)}
            whole.arguments += call.arguments
        else:
            kind = "function"
            fields = {"arguments": call.arguments}

        entry: Json = {kind: fields}
        if call.id:
            entry = {"id": call.id, "type": kind, kind: {"name": call.name, **fields}}
        if self.body.stream:
            entry["index"] = len(calls_so_far) - 1
        return entry
