"""Checks the API key of every HTTP request, and notes who is calling."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from numoe_orchestrator.requests.callers import REQUEST_ID_HEADER, Caller, checked_request_id
from numoe_orchestrator.requests.keyring import ApiKey, Keyring
from numoe_orchestrator.server.http_errors import refusal

CALLER = web.RequestKey("caller", Caller)


def guard_with_keys(application: web.Application, keyring: Keyring, open_paths: Collection[str]) -> None:
    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in open_paths:
            key = _accepted_key(request, keyring)
            if key is None:
                return refusal(request, 401, "The API key is missing or wrong.", "invalid_api_key")
            request[CALLER] = _caller_of(request, key)  # Later, a closed connection would not show its certificate.
        return await handler(request)

    application.middlewares.append(check_key)
    application.on_response_prepare.append(_return_request_id)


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
