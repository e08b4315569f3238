"""Reads and writes the JSON bodies of HTTP calls.

A call into C holds up every thread, so no single call may take long.
"""

import asyncio
import codecs
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pydantic
from aiohttp import web

from numoe.errors import InputError
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.requests.json_text import without_half_surrogates
from numoe_orchestrator.requests.work_lanes import off_the_loop

MAX_VALUES = 2 << 20

Body = TypeVar("Body", bound=pydantic.BaseModel)


async def read_body(request: web.Request, kind: type[Body]) -> tuple[Body, int]:
    """Returns the body, and its size in bytes."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            data = await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (web.RequestPayloadError, ConnectionError):
        raise InputError("The request's body is damaged, or was cut short.") from None
    return await off_the_loop(len(data), lambda: parse_body(data, kind)), len(data)


def parse_body(data: bytes, kind: type[Body]) -> Body:
    data = data.removeprefix(codecs.BOM_UTF8)
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise InputError(f"The request has more than {MAX_VALUES} commas and brackets.")
    try:
        return kind.model_validate_json(data)
    except pydantic.ValidationError as invalid:
        if invalid.errors(include_input=False)[0]["type"] != "json_invalid":
            raise
        try:
            repaired = without_half_surrogates(data)
        except (ValueError, RecursionError):
            raise invalid from None
    return kind.model_validate_json(repaired)


async def json_response(size: int, make_result: Callable[[], Any]) -> web.Response:
    """`size` is about that of the result, in bytes."""
    body = await off_the_loop(size, lambda: "".join(_encoded(make_result())).encode())
    return web.Response(body=body, content_type="application/json", charset="utf-8")


def _encoded(value: Any) -> Iterator[str]:
    """An iterator is written as a list, one item at a time."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, inner) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from _encoded(inner)
        yield "}"
    elif isinstance(value, Iterator):
        items = [json.dumps(item) for item in value]
        yield f"[{', '.join(items)}]"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        items = ["".join(_encoded(item)) for item in value]  # These objects may hold iterators.
        yield f"[{', '.join(items)}]"
    else:
        yield json.dumps(value)
