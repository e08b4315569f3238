"""Serves embeddings as OpenAI and llama-server do, and reranking as Jina, Cohere and llama-server do."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from pydantic import AliasChoices, BeforeValidator, Field

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.fields import Int32, Items, Json, RequestObject
from numoe_orchestrator.server.json_bodies import json_response, read_body
from numoe_orchestrator.server.key_guard import CALLER
from numoe_orchestrator.server.model_choice import served
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service

_NOT_NORMALISED = -1  # This is a value of llama-server's embd_normalize. Its 2 stands for a Euclidean length of 1.


def _one_input_as_list(given: Any) -> Any:
    is_tokens = isinstance(given, list) and bool(given) and isinstance(given[0], int)
    return [given] if is_tokens or isinstance(given, str) else given


def _text_of_document(given: Any) -> Any:
    return given.get("text") if isinstance(given, dict) else given


class EmbeddingBody(RequestObject):
    input: Annotated[Items[str | Items[Int32]], BeforeValidator(_one_input_as_list)] = Field(
        validation_alias=AliasChoices("input", "content", "prompt")
    )
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embd_normalize: Literal[-1, 2] = 2

    def request(self) -> pb.EmbedRequest:
        inputs = [
            pb.EmbedInput(text=each) if isinstance(each, str) else pb.EmbedInput(token_ids=each) for each in self.input
        ]
        return pb.EmbedRequest(
            inputs=inputs, dimensions=self.dimensions, keep_length=self.embd_normalize == _NOT_NORMALISED
        )


_BodyT = TypeVar("_BodyT", bound=EmbeddingBody)


class _RerankBody(RequestObject):
    query: str
    documents: Items[Annotated[str, BeforeValidator(_text_of_document)]]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False


def add_embedding_routes(application: web.Application, models: Models) -> None:
    handlers = {
        ("/v1/embeddings",): _openai_embeddings,
        ("/embedding", "/embeddings"): _llama_embeddings,
        ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"): _rerank,
    }
    for paths, handler in handlers.items():
        application.add_routes(web.post(path, served(models, handler)) for path in paths)


async def embed(service: Service, request: web.Request, kind: type[_BodyT]) -> tuple[_BodyT, pb.EmbedReply]:
    body, size = await read_body(request, kind)
    embed_request = await service.inference.compute(size, body.request)
    return body, await service.embedder.embed(embed_request, request[CALLER])


async def _openai_embeddings(service: Service, request: web.Request) -> web.Response:
    body, reply = await embed(service, request, EmbeddingBody)
    encode = _as_base64 if body.encoding_format == "base64" else list
    data = (
        {"object": "embedding", "index": index, "embedding": encode(embedding.values)}
        for index, embedding in enumerate(reply.embeddings)
    )
    result = {"object": "list", "model": service.setup.name, "data": data, "usage": _usage_json(reply.usage)}
    return await json_response(reply.ByteSize(), lambda: result)


async def _llama_embeddings(service: Service, request: web.Request) -> web.Response:
    _, reply = await embed(service, request, EmbeddingBody)
    result = ({"index": index, "embedding": [list(each.values)]} for index, each in enumerate(reply.embeddings))
    return await json_response(reply.ByteSize(), lambda: result)


async def _rerank(service: Service, request: web.Request) -> web.Response:
    body, size = await read_body(request, _RerankBody)
    reply = await service.embedder.rerank(pb.RerankRequest(query=body.query, documents=body.documents), request[CALLER])
    results: list[Json] = []
    best_first = sorted(enumerate(reply.scores), key=lambda scored: -scored[1])
    for index, score in best_first[: body.top_n]:
        results.append({"index": index, "relevance_score": score})
        if body.return_documents:
            results[-1]["document"] = {"text": body.documents[index]}
    result = {"object": "list", "model": service.setup.name, "results": results, "usage": _usage_json(reply.usage)}
    return await json_response(size, lambda: result)


def _as_base64(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def _usage_json(usage: pb.Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
