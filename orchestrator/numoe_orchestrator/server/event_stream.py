"""Sends one reply as a stream of events."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

from aiohttp import web

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.translation import Translation
from numoe_orchestrator.server.http_errors import status_and_message

KEEP_ALIVE_SECONDS = 10  # Coding tools give up on a silent stream, and a prompt can take minutes.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    def __init__(self, request: web.Request, translation: Translation[Any]) -> None:
        self._request = request
        self._translation = translation
        self._response = web.StreamResponse(headers={"Content-Type": translation.stream_type, **_STREAM_HEADERS})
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
            status, message = status_and_message(error)
            await self._send_events([self._translation.failure(status, message)])

    async def _keep_alive(self) -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self._send(self._text_of(self._translation.keep_alive_events()) or self._translation.keep_alive)

    async def _send_events(self, events: Iterable[Json]) -> None:
        await self._send(self._text_of(events))

    def _text_of(self, events: Iterable[Json]) -> str:
        return "".join(map(self._translation.text_of, events))

    async def _send(self, text: str) -> None:
        try:
            async with self._write_lock, asyncio.timeout(STALL_SECONDS):
                await self._response.write(text.encode())
        except OSError:  # The client has gone, or has stopped reading. Losing the connection cancels the request.
            if self._request.transport:
                self._request.transport.abort()
            raise
