"""Checks a request's messages and tools, and gives them the shapes that chat templates take."""

from collections.abc import Callable, Mapping
from typing import Any

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.json_text import parse_object, without_half_surrogates
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS
from numoe_orchestrator.text.tool_calls.calls import Tools

MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_NAME_CHARACTERS = 256
MAX_SCHEMA_CHARACTERS = 256 << 10


def tool_schemas(request: pb.GenerateRequest) -> Tools:
    """Returns the schema of each tool's arguments, by the tool's name."""
    valid_names = {tool.name for tool in request.tools if 0 < len(tool.name) <= MAX_NAME_CHARACTERS}
    if len(valid_names) != len(request.tools) or len(request.tools) > MAX_TOOLS:
        raise InputError(
            f"Give up to {MAX_TOOLS} tools, each with its own name of up to {MAX_NAME_CHARACTERS} characters."
        )
    schemas = {}
    for tool in request.tools:
        schema = parse_object(tool.parameters, f"The schema of {tool.name!r}", MAX_SCHEMA_CHARACTERS)
        schemas[tool.name] = schema or {"type": "object", "properties": {}}
    return schemas


def template_tools(request: pb.GenerateRequest, schemas: Tools) -> list[dict[str, Any]]:
    if request.tool_choice == "none":
        return []
    tools = []
    for tool in request.tools:
        function = {"name": tool.name, "description": tool.description, "parameters": schemas[tool.name]}
        tools.append({"type": "function", "function": function})
    return tools


def template_messages(request: pb.GenerateRequest, content_of: Callable[[pb.Message], str]) -> list[dict[str, Any]]:
    if len(request.messages) > MAX_MESSAGES or not all(message.role for message in request.messages):
        raise InputError(f"Give up to {MAX_MESSAGES} messages, each with a role.")
    messages = []
    tool_by_call_id = {}  # This is filled along the way, because a client may use an id again in a later turn.
    for message in request.messages:
        for call in message.tool_calls:
            tool_by_call_id[call.id] = call.name
        messages.append(_template_message(message, content_of(message), tool_by_call_id))
    return messages


def _template_message(message: pb.Message, content: str, tool_by_call_id: Mapping[str, str]) -> dict[str, Any]:
    """Empty fields are left out, except for the content."""
    fields: dict[str, Any] = {"role": message.role, "content": content}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call) for call in message.tool_calls]
    name = message.name
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
        name = tool_by_call_id.get(message.tool_call_id, name)
    if name:
        fields["name"] = name
    return fields


def _template_call(call: pb.ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments_of(call)}}


def _arguments_of(call: pb.ToolCall) -> dict[str, Any]:
    """Templates need an object. A call that was cut off stays in a history, so it is shown as it was written."""
    try:
        text = without_half_surrogates(call.arguments.strip() or "{}").decode()
        return parse_object(text, "A call", MAX_TEXT_CHARACTERS)
    except (ValueError, RecursionError, InputError):
        return {"unreadable_arguments": call.arguments}
