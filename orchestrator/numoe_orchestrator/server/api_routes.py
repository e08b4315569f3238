"""Serves the routes that generate, and those that list the models."""

import time
from functools import partial
from typing import Any

from aiohttp import web

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.config.model_list import known_name
from numoe_orchestrator.server.apis.chat_completions import ChatCompletion
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.llama_completions import LlamaCompletion, LlamaInfill
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.request_body import RequestBody
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.server.apis.text_completions import TextCompletion
from numoe_orchestrator.server.apis.translation import Translation
from numoe_orchestrator.server.event_stream import EventStream
from numoe_orchestrator.server.json_bodies import json_response, read_body
from numoe_orchestrator.server.key_guard import CALLER
from numoe_orchestrator.server.model_choice import served
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.slots import Slot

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


def add_api(application: web.Application, models: Models) -> None:
    started = int(time.time())
    routes = [web.post(path, served(models, partial(generate, api))) for path, api in _APIS.items()]
    routes += [web.get(path, partial(_list_models, models, started)) for path in ("/v1/models", "/models")]
    routes.append(web.get("/v1/models/{name:.+}", partial(_get_model, models, started)))
    routes.append(web.post("/v1/messages/count_tokens", served(models, _count_tokens)))
    application.add_routes(routes)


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


def _model_json(slot: Slot, started: int) -> Json:
    model: Json = {
        "id": slot.name,
        "object": "model",
        "created": started,
        "owned_by": "numoe",
        # Anthropic's clients ask the same route, and have their own names for things.
        "type": "model",
        "display_name": slot.name,
        "created_at": time.strftime("%FT%TZ", time.gmtime(started)),
        "status": {"value": slot.state if slot.state in ("loading", "unloaded") else "loaded"},
    }
    if slot.service:
        trained = slot.service.setup.model
        model["max_model_len"] = slot.service.context
        model["meta"] = {"n_vocab": trained.vocabulary, "n_ctx_train": trained.context_length}
    return model


async def _list_models(models: Models, started: int, request: web.Request) -> web.Response:
    listed = [_model_json(slot, started) for slot in models.slots]
    ends = {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
    return web.json_response({"object": "list", "data": listed, "has_more": False, **ends})


async def _get_model(models: Models, started: int, request: web.Request) -> web.Response:
    by_name = {slot.name: slot for slot in models.slots}
    return web.json_response(_model_json(by_name[known_name(request.match_info["name"], by_name)], started))


async def _count_tokens(service: Service, request: web.Request) -> web.Response:
    _, (generate_request,) = await read_requests(service, request, Message.takes)
    prompt = await service.inference.tokenize_prompt(generate_request)
    return web.json_response({"input_tokens": len(prompt.token_ids)})


async def generate(api: _Api, service: Service, request: web.Request) -> web.StreamResponse:
    body, requests = await read_requests(service, request, api.takes)
    async with service.inference.generate(requests, request[CALLER]) as (prompt_tokens, chunks):
        translation = api(body, service.setup.name, prompt_tokens)
        if body.stream:
            return await EventStream(request, translation).run(chunks)
        size = 0
        async for chunk in chunks:
            list(translation.feed(chunk))  # Taking the events is what adds the chunk to the result.
            size += chunk.ByteSize()
        return await json_response(size, translation.result)
