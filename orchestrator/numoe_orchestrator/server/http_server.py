"""The HTTP ports: /v1, /metrics, and the health checks."""

import logging
from contextlib import AsyncExitStack

from aiohttp import web

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.security import Security, is_loopback
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.origins import Origins
from numoe_orchestrator.server.api_routes import add_api, refusal
from numoe_orchestrator.server.browsers import guard_against_pages
from numoe_orchestrator.service.service import STOPPING, Service

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


async def start_http(
    stack: AsyncExitStack,
    service: Service,
    address: Address,
    for_metrics: Address | None,
    security: Security,
    origins: Origins,
) -> tuple[Address, Address | None]:
    """Returns the addresses that it listens on, which differ if a port was 0."""

    def verdict(is_good: bool) -> web.Response:
        return web.json_response({"status": service.state}, status=200 if is_good else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await service.metrics(), headers={"Content-Type": _EXPOSITION})

    async def live(_: web.Request) -> web.Response:
        return verdict(service.state != "failed")

    async def health(_: web.Request) -> web.Response:
        return verdict(service.is_healthy)

    async def listen(application: web.Application, at: Address, flag: str, checks_clients: bool) -> Address:
        application.add_routes([web.get("/live", live), web.get("/health", health)])
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, at.host, at.port, ssl_context=security.http_context(checks_clients)).start()
        except OSError as error:
            raise at.cannot_listen(flag, error.strerror) from None
        return at._replace(port=runner.addresses[0][1])

    logging.getLogger("aiohttp.server").disabled = True  # It quotes malformed requests, and so tokens and prompts.
    main, apart = web.Application(client_max_size=rpc.MAX_MESSAGE_BYTES), web.Application()
    guard_against_pages(main, origins, bool(security.client_keys), is_loopback(address.host), refusal)
    guard_against_pages(apart, origins, False, is_loopback((for_metrics or address).host), refusal)
    add_api(main, service, security.client_keys)
    (apart if for_metrics else main).add_routes([web.get("/metrics", metrics)])
    opened = (
        await listen(main, address, "--http", True),
        for_metrics and await listen(apart, for_metrics, "--metrics-listen", False),
    )
    stack.callback(service.end, UnavailableError(STOPPING))
    return opened
