"""Serves the routes that generate, and those that list the model. It also checks every route's API key."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.callers import REQUEST_ID_HEADER, Caller, checked_request_id
from numoe_orchestrator.requests.keyring import ApiKey, Keyring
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
from numoe_orchestrator.service.services import Services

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
_CALLER = web.RequestKey("caller", Caller)

ServiceHandler = Callable[[Service, web.Request], Awaitable[web.StreamResponse]]


def add_api(application: web.Application, services: Services, keyring: Keyring) -> None:
    started = int(time.time())
    routes = [web.post(path, served(services, partial(_generate, api))) for path, api in _APIS.items()]
    routes += [web.get(path, served(services, partial(_list_models, started))) for path in ("/v1/models", "/models")]
    routes.append(web.get("/v1/models/{name:.+}", served(services, partial(_get_model, started))))
    routes.append(web.post("/v1/messages/count_tokens", served(services, _count_tokens)))
    application.add_routes(routes)
    application.middlewares.append(web.middleware(partial(_check_key, keyring)))
    application.middlewares.append(errors_as_refusals)
    application.on_response_prepare.append(_return_request_id)


def served(services: Services, handler: ServiceHandler) -> Handler:
    """One model answers the whole request."""

    async def handle(request: web.Request) -> web.StreamResponse:
        with services.using() as service:
            return await handler(service, request)

    return handle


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


async def _check_key(keyring: Keyring, request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path not in _HEALTH_PATHS:
        key = _accepted_key(request, keyring)
        if key is None:
            return refusal(request, 401, "The API key is missing or wrong.", "invalid_api_key")
        request[_CALLER] = _caller_of(request, key)  # Later, a closed connection would not show its certificate.
    return await handler(request)


def _accepted_key(request: web.Request, keyring: Keyring) -> ApiKey | None:
    """OpenAI's clients send their key in Authorization, and Anthropic's in X-Api-Key."""
    openai_authorization = request.headers.get("Authorization", "")
    anthropic_authorization = f"Bearer {request.headers.get('X-Api-Key', '')}"
    for authorization in (openai_authorization, anthropic_authorization):
        key = keyring.accepted([("authorization", authorization)])
        if key:
            return key
    return None


def _caller_of(request: web.Request, key: ApiKey) -> Caller:
    tls_connection = request.get_extra_info("ssl_object")
    certificate = tls_connection.getpeercert(binary_form=True) if tls_connection else None
    return Caller(key, certificate or b"", checked_request_id(request.headers.get(REQUEST_ID_HEADER)))


async def _return_request_id(request: web.Request, response: web.StreamResponse) -> None:
    request_id = checked_request_id(request.headers.get(REQUEST_ID_HEADER))
    if request_id:
        response.headers[REQUEST_ID_HEADER] = request_id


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


async def _list_models(started: int, service: Service, request: web.Request) -> web.Response:
    model = _model_json(service, started)
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return web.json_response(listing)


async def _get_model(started: int, service: Service, request: web.Request) -> web.Response:
    model = _model_json(service, started)
    if request.match_info["name"] != model["id"]:
        raise web.HTTPNotFound
    return web.json_response(model)


async def _count_tokens(service: Service, request: web.Request) -> web.Response:
    _, (generate_request,) = await read_requests(service, request, Message.takes)
    prompt = await service.inference.tokenize_prompt(generate_request)
    return web.json_response({"input_tokens": len(prompt.token_ids)})


async def _generate(api: _Api, service: Service, request: web.Request) -> web.StreamResponse:
    body, requests = await read_requests(service, request, api.takes)
    async with service.inference.generate(requests, request[_CALLER]) as (prompt_tokens, chunks):
        translation = api(body, service.setup.name, prompt_tokens)
        if body.stream:
            return await EventStream(request, translation).run(chunks)
        size = 0
        async for chunk in chunks:
            list(translation.feed(chunk))  # Taking the events is what adds the chunk to the result.
            size += chunk.ByteSize()
        return await json_response(size, translation.result)
