"""Serves the page's files, and what the page shows of the machine."""

import time
from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from numoe import __version__
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.status import routing_counts

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Even if a model's text became markup, the browser would run none of it, and fetch nothing for it.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def page_paths() -> dict[str, str]:
    """Returns each file's name by its path. The files hold no secret, and so need no key."""
    names = [file.name for file in (files(__package__) / "page").iterdir()]
    return {"/": "index.html"} | {f"/page/{name}": name for name in names if PurePath(name).suffix in _CONTENT_TYPES}


def add_page(application: web.Application, models: Models) -> None:
    application.add_routes(web.get(path, partial(_file, name)) for path, name in page_paths().items())
    application.add_routes([web.get("/page/machine", partial(_machine, models))])


async def _file(name: str, request: web.Request) -> web.Response:
    body = (files(__package__) / "page" / name).read_bytes()
    return web.Response(
        body=body, content_type=_CONTENT_TYPES[PurePath(name).suffix], charset="utf-8", headers=_HEADERS
    )


async def _machine(models: Models, request: web.Request) -> web.Response:
    """Looking loads no model, and keeps none from sleeping."""
    slot = models.slot_to_show(request.query.get("model", ""))
    status = await models.status(slot.name, locate_pages=False)
    shown = MessageToDict(status, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    shown.update(version=__version__, seconds=time.monotonic(), loads=slot.loads)
    if slot.service and slot.service.supervisor.cluster:
        shown.update(_counters_of(slot.service))
    return web.json_response(shown)


def _counters_of(service: Service) -> Json:
    cluster = service.cluster
    scheduler = service.engine.scheduler
    work = {
        worker.name: {"busy_seconds": report.busy_seconds, "macs": dict(report.macs)}
        for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True)
    }
    return {
        "work": work,
        "generated_tokens": scheduler.totals.generated_tokens,
        "prompt_tokens": scheduler.totals.prompt_tokens_computed,
        "running": scheduler.admission.running_count,
        "waiting": scheduler.admission.waiting_count,
        "context_used": scheduler.admission.cache.usage,
        "routing": routing_counts(cluster, service.setup.model),
    }
