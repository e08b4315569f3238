"""The kinds of value that the requests of several APIs hold."""

import base64
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from numoe.errors import InputError
from numoe_orchestrator.requests.images import PLACE

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # A million wrong items make one error.

TEXT_PART_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
IMAGE_PART_TYPES = ("image_url", "input_image", "image")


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


class TypedObject(RequestObject):
    """An object of an unknown type keeps nothing else, since its fields may have any shape."""

    known_types: ClassVar[Collection[str]]
    type: str

    @model_validator(mode="before")
    @classmethod
    def _keep_only_an_unknown_type(cls, fields: Any) -> Any:
        kind = fields.get("type") if isinstance(fields, dict) else None
        if isinstance(kind, str) and kind not in cls.known_types:
            return {"type": kind}
        return fields

    @property
    def placeholder(self) -> str:
        """The model is shown this in place of what it cannot read."""
        return f"[{self.type:.60} omitted]"


class ContentPart(TypedObject):
    known_types: ClassVar[Collection[str]] = (*TEXT_PART_TYPES, *IMAGE_PART_TYPES)

    text: str = ""
    refusal: str = ""
    image_url: Any = None  # OpenAI's APIs have an image here.
    source: Any = None  # Anthropic's API has an image here.

    @property
    def image(self) -> bytes:
        """This is empty unless the request itself holds the image."""
        match self.image_url or self.source:
            case str(url) | {"url": str(url)} if url.startswith("data:"):
                return decoded_image(url)
            case {"data": str(data)}:
                return decoded_image(data)
        return b""


def decoded_image(text: str) -> bytes:
    """Takes base64, or a data URL that has it. Anything else gives no bytes."""
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except ValueError:
        return b""


STRING_AS_TEXT_PART = string_as_list(lambda text: {"type": "text", "text": text})
Content = Annotated[Items[ContentPart], STRING_AS_TEXT_PART]


def text_of(parts: Iterable[ContentPart]) -> str:
    """A part that is no text, such as an image, becomes its placeholder."""
    texts = []
    for part in parts:
        if part.type in TEXT_PART_TYPES:
            texts.append(part.text or part.refusal)
        else:
            texts.append(part.placeholder)
    return "\n".join(texts)


def content_of(parts: Sequence[ContentPart]) -> dict[str, Any]:
    """Returns a message's fields `content` and `images`."""
    images = [part.image for part in parts if part.type in IMAGE_PART_TYPES]
    if not images:
        return {"content": text_of(parts)}
    content = ""
    for is_image, neighbours in itertools.groupby(parts, lambda part: part.type in IMAGE_PART_TYPES):
        run = list(neighbours)
        content += PLACE * len(run) if is_image else text_of(run).replace(PLACE, "")
    return {"content": content, "images": images}


class ResponseFormat(RequestObject):
    """The schema is either directly under `schema`, or under `json_schema.schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    direct_schema: Json | None = Field(default=None, alias="schema")
    json_schema: Json = Field(default_factory=dict)
    strict: bool = False

    @property
    def is_strict(self) -> bool:
        return self.strict or self.json_schema.get("strict") is True

    def wanted_schema(self) -> Json | None:
        if self.type == "text":
            return None
        schema: Json | None = self.json_schema.get("schema", self.direct_schema)
        if schema is not None:
            return schema
        if self.type == "json_schema":
            raise InputError("The format json_schema needs a schema.")
        return {"type": "object"}
