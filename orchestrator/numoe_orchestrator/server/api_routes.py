"""Serves /v1: the token, bodies, errors and server-sent events."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler

from numoe import rpc
from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.requests.limits import TooLongError
from numoe_orchestrator.server.apis.base import Body, Json, Translation
from numoe_orchestrator.server.apis.completions import ChatCompletion, TextCompletion
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.service.service import Service

KEEP_ALIVE_SECONDS = 10  # Coding tools give up on a silent stream, and a prompt can take minutes.

_APIS: dict[str, type[Translation[Any]]] = {
    "chat/completions": ChatCompletion,
    "completions": TextCompletion,
    "responses": Response,
    "messages": Message,
}
_STATUSES = {"INVALID_ARGUMENT": 400, "RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


def add_api(application: web.Application, service: Service, keys: Sequence[str]) -> None:
    name, created = service.setup.name, int(time.time())
    model = {"id": name, "object": "model", "created": created, "owned_by": "numoe"}
    # Anthropic's clients ask the same route, and have their own names for things.
    model |= {"type": "model", "display_name": name, "created_at": time.strftime("%FT%TZ", time.gmtime(created))}
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}

    async def models(request: web.Request) -> web.Response:
        if request.match_info.get("name", name) != name:
            raise web.HTTPNotFound
        model["max_model_len"] = service.context
        return web.json_response(model if "name" in request.match_info else listing)

    async def count_tokens(request: web.Request) -> web.Response:
        _, asked = await _read(request, Message)
        return web.json_response({"input_tokens": len((await service.inference.tokenize_prompt(asked)).token_ids)})

    application.middlewares.append(web.middleware(partial(_guard, keys)))
    application.add_routes(
        web.post(f"/v1/{path}", partial(_generate, service, keys, api)) for path, api in _APIS.items()
    )
    application.add_routes([web.get("/v1/models", models), web.get("/v1/models/{name:.+}", models)])
    application.add_routes([web.post("/v1/messages/count_tokens", count_tokens)])


def refusal(
    request: web.Request, status: int, message: str, code: str | None = None, param: str | None = None
) -> web.Response:
    """It has the shape that the request's API has."""
    api = Message if request.path.startswith("/v1/messages") else Translation
    return web.json_response(api.error(status, message, code, param), status=status, headers=_HEADERS.get(status))


def _accepted_key(request: web.Request, keys: Sequence[str]) -> str | None:
    offered = (request.headers.get("Authorization", ""), f"Bearer {request.headers.get('X-Api-Key', '')}")
    return next(filter(None, (rpc.accepted_key([("authorization", offer)], keys) for offer in offered)), None)


def _caller_of(request: web.Request, keys: Sequence[str]) -> Caller:
    connection = request.get_extra_info("ssl_object")
    certificate = connection.getpeercert(binary_form=True) if connection else None
    return Caller(_accepted_key(request, keys) or "", certificate or b"")


async def _guard(keys: Sequence[str], request: web.Request, handler: Handler) -> web.StreamResponse:
    if keys and request.path not in ("/live", "/health") and not _accepted_key(request, keys):
        return refusal(request, 401, "The API key is missing or wrong.", "invalid_api_key")
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return refusal(request, 413, f"The request is larger than the limit of {rpc.MAX_MESSAGE_BYTES >> 20} MiB.")
    except web.HTTPException as error:
        response = refusal(request, error.status, f"{request.method} {request.path!r:.100}: {error.reason}.")
        response.headers.extend(("Allow", methods) for methods in error.headers.getall("Allow", ()))
        return response
    except pydantic.ValidationError as invalid:
        first = invalid.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200] or None
        return refusal(request, 400, f"{param or 'The body'}: {first['msg']}.", param=param)
    except Exception as error:
        return refusal(
            request, *_explained(error), "context_length_exceeded" if isinstance(error, TooLongError) else None
        )


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, NumoeError):
        return _STATUSES.get(error.status, 500), str(error)
    log.error("A request has failed.", exc_info=error)
    return 500, "The request has failed. The service's log says why."


async def _read(request: web.Request, api: type[Translation[Any]]) -> tuple[Body, pb.GenerateRequest]:
    def parse(data: bytes) -> tuple[Body, pb.GenerateRequest]:
        body = api.takes.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        return body, body.request()

    try:
        async with asyncio.timeout(STALL_SECONDS):
            data = await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (web.RequestPayloadError, ConnectionError):
        raise InputError("The request's body is damaged, or was cut short.") from None
    return await asyncio.to_thread(parse, data)


async def _generate(
    service: Service, keys: Sequence[str], api: type[Translation[Any]], request: web.Request
) -> web.StreamResponse:
    caller = _caller_of(request, keys)  # A connection that has closed no longer shows its certificate.
    body, asked = await _read(request, api)
    async with service.inference.generate(asked, caller) as (prompt_tokens, pieces):
        translation = api(body, service.setup.name, prompt_tokens)
        if body.stream:
            return await _stream(request, translation, pieces)
        async for piece in pieces:
            list(translation.feed(piece))
    return web.json_response(translation.result())


async def _stream(
    request: web.Request, translation: Translation[Any], pieces: AsyncIterator[pb.GenerateReply]
) -> web.StreamResponse:
    async def send(text: str) -> None:
        """One at a time: aiohttp's writers share one wait, so cancelling either would cancel both."""
        try:
            async with turn, asyncio.timeout(STALL_SECONDS):
                await response.write(text.encode())
        except OSError:  # The client has gone, or has stopped reading. Losing the connection cancels the request.
            if request.transport:
                request.transport.abort()
            raise

    async def keep_alive() -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await send(translation.keep_alive)

    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response, turn = web.StreamResponse(headers=headers), asyncio.Lock()
    with suppress(OSError), ExitStack() as stack:
        await response.prepare(request)
        stack.callback(asyncio.create_task(keep_alive()).cancel)
        try:
            await send("".join(map(_event, translation.start())))
            async for piece in pieces:
                await send("".join(map(_event, translation.feed(piece))))
        except OSError:
            raise
        except Exception as error:  # The status has been sent, so only an event can tell.
            await send(_event(translation.failure(*_explained(error))))
        await send(translation.ending)
    return response


def _event(event: Json) -> str:
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
