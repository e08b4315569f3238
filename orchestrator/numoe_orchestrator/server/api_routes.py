"""Serves the routes that generate, and those that list the model. It also checks every route's API key."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from numoe import rpc
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.server.apis.chat_completions import ChatCompletion
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.llama_completions import LlamaCompletion, LlamaInfill
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.request_body import RequestBody
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.server.apis.text_completions import TextCompletion
from numoe_orchestrator.server.apis.translation import Translation
from numoe_orchestrator.server.event_stream import EventStream
from numoe_orchestrator.server.http_errors import errors_as_refusals, refusal
from numoe_orchestrator.server.json_bodies import json_response, read_body
from numoe_orchestrator.service.service import Service

_Api = type[Translation[Any]]

_APIS: dict[str, _Api] = {
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Response,
    "/responses": Response,
    "/v1/messages": Message,
    "/completion": LlamaCompletion,
    "/completions": LlamaCompletion,
    "/infill": LlamaInfill,
}
_HEALTH_PATHS = ("/live", "/health", "/v1/health")  # These need no key.


def add_api(application: web.Application, service: Service, keys: Sequence[str]) -> None:
    """With no `keys`, every caller is let in."""
    started = int(time.time())
    routes = [web.post(path, partial(_generate, service, keys, api)) for path, api in _APIS.items()]
    routes += [web.get(path, partial(_list_models, service, started)) for path in ("/v1/models", "/models")]
    routes.append(web.get("/v1/models/{name:.+}", partial(_get_model, service, started)))
    routes.append(web.post("/v1/messages/count_tokens", partial(_count_tokens, service)))
    application.add_routes(routes)
    application.middlewares.append(web.middleware(partial(_check_key, keys)))
    application.middlewares.append(errors_as_refusals)


async def read_requests(
    service: Service, request: web.Request, kind: type[RequestBody]
) -> tuple[RequestBody, list[pb.GenerateRequest]]:
    body, size = await read_body(request, kind)
    inference = service.inference
    requests = await inference.compute(size, lambda: body.requests(inference.tokenizer))
    if not (service.setup.prefills_assistant or body.asks_to_continue):
        for each in requests:
            each.continue_last_message = False
    return body, requests


async def _check_key(keys: Sequence[str], request: web.Request, handler: Handler) -> web.StreamResponse:
    if keys and request.path not in _HEALTH_PATHS and not _accepted_key(request, keys):
        return refusal(request, 401, "The API key is missing or wrong.", "invalid_api_key")
    return await handler(request)


def _accepted_key(request: web.Request, keys: Sequence[str]) -> str | None:
    """OpenAI's clients send their key in Authorization, and Anthropic's in X-Api-Key."""
    openai_authorization = request.headers.get("Authorization", "")
    anthropic_authorization = f"Bearer {request.headers.get('X-Api-Key', '')}"
    for authorization in (openai_authorization, anthropic_authorization):
        key = rpc.accepted_key([("authorization", authorization)], keys)
        if key:
            return key
    return None


def _caller_of(request: web.Request, keys: Sequence[str]) -> Caller:
    tls_connection = request.get_extra_info("ssl_object")
    certificate = tls_connection.getpeercert(binary_form=True) if tls_connection else None
    return Caller(_accepted_key(request, keys) or "", certificate or b"")


def _model_json(service: Service, started: int) -> Json:
    name = service.setup.name
    return {
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "numoe",
        # Anthropic's clients ask the same route, and have their own names for things.
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%FT%TZ", time.gmtime(started)),
        "max_model_len": service.context,
        "meta": {"n_vocab": service.setup.model.vocabulary, "n_ctx_train": service.setup.model.context_length},
    }


async def _list_models(service: Service, started: int, request: web.Request) -> web.Response:
    model = _model_json(service, started)
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return web.json_response(listing)


async def _get_model(service: Service, started: int, request: web.Request) -> web.Response:
    model = _model_json(service, started)
    if request.match_info["name"] != model["id"]:
        raise web.HTTPNotFound
    return web.json_response(model)


async def _count_tokens(service: Service, request: web.Request) -> web.Response:
    _, (generate_request,) = await read_requests(service, request, Message.takes)
    prompt = await service.inference.tokenize_prompt(generate_request)
    return web.json_response({"input_tokens": len(prompt.token_ids)})


async def _generate(service: Service, keys: Sequence[str], api: _Api, request: web.Request) -> web.StreamResponse:
    caller = _caller_of(request, keys)  # This comes first, since a closed connection no longer shows its certificate.
    body, requests = await read_requests(service, request, api.takes)
    async with service.inference.generate(requests, caller) as (prompt_tokens, chunks):
        translation = api(body, service.setup.name, prompt_tokens)
        if body.stream:
            return await EventStream(request, translation).run(chunks)
        size = 0
        async for chunk in chunks:
            list(translation.feed(chunk))  # Taking the events is what adds the chunk to the result.
            size += chunk.ByteSize()
        return await json_response(size, translation.result)
