"""Takes HTTP connections, as long as that leaves the process some files to open."""

import asyncio
from contextlib import AsyncExitStack
from ssl import SSLContext

from aiohttp import web

from numoe.platform.process_limits import open_file_limit
from numoe_orchestrator.config.addresses import Address

IDLE_SECONDS = 75  # A connection has this long to send a request's headers. Load balancers keep theirs for 60 s.
_BACKLOG = 128  # The event loop takes this many connections at a time.
_SPARE_FILES = 4 * _BACKLOG  # These are for the connections that are being refused, the workers and gRPC.
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class _Refuser(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        transport.write(_REFUSAL)
        transport.close()


async def listen(
    stack: AsyncExitStack, application: web.Application, address: Address, flag: str, tls: SSLContext | None
) -> Address:
    """Returns the address that it listens on."""
    runner = web.AppRunner(
        application, access_log=None, shutdown_timeout=1, handler_cancellation=True, keepalive_timeout=IDLE_SECONDS
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    handlers = runner.server
    assert handlers
    most_connections = max(open_file_limit() - _SPARE_FILES, open_file_limit() // 4)

    def take_connection() -> asyncio.BaseProtocol:
        return handlers() if len(handlers.connections) < most_connections else _Refuser()

    try:
        server = await asyncio.get_running_loop().create_server(
            take_connection, address.host, address.port, ssl=tls, backlog=_BACKLOG
        )
    except OSError as error:
        raise address.cannot_listen(flag, error.strerror) from None
    stack.callback(server.close)
    return address._replace(port=server.sockets[0].getsockname()[1])
