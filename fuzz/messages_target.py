"""What a worker is sent: plans, grants and manifests. What the checks accept is recorded and run, in this process."""

import hashlib
import random
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from google.protobuf.message import DecodeError, Message

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import GIB, ONE_CORE, SCRATCH, SERVER, checked_plan, is_new, recorded
from numoe.checkpoint import open_checkpoint
from numoe.errors import InputError
from numoe.plan import Plan, WorkerPlan, mask_bytes
from numoe.plan_proto import plan_from_proto, plan_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.planner import Subject
from numoe_worker.executor.executor import Part
from numoe_worker.executor.plan_checks import check_model, check_workers
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.store import Store

MOST_BYTES = edits.MOST_BYTES
_FAMILIES = ("granitemoe", "qwen3next", "deepseek-v3", "gpt-oss")
_CHECKPOINTS = {family: open_checkpoint(tiny_models() / f"{family}.gguf") for family in _FAMILIES}
_WORDS = [*edits.words_in("numoe/plan.py", "orchestrator/*/choices.py"), "m.gguf", "b:1"]
_MOST_RUN_PAGES, _MOST_RUN_THREADS = 4096, 2
_KEPT = ExitStack()


def _plan(family: str, hardware: Hardware, workers: Iterable[Any] = (), **placement: object) -> Plan:
    model = {"source": str(_CHECKPOINTS[family].path), "context": 256, "step_rows": 160}
    deployment = Deployment.model_validate({"model": model, "workers": workers, "placement": placement})
    plan = checked_plan(deployment, Subject(_CHECKPOINTS[family]), hardware)
    unpinned = (replace(worker, threads=1, exclusive=False, memory_nodes=()) for worker in plan.workers)
    return replace(plan, workers=tuple(unpinned))


def _plans(family: str) -> Iterator[Plan]:
    host = Host(WorkerPlan("far", (0,), 1, False, address="b:1"), GIB, 1e10, 1e11, 1e9, 1e-3)
    yield _plan(family, ONE_CORE)
    yield _plan(family, replace(SERVER, gpus=()), split="width")
    yield _plan(family, replace(SERVER, gpus=SERVER.gpus[:1]), cpu_moe=True, no_host=False, offload_rows=4)
    yield _plan(family, replace(ONE_CORE, hosts=(host,)), [{}, {"name": "far", "address": "b:1", "blocks": 1}])


def _tree(value: Any) -> Any:
    """With the fields that are not set, so that they are edited too."""
    if not isinstance(value, Message):
        return value if isinstance(value, str | bytes | int | float) else [_tree(item) for item in value]
    fields = {field.name: getattr(value, field.name) for field in value.DESCRIPTOR.fields}
    return {name: dict(each) if hasattr(each, "items") else _tree(each) for name, each in fields.items()}


def _message(kind: Any, seed: Any, rolls: Iterable[random.Random]) -> Any:
    """Edits that no message can carry are left out."""
    message = kind(**seed)
    for dice in rolls:
        with suppress(TypeError, ValueError, OverflowError, SystemError, DecodeError):
            if dice.random() < 0.1:
                message = kind.FromString(edits.edit_bytes(message.SerializeToString(), dice))
            else:
                edits.edit_tree(tree := deepcopy(seed), dice, _WORDS)
                message, seed = kind(**tree), tree
    return message


_SAMPLING = _tree(pb.Segment().sampling) | {"temperature": 0.8, "top_p": 0.9, "top_k": 5, "repeat_penalty": 1.1}
_SAMPLED = {"tokens": [1, 2, 3], "position": 0, "pages": [0, 1], "sampling": _SAMPLING | {"repeat_last_n": 4}}
_STATE = {"source": 0, "slot": 0, "settled": 0, "settles": 99}
_PENALISED = {"recent": [5, 6], "stop_tokens": [9], "forced": [1, 2, 3], "biases": {4: 1.0}, "top_logprobs": 2}
_GUESSED = {"position": 30, "guesses": 2, "mask": b"\x0f" * mask_bytes(403)}
_SCORED = {"tokens": [4, 5], "targets": [5, 6], "position": 0, "pages": [2], "state": _STATE | {"slot": 1}}
_GRANTS: list[dict[str, Any]] = [
    {"epoch": 1, "model": 0, "number": 1, "steps": steps, "segments": segments}
    for steps, segments in (
        (3, [_SAMPLED | _PENALISED | {"state": _STATE}]),
        (1, [_SAMPLED | _GUESSED | {"state": {"source": 2, "slot": 3, "settled": 28, "settles": 31}}, _SCORED]),
    )
]


