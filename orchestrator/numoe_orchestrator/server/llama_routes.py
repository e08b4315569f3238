"""Serves those of llama-server's routes that generate nothing."""

from functools import partial

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from numoe import __version__
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.server.api_routes import read_requests
from numoe_orchestrator.server.apis.chat_completions import ChatBody
from numoe_orchestrator.server.apis.fields import Int32, Items, Json, RequestObject
from numoe_orchestrator.server.http_errors import refusal
from numoe_orchestrator.server.json_bodies import json_response, read_body
from numoe_orchestrator.server.model_choice import served
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer


class _TokenizeBody(RequestObject):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        tokens = tokenizer.encode(self.content) if self.parse_special else tokenizer.encode_plain(self.content)
        return tokenizer.with_bos(tokens) if self.add_special else tokens


class _DetokenizeBody(RequestObject):
    tokens: Items[Int32]


def add_llama_routes(application: web.Application, models: Models) -> None:
    routes = [
        web.post("/tokenize", served(models, _tokenize)),
        web.post("/detokenize", served(models, _detokenize)),
        web.post("/apply-template", served(models, _apply_template)),
        web.get("/props", partial(_properties, models, {})),
        web.get("/slots", partial(_slots, models)),
    ]
    application.add_routes(routes)


async def _tokenize(service: Service, request: web.Request) -> web.Response:
    body, size = await read_body(request, _TokenizeBody)
    tokenizer = service.inference.tokenizer
    tokens = await service.inference.compute(size, lambda: body.tokens(tokenizer))
    entries = map(partial(_with_piece, tokenizer), tokens) if body.with_pieces else tokens
    return await json_response(size, lambda: {"tokens": entries})


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    """A part of a character is given as its bytes."""
    data = tokenizer.bytes_of([token], show_control=True)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


async def _detokenize(service: Service, request: web.Request) -> web.Response:
    body, _ = await read_body(request, _DetokenizeBody)
    reply = await service.inference.detokenize(pb.DetokenizeRequest(token_ids=body.tokens))
    return web.json_response({"content": reply.text})


async def _apply_template(service: Service, request: web.Request) -> web.Response:
    _, (chat,) = await read_requests(service, request, ChatBody)
    inference = service.inference
    prompt = await inference.compute(
        chat.ByteSize(), lambda: inference.tokenizer.decode(list(inference.parser.prompt_of(chat)))
    )
    return web.json_response({"prompt": prompt})


async def _properties(models: Models, remembered: dict[str, Json], request: web.Request) -> web.Response:
    """Monitors poll this route, so it keeps no model from sleeping. It wakes a model only when it is first asked."""
    slot = models.slot_to_show(request.query.get("model", ""))
    if slot.service and slot.state != "loading":
        remembered[slot.name] = _properties_of(slot.service)
    elif slot.name not in remembered:
        async with models.using(slot.name) as service:
            remembered[slot.name] = _properties_of(service)
    return web.json_response({**remembered[slot.name], "is_sleeping": slot.service is None})


def _properties_of(service: Service) -> Json:
    parser = service.inference.parser
    tokenizer = parser.tokenizer
    settings = MessageToDict(parser.sampling_for(pb.Sampling()), preserving_proto_field_name=True)
    settings["samplers"] = settings["samplers"].split(";")
    defaults = service.setup.defaults
    settings["seed"] = defaults.sampling.seed if defaults.sampling.HasField("seed") else -1
    settings["n_predict"] = defaults.max_tokens or -1
    return {
        "default_generation_settings": {"n_ctx": parser.limits.context, "params": settings},
        "total_slots": service.setup.max_running,
        "model_alias": service.setup.name,
        "model_path": service.setup.model.checkpoint.path.name,
        "modalities": {"vision": parser.encoder is not None, "audio": False},
        "chat_template": tokenizer.vocabulary.chat_template or "",
        "bos_token": tokenizer.spelling(tokenizer.vocabulary.bos),
        "eos_token": tokenizer.spelling(tokenizer.vocabulary.eos),
        "build_info": f"numoe {__version__}",
    }


async def _slots(models: Models, request: web.Request) -> web.Response:
    """A slot is a place among the running requests. It shows counts, and never any text."""
    service = models.slot_to_show(request.query.get("model", "")).service
    if service is None:
        return web.json_response([])
    if not service.setup.shows_slots:
        return refusal(request, 501, "The service was started with --no-slots.")
    context = service.inference.parser.limits.context
    running = [sequence for sequence in service.engine.scheduler.admission.running if not sequence.finish_reason]
    if request.query.get("fail_on_no_slot") == "1" and len(running) >= service.setup.max_running:
        return refusal(request, 503, "No slot is free.")
    slots = [{"id": index, "n_ctx": context, "is_processing": False} for index in range(service.setup.max_running)]
    for slot, sequence in zip(slots, running, strict=False):
        slot.update(_progress_of(sequence))
    return web.json_response(slots)


def _progress_of(sequence: Sequence) -> Json:
    return {
        "is_processing": True,
        "n_prompt_tokens": sequence.prompt_length,
        "n_prompt_tokens_processed": min(sequence.cache.computed, sequence.prompt_length),
        "next_token": [{"has_next_token": True, "n_decoded": len(sequence.tokens) - sequence.prompt_length}],
    }
