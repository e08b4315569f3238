"""llama-server's own /completion and /infill."""

from collections.abc import Iterator
from typing import TypeVar

from pydantic import Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.completions import CompletionBody, logprobs_json, progress_json, timings_json
from numoe_orchestrator.server.apis.fields import Int32, Items, Json, RequestObject
from numoe_orchestrator.server.apis.text_completions import PromptsBody
from numoe_orchestrator.server.apis.translation import JoiningTranslation
from numoe_orchestrator.text.tokenizer.infill import Gap, Infill, SourceFile
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer


class _LlamaBody(CompletionBody):
    n_probs: Int32 = 0
    return_tokens: bool = False

    def request(self) -> pb.GenerateRequest:
        request = self._completion_request(logprobs=self.n_probs or None)
        if self.token_limit == 0:  # Clients ask for no token in order to fill the prefix cache.
            request.echo = True
            request.ClearField("logprobs")
        return request


class _CompletionBody(_LlamaBody, PromptsBody):
    pass


class _ExtraFile(RequestObject):
    filename: str = "file"
    text: str = ""


class _InfillBody(_LlamaBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_ExtraFile] = Field(default_factory=list)
    prompt: str = ""

    def requests(self, tokenizer: Tokenizer) -> list[pb.GenerateRequest]:
        (request,) = super().requests(tokenizer)
        infill = Infill(tokenizer)
        other_files = [SourceFile(file.filename, file.text) for file in self.input_extra]
        request.token_ids.extend(infill.prompt(Gap(self.input_prefix, self.input_suffix, self.prompt), other_files))
        request.stop_token_ids.extend(infill.stop_tokens)
        return [request]


_BodyT = TypeVar("_BodyT", bound=_LlamaBody)


class _LlamaTranslation(JoiningTranslation[_BodyT]):
    """The result of several replies is a list."""

    def events_of(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        if chunk.HasField("progress"):
            yield {**self._content(chunk), "stop": False, **progress_json(chunk.progress)}
        if chunk.token_ids:
            yield {**self._content(chunk), "stop": False}
        if chunk.finish_reason:
            yield {**self._content(pb.GenerateReply(index=chunk.index)), **self._ending(chunk)}

    def result_of(self, whole: pb.GenerateReply) -> Json | list[Json]:
        results = [{**self._content(reply), **self._ending(reply)} for reply in (whole, *whole.others)]
        return results if whole.others else results[0]

    def _content(self, reply: pb.GenerateReply) -> Json:
        tokens = list(reply.token_ids) if self.body.stream or self.body.return_tokens else []
        content: Json = {"index": reply.index, "content": reply.text, "tokens": tokens}
        if reply.logprobs:
            content["completion_probabilities"] = map(logprobs_json, reply.logprobs)
        return content

    def _ending(self, reply: pb.GenerateReply) -> Json:
        counts = reply.timings.tokens
        is_limit = reply.finish_reason == "length"
        stop_type = "word" if reply.stop_string else "eos"
        return {
            "stop": True,
            "model": self.model,
            "stop_type": "limit" if is_limit else stop_type,
            "stopping_word": reply.stop_string,
            "truncated": is_limit and counts.completion_tokens < (self.body.token_limit or 0),
            "tokens_predicted": counts.completion_tokens,
            "tokens_evaluated": counts.prompt_tokens,
            "tokens_cached": counts.cached_tokens,
            "timings": timings_json(reply.timings),
        }


class LlamaCompletion(_LlamaTranslation[_CompletionBody]):
    takes = _CompletionBody


class LlamaInfill(_LlamaTranslation[_InfillBody]):
    takes = _InfillBody
