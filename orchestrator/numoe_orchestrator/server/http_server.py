"""Serves the APIs, the page, /metrics and the health checks over HTTP."""

import logging
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.typedefs import Handler

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.security import Security, is_loopback
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.origins import Origins
from numoe_orchestrator.requests.keyring import Keyring
from numoe_orchestrator.server.api_routes import add_api
from numoe_orchestrator.server.browsers import guard_against_pages
from numoe_orchestrator.server.connections import listen
from numoe_orchestrator.server.embedding_routes import add_embedding_routes
from numoe_orchestrator.server.http_errors import (
    TOO_LONG,
    UNKNOWN_MODEL,
    UNSUPPORTED,
    Refusal,
    errors_as_refusals,
)
from numoe_orchestrator.server.key_guard import guard_with_keys
from numoe_orchestrator.server.llama_routes import add_llama_routes
from numoe_orchestrator.server.metrics import Metrics
from numoe_orchestrator.server.model_choice import MODEL_NAME
from numoe_orchestrator.server.ollama_routes import add_ollama_routes
from numoe_orchestrator.server.page_routes import add_page, page_paths
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import STOPPING

_EXPOSITION_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEALTH_PATHS = ("/live", "/health", "/v1/health")
_REASONS_BY_CODE: dict[str | None, str] = {TOO_LONG: "too_long", UNKNOWN_MODEL: "invalid", UNSUPPORTED: "invalid"}
_REJECTION_REASONS = {
    400: "invalid",
    401: "unauthenticated",
    403: "forbidden",
    408: "invalid",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
}


async def start_http(
    stack: AsyncExitStack,
    models: Models,
    metrics: Metrics,
    address: Address,
    metrics_address: Address | None,
    security: Security,
    keyring: Keyring,
    origins: Origins,
    has_page: bool,
) -> tuple[Address, Address | None]:
    """Returns the two addresses that it listens on, which differ from those given if they have port 0.

    With `metrics_address`, /metrics moves to that port, which asks for no token and no client certificate.
    """
    logging.getLogger("aiohttp.server").disabled = True  # It quotes malformed requests, and so tokens and prompts.

    main = web.Application(client_max_size=rpc.MAX_MESSAGE_BYTES)
    _count_rejections(main, metrics)
    guard_against_pages(main, origins, has_key=bool(keyring.keys), is_loopback=is_loopback(address.host))
    open_paths = set(_HEALTH_PATHS)
    if has_page:
        open_paths.update(page_paths())
    guard_with_keys(main, keyring, open_paths)
    main.middlewares.append(errors_as_refusals)
    add_api(main, models)
    add_embedding_routes(main, models)
    add_llama_routes(main, models)
    add_ollama_routes(main, models)
    if has_page:
        add_page(main, models)
    if not metrics_address:
        _add_metrics(main, metrics)
    _add_health_checks(main, models)
    address = await listen(stack, main, address, "--http", security.http_context(True))

    if metrics_address:
        monitoring = web.Application()
        guard_against_pages(monitoring, origins, has_key=False, is_loopback=is_loopback(metrics_address.host))
        _add_metrics(monitoring, metrics)
        _add_health_checks(monitoring, models)
        tls = security.http_context(False)
        metrics_address = await listen(stack, monitoring, metrics_address, "--metrics-listen", tls)

    stack.callback(models.end, UnavailableError(STOPPING))
    return address, metrics_address


def _count_rejections(application: web.Application, metrics: Metrics) -> None:
    @web.middleware
    async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if isinstance(response, Refusal):
            reason = _REASONS_BY_CODE.get(response.code) or _REJECTION_REASONS.get(response.status)
            if reason:
                metrics.on_rejected(reason, request.get(MODEL_NAME, ""))
        return response

    application.middlewares.append(count)


def _add_metrics(application: web.Application, metrics: Metrics) -> None:
    async def get_metrics(_: web.Request) -> web.Response:
        return web.Response(body=await metrics.exposition(), headers={"Content-Type": _EXPOSITION_TYPE})

    application.add_routes([web.get("/metrics", get_metrics)])


def _add_health_checks(application: web.Application, models: Models) -> None:
    def verdict(is_good: bool) -> web.Response:
        return web.json_response({"status": models.state}, status=200 if is_good else 503)

    async def get_live(_: web.Request) -> web.Response:
        return verdict(models.state != "failed")

    async def get_health(_: web.Request) -> web.Response:
        return verdict(models.is_healthy)

    async def get_llama_health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"}) if models.is_healthy else await get_health(request)

    application.add_routes(
        [web.get("/live", get_live), web.get("/health", get_health), web.get("/v1/health", get_llama_health)]
    )
