"""The kinds of value that the requests of several APIs hold."""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class RequestObject(BaseModel):
    """A JSON object in a request. Clients send many fields that mean nothing here, and null for any that is unset."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


def string_as_list(item_from_string: Callable[[str], Any] = str) -> BeforeValidator:
    """Goes into `Annotated`, for a list that a client may also give as one string."""

    def to_list(value: Any) -> Any:
        return [item_from_string(value)] if isinstance(value, str) else value

    return BeforeValidator(to_list)


def optional_json(value: Json | None) -> str:
    """The proto's fields that hold JSON are empty when they are unset."""
    return "" if value is None else json.dumps(value, ensure_ascii=False)


class ContentPart(RequestObject):
    type: str
    text: str = ""
    refusal: str = ""


STRING_AS_TEXT_PART = string_as_list(lambda text: {"type": "text", "text": text})
Content = Annotated[list[ContentPart], STRING_AS_TEXT_PART]


def text_of(parts: Iterable[ContentPart]) -> str:
    texts = []
    for part in parts:
        if part.type not in _TEXT_PART_TYPES:
            raise InputError(f"numoe reads only text, and a message has a part of the type {part.type!r:.60}.")
        texts.append(part.text or part.refusal)
    return "\n".join(texts)


class ResponseFormat(RequestObject):
    """The schema is either directly under `schema`, or under `json_schema.schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    direct_schema: Json | None = Field(default=None, alias="schema")
    json_schema: Json = Field(default_factory=dict)

    def wanted_schema(self) -> Json | None:
        if self.type == "text":
            return None
        schema: Json | None = self.json_schema.get("schema", self.direct_schema)
        if schema is not None:
            return schema
        if self.type == "json_schema":
            raise InputError("The format json_schema needs a schema.")
        return {"type": "object"}


class Function(RequestObject):
    """In OpenAI's APIs, this one shape serves for a tool's definition and for a call of it."""

    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    arguments: str | Json = ""

    def as_tool(self) -> pb.Tool:
        parameters = optional_json(self.parameters)
        return pb.Tool(name=self.name, description=self.description, parameters=parameters, strict=self.strict)

    def as_call(self, call_id: str) -> pb.ToolCall:
        arguments = self.arguments if isinstance(self.arguments, str) else optional_json(self.arguments)
        return pb.ToolCall(id=call_id, name=self.name, arguments=arguments)