def _try_plan(family: str, seed: Any, rolls: Iterable[random.Random]) -> None:
    request, checkpoint = _message(pb.LoadRequest, seed, rolls), _CHECKPOINTS[family]
    for message in request.plan.models:  # Files are the other targets' business.
        message.path = str(checkpoint.path)
    plan, worker = plan_from_proto(request.plan), request.worker
    check_workers(plan, worker)
    for model in plan.models:
        check_model(model, checkpoint, plan)
    own = plan.workers[worker]
    if own.is_gpu or own.exclusive or own.memory_nodes or own.threads > _MOST_RUN_THREADS:
        return  # It would take a GPU, or bind this process.
    if max(model.pages for model in plan.models) > _MOST_RUN_PAGES or not is_new(plan, worker):
        return
    with recorded(plan, worker) as part:
        list(part.load())
        helpers = ({s.worker for s in plan.models[0].stages} | {s.worker for s in plan.models[0].shards}) - {worker}
        if all(plan.workers[helper].address != own.address for helper in helpers):  # Nobody would answer a call.
            grant = _message(pb.RunRequest, _GRANTS[0] | {"steps": 1, "segments": [_SAMPLED | {"state": _STATE}]}, ())
            with suppress(InputError):
                part.later_hosts(grant)
            part.run_leg(pb.Leg(step=grant, rows=bytes(3 * 4 * checkpoint.config.hidden)))


@cache
def _loaded(family: str) -> Part:
    part = _KEPT.enter_context(recorded(_plan(family, ONE_CORE), 0))
    list(part.load())
    return part


def _try_grant(family: str, seed: Any, rolls: Iterable[random.Random]) -> None:
    grant, part = _message(pb.RunRequest, seed, rolls), _loaded(family)
    part.later_hosts(grant)
    for _ in zip(range(3), part.run(grant), strict=False):
        pass


def _try_manifest(rolls: Iterable[random.Random]) -> None:
    pieces = [{"file": "m.gguf", "offset": 0, "size": 8}, {"file": "b", "offset": 32, "size": 64}]
    manifest = {"name": "m.gguf", "is_folder": False, "fingerprint": "0" * 64, "files": {"m.gguf": 99, "b": 99}}
    delivery = _message(pb.Delivery, {"manifest": manifest | {"pieces": pieces}, "pieces": [0, 1]}, rolls)
    shutil.rmtree(SCRATCH / "cache", ignore_errors=True)
    store = Store(tiny_models(), DiskCache(SCRATCH / "cache", GIB))
    sizes = [piece.size for piece in delivery.manifest.pieces]
    for piece in delivery.manifest.pieces:
        piece.digest = hashlib.sha256(bytes(min(piece.size, 4096))).digest()
    store.missing(delivery.manifest)
    chunks = (bytes(min(sizes[index], 4096)) for index in delivery.pieces[:4])
    store.receive(delivery.manifest, delivery.pieces, chunks)
    store.missing(delivery.manifest)
    open_checkpoint(store.verified_path(delivery.manifest))


_CASES: list[Any] = [
    *(
        partial(_try_plan, family, {"plan": _tree(plan_to_proto(plan)), "worker": worker})
        for family in _FAMILIES
        for plan in _plans(family)
        for worker in range(min(2, len(plan.workers)))
    ),
    *(partial(_try_grant, family, grant) for family in _FAMILIES for grant in _GRANTS * 2),
    *[_try_manifest] * 6,
]


def seeds() -> list[bytes]:
    return edits.unedited(_CASES)


def try_input(data: bytes) -> None:
    case, rolls = edits.split(data, _CASES)
    case(rolls)
