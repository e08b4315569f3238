"""/metrics, /live and /health."""

from contextlib import AsyncExitStack

from aiohttp import web

from numoe_orchestrator.addresses import Address
from numoe_orchestrator.service import Service

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


async def start_http(stack: AsyncExitStack, service: Service, address: Address) -> Address:
    """Returns the address that it listens on, which differs if the port was 0."""

    def verdict(is_good: bool) -> web.Response:
        return web.json_response({"status": service.state}, status=200 if is_good else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await service.metrics(), headers={"Content-Type": _EXPOSITION})

    async def live(_: web.Request) -> web.Response:
        return verdict(service.state != "failed")

    async def health(_: web.Request) -> web.Response:
        return verdict(service.state == "serving")

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/live", live), web.get("/health", health)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, address.host, address.port).start()
    except OSError as error:
        raise address.cannot_listen("--http", error.strerror) from None
    return address._replace(port=runner.addresses[0][1])
