"""Turns failures into the errors of the API that was called."""

import json
import logging
from typing import Any

import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler

from numoe import rpc
from numoe.errors import (
    BusyError,
    DeadlineError,
    InputError,
    NumoeError,
    UnavailableError,
    UnknownModelError,
    UnsupportedError,
)
from numoe_orchestrator.requests.limits import TooLongError
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.messages import Message
from numoe_orchestrator.server.apis.ollama import OllamaChat
from numoe_orchestrator.server.apis.translation import Translation

_HTTP_STATUSES = {
    InputError.status: 400,
    UnknownModelError.status: 404,
    UnsupportedError.status: 501,
    BusyError.status: 429,
    UnavailableError.status: 503,
    DeadlineError.status: 504,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

TOO_LONG = "context_length_exceeded"
UNKNOWN_MODEL = "model_not_found"
UNSUPPORTED = "not_supported"
_CODES: dict[type[Exception], str] = {
    TooLongError: TOO_LONG,
    UnknownModelError: UNKNOWN_MODEL,
    UnsupportedError: UNSUPPORTED,
}
_APIS_BY_PREFIX: dict[str, type[Translation[Any]]] = {"/v1/messages": Message, "/api/": OllamaChat}

log = logging.getLogger(__name__)


class Refusal(web.Response):
    def __init__(self, status: int, body: Json, code: str | None) -> None:
        super().__init__(
            text=json.dumps(body), status=status, headers=_ERROR_HEADERS.get(status), content_type="application/json"
        )
        self.code = code


def refusal(
    request: web.Request, status: int, message: str, code: str | None = None, param: str | None = None
) -> web.Response:
    """Returns an error in the shape that the request's API has."""
    api = next((api for prefix, api in _APIS_BY_PREFIX.items() if request.path.startswith(prefix)), Translation)
    body = api.error(status, message, code, param)
    return Refusal(status, body, code)


@web.middleware
async def errors_as_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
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
        status, message = status_and_message(error)
        return refusal(request, status, message, _CODES.get(type(error)))


def status_and_message(error: Exception) -> tuple[int, str]:
    """Only our own errors are written for users. Any other error goes to the log instead."""
    if isinstance(error, NumoeError):
        return _HTTP_STATUSES.get(error.status, 500), str(error)
    log.error("A request has failed.", exc_info=error)
    return 500, "The request has failed. The service's log says why."
