"""OpenAI's tools and calls, as both its APIs have them. The model sees every kind of tool as a function."""

from collections.abc import Collection, Sequence

from pydantic import Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.fields import Json, RequestObject, optional_json
from numoe_orchestrator.text.tool_calls.values import partial_value

# A free-text tool becomes a function with this one argument.
_INPUT = "input"
_FREE_TEXT_PARAMETERS = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


class Function(RequestObject):
    """This one shape serves for a tool's definition and for a call of it, whether it takes JSON or free text."""

    name: str = ""
    namespace: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    arguments: str | Json = ""
    format: Json = Field(default_factory=dict)
    input: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name.lstrip('_')}" if self.namespace else self.name

    def as_tool(self, is_free_text: bool = False) -> pb.Tool:
        if not is_free_text:
            parameters = optional_json(self.parameters)
            return pb.Tool(name=self.full_name, description=self.description, parameters=parameters, strict=self.strict)
        paragraphs = [self.description, f"Give the whole text as the argument `{_INPUT}`."]
        match self.format:
            case {"definition": str(grammar)} | {"grammar": {"definition": str(grammar)}}:
                paragraphs.append(f"The text follows this grammar:\n{grammar}")
        description = "\n\n".join(filter(None, paragraphs))
        return pb.Tool(name=self.full_name, description=description, parameters=optional_json(_FREE_TEXT_PARAMETERS))

    def as_call(self, call_id: str, is_free_text: bool = False) -> pb.ToolCall:
        arguments = {_INPUT: self.input} if is_free_text else self.arguments
        text = arguments if isinstance(arguments, str) else optional_json(arguments)
        return pb.ToolCall(id=call_id, name=self.full_name, arguments=text)


def free_text_of(arguments_so_far: str) -> str:
    """Returns as much of a free-text tool's input as has been written. A model may give the argument another name."""
    match partial_value(arguments_so_far):
        case dict(arguments):
            return next((value for value in arguments.values() if isinstance(value, str)), "")
    return ""


def free_text_added(earlier_arguments: str, addition: str) -> str:
    """Returns what a free-text tool's input gains when the text of its arguments grows by `addition`."""
    return free_text_of(earlier_arguments + addition).removeprefix(free_text_of(earlier_arguments))


def only_allowed(tools: Sequence[pb.Tool], allowed_names: Collection[str]) -> list[pb.Tool]:
    offered_names = {tool.name for tool in tools}
    for name in allowed_names:
        if name not in offered_names:
            raise InputError(f"The allowed tool {name!r:.60} is not among the tools on offer.")
    return [tool for tool in tools if tool.name in allowed_names]
