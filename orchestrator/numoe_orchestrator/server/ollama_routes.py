"""Serves Ollama's API, as far as its clients need it."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web

from numoe import __version__
from numoe.errors import InputError, NumoeError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.work_lanes import LARGE_BYTES, off_the_loop
from numoe_orchestrator.server.api_routes import generate
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.ollama import Keeping, OllamaChat, OllamaGenerate, OllamaTranslation, nanoseconds
from numoe_orchestrator.server.embedding_routes import EmbeddingBody, embed
from numoe_orchestrator.server.json_bodies import json_response, read_body
from numoe_orchestrator.server.model_choice import asked_name, served
from numoe_orchestrator.service.model_card import Abilities, ModelCard, abilities_of, card_of
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.slots import Slot

_API_VERSION = "0.12.0"  # Clients decide by this what they may send, so it is Ollama's, and not numoe's.
_NEVER = "9999-12-31T00:00:00Z"


class _EmbedBody(EmbeddingBody):
    truncate: bool = True

    def request(self) -> pb.EmbedRequest:
        request = super().request()
        request.truncate = self.truncate
        return request


def add_ollama_routes(application: web.Application, models: Models) -> None:
    routes = [
        web.post("/api/chat", partial(_generate, models, OllamaChat)),
        web.post("/api/generate", partial(_generate, models, OllamaGenerate)),
        web.post("/api/embed", served(models, _embed)),
        web.post("/api/embeddings", served(models, _embed_one)),
        web.post("/api/show", partial(_show, models)),
        web.get("/api/tags", partial(_tags, models)),
        web.get("/api/ps", partial(_running, models)),
        web.get("/api/version", _version),
    ]
    application.add_routes(routes)


async def _generate(models: Models, api: type[OllamaTranslation[Any]], request: web.Request) -> web.StreamResponse:
    """A request with nothing to continue loads its model, or with a keep_alive of 0 unloads it."""
    name = await asked_name(models, request)
    keeping, _ = await read_body(request, Keeping)

    def report(reason: str) -> web.Response:
        return web.json_response(api.event_of(models.slot_for(name).name, pb.GenerateReply(finish_reason=reason)))

    try:
        if keeping.only_loads and keeping.unloads:
            return report("unload")
        async with models.using(name) as service:
            return report("load") if keeping.only_loads else await generate(api, service, request)
    finally:
        if keeping.unloads:
            models.let_go(name)


async def _embed(service: Service, request: web.Request) -> web.Response:
    started = time.monotonic()
    _, reply = await embed(service, request, _EmbedBody)
    result = {
        "model": service.setup.name,
        "embeddings": (list(embedding.values) for embedding in reply.embeddings),
        "total_duration": nanoseconds(time.monotonic() - started),
        "load_duration": 0,
        "prompt_eval_count": reply.usage.prompt_tokens,
    }
    return await json_response(reply.ByteSize(), lambda: result)


async def _embed_one(service: Service, request: web.Request) -> web.Response:
    _, reply = await embed(service, request, _EmbedBody)
    return web.json_response({"embedding": list(reply.embeddings[0].values)})


async def _tags(models: Models, request: web.Request) -> web.Response:
    return web.json_response({"models": [await _entry_of(models, slot) for slot in models.slots]})


async def _running(models: Models, request: web.Request) -> web.Response:
    entries = []
    for slot in models.slots:
        if slot.service is None:
            continue
        entry = await _entry_of(models, slot)
        if slot.service and slot.service.context:  # The model may have left in the meantime.
            entries.append(entry | _residence_of(models, slot, slot.service))
    return web.json_response({"models": entries})


async def _show(models: Models, request: web.Request) -> web.Response:
    slot = models.slot_for(await asked_name(models, request))
    try:
        card = await asyncio.to_thread(card_of, models.catalog, slot.present_offer)
        # Reading a tokenizer is as slow as a large request, so it waits its turn among those.
        abilities = await off_the_loop(LARGE_BYTES + 1, lambda: abilities_of(models.catalog, slot.present_offer))
    except (InputError, OSError) as error:
        raise NumoeError(f"{slot.name} cannot be read. {error}") from None
    sizes = {
        "context_length": card.context_length,
        "embedding_length": card.width,
        "block_count": card.blocks,
        "expert_count": card.experts,
    }
    information: Json = {"general.architecture": card.architecture, "general.parameter_count": card.parameters}
    information.update({f"{card.architecture}.{key}": size for key, size in sizes.items()})
    shown = {
        "modelfile": "",
        "parameters": "",
        "template": abilities.chat_template,
        "details": _details_of(card),
        "model_info": information,
        "capabilities": _capabilities_of(abilities),
        "modified_at": _time_text(card.modified),
    }
    return web.json_response(shown)


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": _API_VERSION, "numoe": __version__})


async def _entry_of(models: Models, slot: Slot) -> Json:
    """A model whose file cannot be read is listed too. A request for it then gives the cause."""
    entry: Json = {"name": slot.name, "model": slot.name}
    try:
        card = await asyncio.to_thread(card_of, models.catalog, slot.present_offer)
    except (NumoeError, OSError):
        return entry | {"modified_at": _time_text(0), "size": 0, "digest": "", "details": {}}
    files = {"modified_at": _time_text(card.modified), "size": card.file_bytes, "digest": card.digest}
    return entry | files | {"details": _details_of(card)}


def _residence_of(models: Models, slot: Slot, service: Service) -> Json:
    planned = service.supervisor.arrangement.planned
    needs = [usage.need(planned.plan.models[0].pages) for usage in planned.usage]
    expiry = _NEVER
    if models.catalog.idle_seconds:
        expiry = _time_text(time.time() + slot.last_used + models.catalog.idle_seconds - time.monotonic())
    return {
        "size": sum(needs),
        "size_vram": sum(needs[index] for index in planned.plan.gpu_workers),
        "context_length": service.context,
        "expires_at": expiry,
    }


def _details_of(card: ModelCard) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if card.is_gguf else "safetensors",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": _count_text(card.parameters),
        "quantization_level": card.weight_type,
    }


def _count_text(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"


def _capabilities_of(abilities: Abilities) -> list[str]:
    is_able = {
        "completion": not abilities.is_made_to_pool,
        "tools": abilities.takes_tools and not abilities.is_made_to_pool,
        "thinking": abilities.can_reason and not abilities.is_made_to_pool,
        "vision": abilities.reads_images,
        "embedding": abilities.pooling not in (None, "rank"),
    }
    return [name for name in is_able if is_able[name]]


def _time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
