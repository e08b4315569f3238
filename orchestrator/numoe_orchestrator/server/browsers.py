"""Keeps foreign web pages from using an HTTP port through their visitor's browser, and gives CORS to allowed pages."""

from aiohttp import web
from aiohttp.typedefs import Handler

from numoe_orchestrator.config.origins import Origins, is_own_page
from numoe_orchestrator.server.http_errors import refusal

_PREFLIGHT_SECONDS = 600


def guard_against_pages(application: web.Application, origins: Origins, has_key: bool, is_loopback: bool) -> None:
    """A page cannot know a key, so a port that needs a key refuses only preflights. Call this before other guards."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers

        origin = request.headers.get("Origin")
        host = request.headers.get("Host")
        is_foreign_page = origin is not None and not origins.allows_page(origin) and not is_own_page(origin, host)
        if is_foreign_page and (is_preflight or not has_key):
            return refusal(request, 403, f"The page {origin!r:.100} may not call. Allow it with --cors-origin.")

        # A page can make its own name resolve to loopback. Its requests then carry that name as their Host.
        if is_loopback and not has_key and host is not None and not origins.allows_host(host):
            return refusal(request, 403, f"The host {host!r:.100} is not this one. Allow it with --cors-origin.")

        if is_preflight:
            return _preflight_response(request)
        return await handler(request)

    async def add_cors(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        origin = request.headers.get("Origin")
        if origin is not None and origins.allows_page(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    application.middlewares.append(guard)
    application.on_response_prepare.append(add_cors)


def _preflight_response(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)
