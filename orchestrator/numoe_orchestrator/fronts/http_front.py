"""The HTTP port: /metrics, /live and /health, which need no token, and /v1."""

from contextlib import AsyncExitStack

from aiohttp import web

from numoe import rpc
from numoe.errors import UnavailableError
from numoe_orchestrator.addresses import Address
from numoe_orchestrator.fronts.api_routes import add_api
from numoe_orchestrator.service import STOPPING, Service

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


async def start_http(stack: AsyncExitStack, service: Service, address: Address, token: str | None) -> Address:
    """Returns the address that it listens on, which differs if the port was 0."""

    def verdict(is_good: bool) -> web.Response:
        return web.json_response({"status": service.state}, status=200 if is_good else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await service.metrics(), headers={"Content-Type": _EXPOSITION})

    async def live(_: web.Request) -> web.Response:
        return verdict(service.state != "failed")

    async def health(_: web.Request) -> web.Response:
        return verdict(service.state == "serving")

    application = web.Application(client_max_size=rpc.MAX_MESSAGE_BYTES)
    add_api(application, service, token)
    application.add_routes([web.get("/metrics", metrics), web.get("/live", live), web.get("/health", health)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    stack.callback(service.end, UnavailableError(STOPPING))
    try:
        await web.TCPSite(runner, address.host, address.port).start()
    except OSError as error:
        raise address.cannot_listen("--http", error.strerror) from None
    return address._replace(port=runner.addresses[0][1])
