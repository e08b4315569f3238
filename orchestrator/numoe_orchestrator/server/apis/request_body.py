"""The fields that every API's request may have, and how they become a GenerateRequest."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import Field, model_validator

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.fields import (
    Int32,
    Items,
    Json,
    RequestObject,
    ResponseFormat,
    optional_json,
    string_as_list,
)
from numoe_orchestrator.server.apis.unobeyed import refuse_unobeyed
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

_Value = TypeVar("_Value")

# These are llama.cpp's conventions.
_NO_LIMIT = -1
_RANDOM_SEED = -1


class _ThinkingOptions(RequestObject):
    type: str = ""
    budget_tokens: Int32 | None = None

    @property
    def is_enabled(self) -> bool | None:
        return self.type != "disabled" if self.type else None


class _ReasoningOptions(RequestObject):
    effort: str = ""
    enabled: bool | None = None
    max_tokens: Int32 | None = None


class RequestBody(RequestObject, ABC):
    """Servers spell these settings in different ways, and every API here takes each spelling."""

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
    typical_p: float | None = None
    typ_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Int32 | None = None
    dry_penalty_last_n: Int32 | None = None
    dry_sequence_breakers: Items[str] | None = None
    mirostat: Int32 | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    samplers: Annotated[Items[str], string_as_list()] | None = None

    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    max_output_tokens: Int32 | None = None
    max_new_tokens: Int32 | None = None
    n_predict: Int32 | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[Int32] = Field(default_factory=list)

    grammar: str = ""
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    output_format: ResponseFormat = ResponseFormat()

    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: _ThinkingOptions = _ThinkingOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    reasoning_effort: str = ""
    reasoning_format: str = ""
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
    def request(self) -> pb.GenerateRequest:
        """Leaves out whatever only a tokenizer can make."""

    def requests(self, tokenizer: Tokenizer) -> list[pb.GenerateRequest]:
        """Returns a whole request for each of the body's prompts."""
        return [self.request()]

    @property
    def asks_to_continue(self) -> bool:
        """Says whether a last message of the assistant's is to go on even where the service has switched that off."""
        return False

    @property
    def token_limit(self) -> int | None:
        return _first_limit(
            self.n_predict, self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.max_new_tokens
        )

    def _request_with(self, response_format: ResponseFormat, effort: str = "", **own_fields: Any) -> pb.GenerateRequest:
        """Joins the common fields with the arguments, which come from the API's own fields."""
        template_variables = self._thinking_variables(effort) | self.chat_template_kwargs
        reasoning_budget = _first_limit(
            self.thinking.budget_tokens, self.reasoning.max_tokens, self.thinking_budget_tokens, self.reasoning_budget
        )
        return pb.GenerateRequest(
            **own_fields,
            sampling=self._sampling(),
            max_tokens=self.token_limit,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            grammar=self.grammar,
            json_schema=self._schema_text(response_format),
            lenient_schema=not (response_format.is_strict or self.output_format.is_strict),
            reasoning_format=self.reasoning_format,
            partial_tool_calls=self.stream,
            chat_template_kwargs=optional_json(template_variables or None),
            reasoning_budget=reasoning_budget,
            cache_salt=self.cache_salt,
        )

    def _sampling(self) -> pb.Sampling:
        settings = {field.name: getattr(self, field.name) for field in pb.Sampling.DESCRIPTOR.fields}
        settings["seed"] = None if self.seed is None or self.seed == _RANDOM_SEED else self.seed % 2**64
        settings["repeat_penalty"] = _first_given(self.repeat_penalty, self.repetition_penalty)
        settings["typical_p"] = _first_given(self.typical_p, self.typ_p)
        if self.samplers is not None:
            settings["samplers"] = ";".join(self.samplers)
        if self.dry_sequence_breakers == []:
            settings["dry_sequence_breakers"] = [""]
        return pb.Sampling(**settings)

    def _schema_text(self, response_format: ResponseFormat) -> str:
        """Several fields may give a schema, as long as they agree. The text is empty if none does."""
        schemas = (
            response_format.wanted_schema(),
            self.output_format.wanted_schema(),
            self.json_schema,
            self.guided_json,
        )
        texts = set()
        for schema in schemas:
            texts.add(schema if isinstance(schema, str) else optional_json(schema))
        texts.discard("")
        if len(texts) > 1:
            raise InputError("The request has two schemas. Give one of its format, json_schema and guided_json.")
        return texts.pop() if texts else ""

    def _thinking_variables(self, effort: str) -> Json:
        effort = effort or self.reasoning_effort or self.reasoning.effort
        is_enabled = _first_given(self.enable_thinking, self.thinking.is_enabled, self.reasoning.enabled)
        if effort == "none" or is_enabled is False:
            return {"enable_thinking": False}

        variables: Json = {}
        if is_enabled:
            variables["enable_thinking"] = True
        if effort:
            variables["reasoning_effort"] = "low" if effort == "minimal" else effort  # gpt-oss's scale starts at low.
        return variables


def with_system_messages_merged(messages: Iterable[pb.Message]) -> list[pb.Message]:
    """Many templates take only one system message, and none knows the role `developer`."""
    merged: list[pb.Message] = []
    for is_system, neighbours in itertools.groupby(messages, lambda message: message.role in ("system", "developer")):
        if is_system:
            run = list(neighbours)
            images = [image for message in run for image in message.images]
            merged.append(pb.Message(role="system", content="\n\n".join(each.content for each in run), images=images))
        else:
            merged += neighbours
    return merged


def can_go_on(message: pb.Message) -> bool:
    """Says whether a conversation's last message is a reply that the model can continue."""
    return message.role == "assistant" and not message.tool_calls


def _first_given(*values: _Value | None) -> _Value | None:
    for value in values:
        if value is not None:
            return value
    return None


def _first_limit(*limits: int | None) -> int | None:
    limit = _first_given(*limits)
    return None if limit == _NO_LIMIT else limit
