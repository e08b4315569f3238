"""What the APIs share: the shape of a translation, common fields, and content parts."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.unobeyed import refuse_unobeyed

T = TypeVar("T")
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


class Format(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(default=None, alias="schema")
    json_schema: Json = Field(default_factory=dict)

    def wanted_schema(self) -> Json | None:
        schema: Json | None = self.json_schema.get("schema", self.given)
        if self.type == "json_schema" and schema is None:
            raise InputError("The format json_schema needs a schema.")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class _Thinking(Shape):
    type: str = ""
    budget_tokens: Int32 | None = None


class _Reasoning(Shape):
    effort: str = ""
    enabled: bool | None = None
    max_tokens: Int32 | None = None


def _first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _unless_unlimited(count: int | None) -> int | None:
    """llama.cpp says -1 for no limit."""
    return None if count == -1 else count


class Body(Shape, ABC):
    """Every API takes each server's spelling of these."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Int32 | None = None

    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    max_output_tokens: Int32 | None = None
    max_new_tokens: Int32 | None = None
    n_predict: Int32 | None = None
    ignore_eos: bool = False
    stop_token_ids: list[Int32] = Field(default_factory=list)

    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    output_format: Format = Format()

    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: _Thinking = _Thinking()
    reasoning: _Reasoning = _Reasoning()
    reasoning_effort: str = ""
    reasoning_budget: Int32 | None = None
    thinking_budget_tokens: Int32 | None = None

    cache_salt: str = ""

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_dropped(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_unobeyed(fields, cls.model_fields)
        return fields

    @abstractmethod
    def request(self) -> pb.GenerateRequest: ...

    @property
    def token_limit(self) -> int | None:
        others = (self.max_output_tokens, self.max_tokens, self.max_new_tokens)
        return _unless_unlimited(_first_given(self.n_predict, self.max_completion_tokens, *others))

    def _request(self, form: Format, effort: str = "", **fields: Any) -> pb.GenerateRequest:
        """`form` and `effort` come from the API's own fields."""
        sampling = {field.name: getattr(self, field.name) for field in pb.Sampling.DESCRIPTOR.fields}
        sampling["seed"] = None if self.seed is None or self.seed == -1 else self.seed % 2**64
        sampling["repeat_penalty"] = _first_given(self.repeat_penalty, self.repetition_penalty)
        variables = self._thinking_variables(effort) | self.chat_template_kwargs
        budgets = (self.thinking.budget_tokens, self.reasoning.max_tokens, self.thinking_budget_tokens)
        return pb.GenerateRequest(
            **fields,
            sampling=pb.Sampling(**sampling),
            max_tokens=self.token_limit,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            json_schema=self._schema_text(form),
            chat_template_kwargs=as_json(variables or None),
            reasoning_budget=_unless_unlimited(_first_given(*budgets, self.reasoning_budget)),
            cache_salt=self.cache_salt,
        )

    def _schema_text(self, form: Format) -> str:
        given = (form.wanted_schema(), self.output_format.wanted_schema(), self.json_schema, self.guided_json)
        texts = {schema if isinstance(schema, str) else as_json(schema) for schema in given} - {""}
        if len(texts) > 1:
            raise InputError("The request has two schemas. Give one of its format, json_schema and guided_json.")
        return "".join(texts)

    def _thinking_variables(self, effort: str) -> Json:
        effort = effort or self.reasoning_effort or self.reasoning.effort
        by_type = self.thinking.type != "disabled" if self.thinking.type else None
        thinks = False if effort == "none" else _first_given(self.enable_thinking, by_type, self.reasoning.enabled)
        variables: Json = {} if thinks is None else {"enable_thinking": thinks}
        if effort and thinks is not False:
            variables["reasoning_effort"] = "low" if effort == "minimal" else effort  # gpt-oss starts at low.
        return variables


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
