"""OpenAI's /v1/completions."""

import itertools
from collections import Counter
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.completions import CompletionBody, CompletionTranslation, finite_logprob, token_text
from numoe_orchestrator.server.apis.fields import Int32, Items, Json
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

MAX_PROMPTS = 256

_Prompt = str | Items[Int32 | str]  # A list has tokens, and perhaps texts between them.


def _as_prompts(value: Any) -> Any:
    """A list is one prompt if it has tokens of its own, and otherwise a list of prompts."""
    if not isinstance(value, list):
        return [value]
    has_tokens = any(isinstance(item, int) for item in value)
    has_lists = any(isinstance(item, list) for item in value)
    return [value] if has_tokens and not has_lists else value


class PromptsBody(CompletionBody):
    """A body with any number of bare prompts."""

    prompt: Annotated[Items[_Prompt], Field(min_length=1, max_length=MAX_PROMPTS), BeforeValidator(_as_prompts)]
    add_special_tokens: bool = True

    def requests(self, tokenizer: Tokenizer) -> list[pb.GenerateRequest]:
        (common,) = super().requests(tokenizer)
        requests = []
        for prompt in self.prompt:
            if isinstance(prompt, str) and self.add_special_tokens:
                request = pb.GenerateRequest(prompt=prompt)
            else:
                request = pb.GenerateRequest(token_ids=self._tokens_of(prompt, tokenizer))
            request.MergeFrom(common)
            requests.append(request)
        return requests

    def _tokens_of(self, prompt: _Prompt, tokenizer: Tokenizer) -> list[int]:
        items = [prompt] if isinstance(prompt, str) else prompt
        tokens = []
        for item in items:
            tokens += tokenizer.encode(item) if isinstance(item, str) else [item]
        starts_with_text = bool(items) and isinstance(items[0], str)
        return tokenizer.with_bos(tokens) if starts_with_text and self.add_special_tokens else tokens


class _TextBody(PromptsBody):
    logprobs: Int32 | None = None
    echo: bool = False

    def request(self) -> pb.GenerateRequest:
        return self._completion_request(logprobs=self.logprobs, echo=self.echo)


class TextCompletion(CompletionTranslation[_TextBody]):
    takes = _TextBody
    id_prefix = "cmpl-"
    result_object = "text_completion"
    event_object = "text_completion"

    def __init__(self, body: _TextBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._characters_sent: Counter[int] = Counter()  # The key is a choice's index.

    def _own_choice_fields(self, reply: pb.GenerateReply) -> Json:
        text = reply.prompt + reply.text
        tokens = [*reply.prompt_logprobs, *reply.logprobs]
        if not tokens:
            return {"text": text}
        texts = [token_text(token) for token in tokens]
        offsets = list(itertools.accumulate(map(len, texts), initial=self._characters_sent[reply.index]))
        self._characters_sent[reply.index] = offsets.pop()
        unscored = [None] if reply.prompt_logprobs else []  # Nothing comes before a prompt's first token.
        scored = tokens[len(unscored) :]
        logprobs = {
            "tokens": texts,
            "token_logprobs": [*unscored, *map(finite_logprob, scored)],
            "top_logprobs": itertools.chain(unscored, map(_top_logprobs, scored)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


def _top_logprobs(token: pb.TokenLogprob) -> Json:
    """Different tokens may have the same text. The likeliest of them stands for it."""
    top: Json = {}
    for candidate in (*token.top, token):
        top.setdefault(token_text(candidate), finite_logprob(candidate))
    return top
