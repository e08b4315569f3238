"""What the APIs share: the shape of a translation, sampling fields, and content parts."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]

_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class Shape(BaseModel):
    """Clients send many fields that mean nothing here, and null for any that they leave unset."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


def listed(wrap: Any = lambda text: text) -> BeforeValidator:
    """For a list that may be given as one string."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


class Part(Shape):
    type: str
    text: str = ""
    refusal: str = ""


AS_PART = listed(lambda text: {"type": "text", "text": text})
Content = Annotated[list[Part], AS_PART]


def text_of(parts: Iterable[Part]) -> str:
    texts = []
    for part in parts:
        if part.type not in _TEXT_PARTS:
            raise InputError(f"numoe reads only text, and a message has a part of the type {part.type!r:.60}.")
        texts.append(part.text or part.refusal)
    return "\n".join(texts)


def conversation(messages: Iterable[pb.Message]) -> list[pb.Message]:
    """Many templates take only one system message, and none knows a developer."""
    merged: list[pb.Message] = []
    for message in messages:
        message.role = "system" if message.role == "developer" else message.role
        if merged and message.role == merged[-1].role == "system":
            merged[-1].content += f"\n\n{message.content}"
        else:
            merged.append(message)
    return merged


def as_json(value: Json | None) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def _thinking_variables(thinks: bool | str | None) -> Json:
    if isinstance(thinks, bool) or thinks == "none":
        return {"enable_thinking": thinks is True}
    return {"reasoning_effort": "low" if thinks == "minimal" else thinks} if thinks else {}  # gpt-oss starts at low.


class Body(Shape, ABC):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    # llama.cpp's and vLLM's.
    top_k: Int32 | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Int32 | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @abstractmethod
    def request(self) -> pb.GenerateRequest: ...

    def _request(self, thinks: bool | str | None = None, **fields: Any) -> pb.GenerateRequest:
        """`thinks` says whether, or with how much effort."""
        sampling = {field.name: getattr(self, field.name) for field in pb.Sampling.DESCRIPTOR.fields}
        sampling["seed"] = None if self.seed is None or self.seed == -1 else self.seed % 2**64
        sampling["repeat_penalty"] = self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty
        variables = _thinking_variables(thinks) | self.chat_template_kwargs
        return pb.GenerateRequest(
            **fields,
            sampling=pb.Sampling(**sampling),
            ignore_eos=self.ignore_eos,
            chat_template_kwargs=as_json(variables or None),
        )


B = TypeVar("B", bound=Body)


class Translation(ABC, Generic[B]):
    """Of one reply. Its events are sent only for a stream, and `result` only otherwise."""

    takes: ClassVar[type[Body]]
    keep_alive: ClassVar[str] = ": keep-alive\n\n"
    ending: ClassVar[str] = ""

    def __init__(self, body: B, model: str, prompt_tokens: int) -> None:
        self.body, self.model, self.prompt_tokens, self.created = body, model, prompt_tokens, int(time.time())

    def start(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def feed(self, piece: pb.GenerateReply) -> Iterator[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def failure(self, status: int, message: str) -> Json:
        """The event that ends a stream which has begun."""
        return self.error(status, message)
