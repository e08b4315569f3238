"""Serves /v1: it checks the API key, reads bodies, and sends results, errors and server-sent events."""

import asyncio
import codecs
import json
import logging
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler

from numoe import rpc
from numoe.errors import BusyError, DeadlineError, InputError, NumoeError, UnavailableError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.requests.limits import TooLongError
from numoe_orchestrator.server.apis.completions import ChatCompletion, TextCompletion
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.request_body import RequestBody
from numoe_orchestrator.server.apis.responses import Response
from numoe_orchestrator.server.apis.translation import Translation
from numoe_orchestrator.service.service import Service

KEEP_ALIVE_SECONDS = 10  # Coding tools give up on a silent stream, and a prompt can take minutes.

_Api = type[Translation[Any]]

_APIS: dict[str, _Api] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Response,
    "/v1/messages": Message,
}
_PATHS_WITHOUT_KEY = ("/live", "/health")
_HTTP_STATUSES = {
    InputError.status: 400,
    BusyError.status: 429,
    UnavailableError.status: 503,
    DeadlineError.status: 504,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

log = logging.getLogger(__name__)


def add_api(application: web.Application, service: Service, keys: Sequence[str]) -> None:
    """With no `keys`, every caller is let in."""
    started = int(time.time())
    routes = [web.post(path, partial(_generate, service, keys, api)) for path, api in _APIS.items()]
    routes.append(web.get("/v1/models", partial(_list_models, service, started)))
    routes.append(web.get("/v1/models/{name:.+}", partial(_get_model, service, started)))
    routes.append(web.post("/v1/messages/count_tokens", partial(_count_tokens, service)))
    application.add_routes(routes)
    application.middlewares.append(web.middleware(partial(_guard, keys)))


def refusal(
    request: web.Request, status: int, message: str, code: str | None = None, param: str | None = None
) -> web.Response:
    """Returns an error in the shape that the request's API has."""
    api = Message if request.path.startswith("/v1/messages") else Translation
    body = api.error(status, message, code, param)
    return web.json_response(body, status=status, headers=_ERROR_HEADERS.get(status))


async def _guard(keys: Sequence[str], request: web.Request, handler: Handler) -> web.StreamResponse:
    """Checks the key of every request, and turns every failure into an error of the request's API."""
    if keys and request.path not in _PATHS_WITHOUT_KEY and not _accepted_key(request, keys):
        return refusal(request, 401, "The API key is missing or wrong.", "invalid_api_key")
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return refusal(request, 413, f"The request is larger than the limit of {rpc.MAX_MESSAGE_BYTES >> 20} MiB.")
    except web.HTTPException as error:
        response = refusal(request, error.status, f"{request.method} {request.path!r:.100}: {error.reason}.")
        for methods in error.headers.getall("Allow", ()):
            response.headers.add("Allow", methods)
        return response
    except pydantic.ValidationError as invalid:
        first_error = invalid.errors(include_input=False)[0]
        field = ".".join(str(step) for step in first_error["loc"])[:200]
        return refusal(request, 400, f"{field or 'The body'}: {first_error['msg']}.", param=field or None)
    except Exception as error:
        status, message = _status_and_message(error)
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return refusal(request, status, message, code)


def _status_and_message(error: Exception) -> tuple[int, str]:
    """Only our own errors are written for users. Any other error goes to the log instead."""
    if isinstance(error, NumoeError):
        return _HTTP_STATUSES.get(error.status, 500), str(error)
    log.error("A request has failed.", exc_info=error)
    return 500, "The request has failed. The service's log says why."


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
    _, generate_request = await _read_body(request, Message)
    prompt = await service.inference.tokenize_prompt(generate_request)
    return web.json_response({"input_tokens": len(prompt.token_ids)})


async def _generate(service: Service, keys: Sequence[str], api: _Api, request: web.Request) -> web.StreamResponse:
    caller = _caller_of(request, keys)  # This comes first, since a closed connection no longer shows its certificate.
    body, generate_request = await _read_body(request, api)
    async with service.inference.generate(generate_request, caller) as (prompt_tokens, chunks):
        translation = api(body, service.setup.name, prompt_tokens)
        if body.stream:
            return await _EventStream(request, translation).run(chunks)
        async for chunk in chunks:
            list(translation.feed(chunk))  # Taking the events is what adds the chunk to the result.
    return web.json_response(translation.result())


async def _read_body(request: web.Request, api: _Api) -> tuple[RequestBody, pb.GenerateRequest]:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            data = await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (web.RequestPayloadError, ConnectionError):
        raise InputError("The request's body is damaged, or was cut short.") from None
    return await asyncio.to_thread(_parse_body, data, api)


def _parse_body(data: bytes, api: _Api) -> tuple[RequestBody, pb.GenerateRequest]:
    body = api.takes.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
    return body, body.request()


class _EventStream:
    """Sends one reply as server-sent events."""

    def __init__(self, request: web.Request, translation: Translation[Any]) -> None:
        self._request = request
        self._translation = translation
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)
        # Writes take turns. aiohttp's writers share one wait, so cancelling either of two would cancel both.
        self._write_lock = asyncio.Lock()

    async def run(self, chunks: AsyncIterator[pb.GenerateReply]) -> web.StreamResponse:
        with suppress(OSError):
            await self._response.prepare(self._request)
            keeping_alive = asyncio.create_task(self._keep_alive())
            try:
                await self._send_reply(chunks)
                await self._send(self._translation.ending)
            finally:
                keeping_alive.cancel()
        return self._response

    async def _send_reply(self, chunks: AsyncIterator[pb.GenerateReply]) -> None:
        try:
            await self._send_events(self._translation.start())
            async for chunk in chunks:
                await self._send_events(self._translation.feed(chunk))
        except OSError:
            raise
        except Exception as error:  # The HTTP status has been sent, so only an event can report the failure.
            status, message = _status_and_message(error)
            await self._send_events([self._translation.failure(status, message)])

    async def _keep_alive(self) -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self._send(self._translation.keep_alive)

    async def _send_events(self, events: Iterable[Json]) -> None:
        lines = []
        for event in events:
            if "type" in event:
                lines.append(f"event: {event['type']}\n")
            lines.append(f"data: {json.dumps(event)}\n\n")
        await self._send("".join(lines))

    async def _send(self, text: str) -> None:
        try:
            async with self._write_lock, asyncio.timeout(STALL_SECONDS):
                await self._response.write(text.encode())
        except OSError:  # The client has gone, or has stopped reading. Losing the connection cancels the request.
            if self._request.transport:
                self._request.transport.abort()
            raise
