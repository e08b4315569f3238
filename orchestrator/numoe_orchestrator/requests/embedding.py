"""What the `Embed` and `Rerank` calls do."""

import asyncio
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.stamps import check_unchanged
from numoe.errors import InputError, NumoeError, UnsupportedError
from numoe.models.model import CLASSIFIER, LanguageModel
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Engine, Timeline, timed_out
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys
from numoe_orchestrator.engine.policies.pooling import Pooling
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import Capacity
from numoe_orchestrator.requests.observer import RequestObserver
from numoe_orchestrator.requests.parser import RequestParser
from numoe_orchestrator.requests.work_lanes import off_the_loop
from numoe_orchestrator.text.rerank_prompt import ANSWERS, rerank_prompt

MAX_INPUTS = 2048
MAX_TOKENS = 4 << 20  # This is for all of a request's inputs together.
_INPUTS_AT_ONCE = 64  # Between two such groups, requests that have come later get their turn.

_Vectors = NDArray[np.float64]


class Embedder:
    """Without `pooling`, the model neither embeds nor reranks."""

    def __init__(
        self,
        model: LanguageModel,
        pooling: str | None,
        engine: Engine,
        parser: RequestParser,
        capacity: Capacity,
        observer: RequestObserver,
        timeout_seconds: float | None,
    ) -> None:
        self._model = model
        self._pooling = pooling
        self._engine = engine
        self._parser = parser
        self._tokenizer = parser.tokenizer
        self._capacity = capacity
        self._observer = observer
        self._timeout_seconds = timeout_seconds

    async def embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedReply:
        if self._pooling == "rank":
            raise UnsupportedError("This model reranks, and makes no embeddings. Use /v1/rerank.")
        if not self._pooling:
            raise UnsupportedError("This model was not made for embeddings. To use it so, serve it with --embeddings.")
        width = self._model.embedding.hidden
        if request.HasField("dimensions") and not 1 <= request.dimensions <= width:
            raise InputError(f"dimensions is {request.dimensions}, but must be from 1 to {width}.")

        with self._capacity.holding_for(caller.key):
            texts = await off_the_loop(request.ByteSize(), lambda: self._texts_to_embed(request))
            vectors = await self._pooled(texts, caller)
        vectors = vectors[:, : request.dimensions or width]
        if not request.keep_length:
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            vectors = vectors / np.where(lengths > 0, lengths, 1)
        embeddings = (pb.Embedding(values=vector.tolist()) for vector in vectors)
        reply = await off_the_loop(vectors.nbytes, lambda: pb.EmbedReply(embeddings=embeddings))
        reply.usage.prompt_tokens = sum(map(len, texts))
        return reply

    async def rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankReply:
        if self._pooling != "rank":
            raise UnsupportedError("This model does not say that it reranks. If it does, serve it with --reranking.")
        with self._capacity.holding_for(caller.key):
            size = request.ByteSize() + len(request.query) * len(request.documents)
            texts = await off_the_loop(size, lambda: self._prompts_to_judge(request))
            direction = await asyncio.to_thread(lambda: self._direction_of_yes)
            margins = await self._pooled(texts, caller) @ direction
        scores = (1 + np.tanh(margins / 2)) / 2  # This is the logistic function.
        return pb.RerankReply(scores=scores.tolist(), usage=pb.Usage(prompt_tokens=sum(map(len, texts))))

    def _texts_to_embed(self, request: pb.EmbedRequest) -> list[list[int]]:
        _check_count(len(request.inputs), "inputs")
        limits = self._parser.limits
        texts = _Texts()
        for index, given in enumerate(request.inputs):
            if bool(given.text) == bool(given.token_ids):
                raise InputError(f"Input {index} must have a text or tokens, and not be empty.")
            tokens = list(given.token_ids) or self._tokenizer.with_bos(self._tokenizer.encode(given.text))
            ending = list(self._tokenizer.vocabulary.embedded_ending) if given.text else []
            if ending and tokens[-len(ending) :] == ending:
                del tokens[-len(ending) :]
            if request.truncate:
                del tokens[limits.context - len(ending) :]
            texts.add(limits.checked_text(tokens + ending, f"input {index}"))
        return texts.all

    def _prompts_to_judge(self, request: pb.RerankRequest) -> list[list[int]]:
        _check_count(len(request.documents), "documents")
        if not request.query:
            raise InputError("The query is empty.")
        texts = _Texts()
        for index, document in enumerate(request.documents):
            prompt = rerank_prompt(self._tokenizer, request.query, document)
            texts.add(self._parser.limits.checked_text(prompt, f"query with document {index}"))
        return texts.all

    @cached_property
    def _direction_of_yes(self) -> _Vectors:
        """A state times this is the logit of "yes", less the logit of "no"."""
        checkpoint = self._model.checkpoint
        matrix = checkpoint.skipped.get(CLASSIFIER)
        columns: list[int] = [0, 1]
        if matrix is None:
            matrix = checkpoint.tensors.get("output.weight") or checkpoint.tensors["token_embd.weight"]
            columns = [token for answer in ANSWERS for token in self._tokenizer.encode_inner(answer)]
            if len(columns) != len(ANSWERS):
                raise UnsupportedError('This model cannot rerank: it has no classifier, and no tokens "yes" and "no".')
        elif matrix.shape != (len(ANSWERS), self._model.embedding.hidden):
            raise UnsupportedError(
                f'This model\'s classifier has the shape {matrix.shape}, and not one for "yes" and "no".'
            )
        yes, no = (float_columns(matrix, 0, range(column, column + 1))[0] for column in columns)
        check_unchanged(checkpoint.stamps)
        return np.asarray(yes - no, np.float64)

    async def _pooled(self, texts: list[list[int]], caller: Caller) -> _Vectors:
        groups = []
        try:
            async with asyncio.timeout(self._timeout_seconds):
                for start in range(0, len(texts), _INPUTS_AT_ONCE):
                    groups.append(await self._pool_together(texts[start : start + _INPUTS_AT_ONCE], caller))
        except TimeoutError:
            assert self._timeout_seconds
            raise timed_out(self._timeout_seconds) from None
        vectors = np.concatenate(groups)
        if not np.isfinite(vectors).all():
            raise NumoeError("The model's hidden states are not numbers. Its weights may be damaged.")
        self._observer.on_scored(sum(map(len, texts)), caller.key.name)
        return vectors

    async def _pool_together(self, texts: list[list[int]], caller: Caller) -> _Vectors:
        policies = []
        timelines = {}
        for text in texts:
            if self._pooling == "cls":
                text = text[:1]  # The first token's state does not depend on later tokens.
            tokens = self._parser.limits.checked_text(text, "input")  # A new placement may have shrunk the context.
            policy = Pooling(first=0 if self._pooling == "mean" else len(tokens) - 1)
            sequence = Sequence(tokens, policy, PrefixKeys(caller.cache_scope("")), priority=caller.key.priority)
            policies.append(policy)
            timelines[sequence] = Timeline()
        async for _ in self._engine.follow(timelines):
            pass
        return np.array([policy.mean for policy in policies])


class _Texts:
    """Collects a request's texts, up to the limit."""

    def __init__(self) -> None:
        self.all: list[list[int]] = []
        self._token_count = 0

    def add(self, tokens: list[int]) -> None:
        self._token_count += len(tokens)
        if self._token_count > MAX_TOKENS:
            raise InputError(f"The request has more than {MAX_TOKENS} tokens in all. Send it in parts.")
        self.all.append(tokens)


def _check_count(count: int, what: str) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InputError(f"The request has {count} {what}, but may have from 1 to {MAX_INPUTS}.")
