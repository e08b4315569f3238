"""What OpenAI's two completion APIs share. llama-server's own /completion takes the same fields."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.options import MAX_BIAS
from numoe_orchestrator.server.apis.fields import Int32, Items, Json, RequestObject, ResponseFormat, string_as_list
from numoe_orchestrator.server.apis.request_body import RequestBody
from numoe_orchestrator.server.apis.translation import JoiningTranslation, new_id
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.


def _as_pairs(biases: Any) -> Any:
    return list(biases.items()) if isinstance(biases, dict) else biases


# A bias is for a token, or for each token of a text. False bans the token.
_Bias = tuple[Annotated[Int32 | str, Field(union_mode="left_to_right")], float | Literal[False]]


class _StreamOptions(RequestObject):
    include_usage: bool = False


class CompletionBody(RequestBody):
    n: Int32 | None = None
    n_cmpl: Int32 | None = None
    stop: Annotated[Items[str], string_as_list()] = Field(default_factory=list)
    logit_bias: Annotated[list[_Bias], Field(fail_fast=True), BeforeValidator(_as_pairs)] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat()
    stream_options: _StreamOptions = _StreamOptions()
    best_of: int = 1
    return_progress: bool = False

    @property
    def choice_count(self) -> int:
        return self.n or self.n_cmpl or 1

    def requests(self, tokenizer: Tokenizer) -> list[pb.GenerateRequest]:
        request = self.request()
        for biased, bias in self.logit_bias:
            tokens = tokenizer.encode_inner(biased) if isinstance(biased, str) else [biased]
            for token in tokens:
                request.logit_bias[token] = -MAX_BIAS if bias is False else bias
        return [request]

    def _completion_request(self, **own_fields: Any) -> pb.GenerateRequest:
        if self.best_of > self.choice_count:
            raise InputError("numoe does not implement a best_of that is more than n.")
        choices = self.n_cmpl if self.n is None else self.n
        own_fields["return_progress"] = self.return_progress and self.stream
        return self._request_with(self.response_format, n=choices, stop=self.stop, **own_fields)


_CompletionBodyT = TypeVar("_CompletionBodyT", bound=CompletionBody)


class CompletionTranslation(JoiningTranslation[_CompletionBodyT]):
    """In both APIs, a result and an event have the same shape: an object with a list of choices."""

    ending = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, body: _CompletionBodyT, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._id = new_id(self.id_prefix)

    @abstractmethod
    def _own_choice_fields(self, reply: pb.GenerateReply) -> Json:
        """`reply` is a chunk in a stream, and otherwise a whole reply."""

    def events_of(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        if chunk.HasField("progress"):
            yield {**self._completion([self._choice(chunk)]), **progress_json(chunk.progress)}
        if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.prompt or chunk.finish_reason:
            yield self._completion([self._choice(chunk)], timed=chunk)
        if chunk.HasField("usage") and self.body.stream_options.include_usage:
            yield self._completion([], chunk.usage, timed=chunk)

    def result_of(self, whole: pb.GenerateReply) -> Json:
        choices = [self._choice(reply) for reply in (whole, *whole.others)]
        return self._completion(choices, whole.usage, timed=whole)

    def _choice(self, reply: pb.GenerateReply) -> Json:
        return {
            "index": reply.index,
            "logprobs": None,
            **self._own_choice_fields(reply),
            "finish_reason": reply.finish_reason or None,
        }

    def _completion(
        self, choices: list[Json], usage: pb.Usage | None = None, timed: pb.GenerateReply | None = None
    ) -> Json:
        completion: Json = {
            "id": self._id,
            "object": self.event_object if self.body.stream else self.result_object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        if timed is not None and timed.HasField("timings"):
            completion["timings"] = timings_json(timed.timings)
        if usage is not None:
            completion["usage"] = _usage_json(usage)
        elif self.body.stream_options.include_usage:
            completion["usage"] = None
        return completion


def token_text(token: pb.TokenLogprob) -> str:
    return token.text.decode(errors="backslashreplace")


def finite_logprob(token: pb.TokenLogprob) -> float:
    return token.logprob if token.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _token_json(token: pb.TokenLogprob) -> Json:
    return {"id": token.token, "token": token_text(token), "logprob": finite_logprob(token), "bytes": list(token.text)}


def logprobs_json(token: pb.TokenLogprob) -> Json:
    return {**_token_json(token), "top_logprobs": [_token_json(candidate) for candidate in token.top]}


def _usage_json(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def progress_json(progress: pb.PromptProgress) -> Json:
    """The fields have llama-server's names."""
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": {**counts, "time_ms": round(1000 * progress.seconds)}}


def timings_json(timings: pb.Timings) -> Json:
    """The fields have llama-server's names."""
    computed = timings.tokens.prompt_tokens - timings.tokens.cached_tokens
    generated = timings.tokens.completion_tokens
    return {
        "cache_n": timings.tokens.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * timings.prompt_seconds,
        "prompt_per_token_ms": 1000 * timings.prompt_seconds / max(1, computed),
        "prompt_per_second": timings.prompt_tokens_per_second,
        "predicted_n": generated,
        "predicted_ms": 1000 * timings.generation_seconds,
        "predicted_per_token_ms": 1000 * timings.generation_seconds / max(1, generated - 1),
        "predicted_per_second": timings.generation_tokens_per_second,
    }
