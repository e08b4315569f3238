"""Finds the model that an HTTP request names."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from numoe_orchestrator.server.json_bodies import read_body
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service

MODEL_NAME = web.RequestKey("model_name", str)

ServiceHandler = Callable[[Service, web.Request], Awaitable[web.StreamResponse]]


class _Naming(BaseModel):
    model: str | None = None
    name: object = None  # Ollama's older clients say this.


def served(models: Models, handler: ServiceHandler) -> Handler:
    """One model answers the whole request."""

    async def handle(request: web.Request) -> web.StreamResponse:
        async with models.using(await asked_name(models, request)) as service:
            return await handler(service, request)

    return handle


async def asked_name(models: Models, request: web.Request) -> str:
    """The name is in the body, or else in the query. With one model, the name does not matter.

    This reads only the name from the body, so that a refusal of the other fields is counted for the right model.
    """
    name = request.query.get("model", "")
    if models.has_several and request.method == "POST":
        body, _ = await read_body(request, _Naming)
        if body.model:
            name = body.model
        elif isinstance(body.name, str):
            name = body.name
    request[MODEL_NAME] = name
    return name
