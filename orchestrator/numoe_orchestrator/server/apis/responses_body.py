"""The requests of OpenAI's /v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
from collections.abc import Collection
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.fields import (
    Content,
    Items,
    Json,
    RequestObject,
    ResponseFormat,
    TypedObject,
    content_of,
    string_as_list,
    text_of,
)
from numoe_orchestrator.server.apis.request_body import RequestBody, can_go_on, with_system_messages_merged
from numoe_orchestrator.server.apis.tools import Function, only_allowed

_CALL_TYPES = ("function_call", "custom_tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")


class _Callable(Function, TypedObject):
    known_types: ClassVar[Collection[str]] = ("function", "custom")

    @property
    def is_free_text(self) -> bool:
        return self.type == "custom"


class _Tool(_Callable):
    known_types = (*_Callable.known_types, "namespace")

    tools: Items[_Callable] = Field(default_factory=list)

    def callable_tools(self) -> list[_Callable]:
        """Agents also offer tools that only OpenAI can run. The model is not told of those."""
        members = [tool.model_copy(update={"namespace": self.name}) for tool in self.tools]
        return [tool for tool in (self, *members) if tool.type in _Callable.known_types]

    def echo(self) -> Json:
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        return self.model_dump(exclude_unset=True)


class _InputItem(Function, TypedObject):
    """This has the fields of every type of item."""

    known_types = ("message", "reasoning", "additional_tools", *_CALL_TYPES, *_RESULT_TYPES)

    type: str = "message"
    role: str = "user"
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    output: Content = Field(default_factory=list)
    call_id: str = ""
    tools: Items[_Tool] = Field(default_factory=list)

    def as_message(self) -> pb.Message:
        if self.type == "message":
            return pb.Message(role=self.role, **content_of(self.content))
        if self.type == "reasoning":
            return pb.Message(role="assistant", reasoning=text_of(self.content or self.summary))
        if self.type in _CALL_TYPES:
            call = self.as_call(self.call_id, is_free_text=self.type == "custom_tool_call")
            return pb.Message(role="assistant", tool_calls=[call])
        if self.type in _RESULT_TYPES:
            return pb.Message(role="tool", tool_call_id=self.call_id, **content_of(self.output))
        return pb.Message(role="assistant" if self.type.endswith("_call") else "user", content=self.placeholder)


class _ToolChoice(Function):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_Tool] = Field(default_factory=list)


class _TextOptions(RequestObject):
    format: ResponseFormat = ResponseFormat()


class ResponsesBody(RequestBody):
    input: Annotated[Items[_InputItem], string_as_list(lambda text: {"content": text}), Field(min_length=1)]
    instructions: str | None = None
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: str | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()

    @property
    def callable_tools(self) -> list[_Callable]:
        """Items of the input may bring more tools. A later definition replaces an earlier one."""
        added: dict[str, _Callable] = {}
        for item in self.input:
            added.update((member.full_name, member) for member in _callables_among(item.tools))
        kept = [tool for tool in _callables_among(self.tools) if tool.full_name not in added]
        return [*kept, *added.values()]

    def request(self) -> pb.GenerateRequest:
        messages = self._conversation()
        tools = [tool.as_tool(tool.is_free_text) for tool in self.callable_tools]
        choice = self.tool_choice
        if isinstance(choice, str):
            choice_fields = {"tool_choice": choice}
        elif choice.type == "allowed_tools":
            tools = only_allowed(tools, {tool.full_name for tool in _callables_among(choice.tools)})
            choice_fields = {"tool_choice": choice.mode}
        else:
            choice_fields = {"required_tool": choice.full_name or choice.type}
        return self._request_with(
            self.text.format,
            messages=with_system_messages_merged(messages),
            continue_last_message=self.input[-1].type == "message" and can_go_on(messages[-1]),
            tools=tools,
            single_tool_call=not self.parallel_tool_calls,
            **choice_fields,
        )

    def _conversation(self) -> list[pb.Message]:
        messages = []
        if self.instructions:
            messages.append(pb.Message(role="system", content=self.instructions))
        of_items = (item.as_message() for item in self.input if item.type != "additional_tools")
        for role, group in itertools.groupby(of_items, lambda message: message.role):
            neighbours = list(group)
            messages += [_one_turn(neighbours)] if role == "assistant" else neighbours
        return messages


def _callables_among(tools: list[_Tool]) -> list[_Callable]:
    return [member for tool in tools for member in tool.callable_tools()]


def _one_turn(messages: list[pb.Message]) -> pb.Message:
    """One turn of the assistant is several items: its reasoning, its text and its calls."""
    return pb.Message(
        role="assistant",
        content="".join(message.content for message in messages),
        images=[image for message in messages for image in message.images],
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        tool_calls=[call for message in messages for call in message.tool_calls],
    )
