"""What a worker is sent: plans, steps and manifests. What the checks accept is recorded and run, in this process."""

import hashlib
import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError, Message

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import GIB, ONE_CORE, SCRATCH, SERVER, checked_plan, is_new, recorded
from numoe.errors import InputError
from numoe.limits import mask_bytes
from numoe.models.reading import open_model
from numoe.plan import Plan, WorkerPlan
from numoe.plan_proto import plan_from_proto, plan_to_proto
from numoe.step import Sampler
from numoe.step_proto import step_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_worker.executor.executor import Executor
from numoe_worker.executor.plan_checks import check_model_plan, check_workers
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.store import Store

MAX_BYTES = edits.MAX_BYTES
_FAMILIES = ("granitemoe", "qwen3next", "deepseek-v3", "gpt-oss")
_MODELS = {family: open_model(tiny_models() / f"{family}.gguf") for family in _FAMILIES}
_WORDS = [*edits.words_in("numoe/plan.py", "orchestrator/*/config/choices.py"), "m.gguf", "b:1"]
_MAX_RUN_PAGES = 4096
_MAX_RUN_THREADS = 2
_LOADED_WORKERS = ExitStack()  # They stay loaded for as long as the process lives.


def _plan(family: str, hardware: Hardware, workers: Iterable[Any] = (), **placement: object) -> Plan:
    model = {"source": str(_MODELS[family].checkpoint.path), "context": 256, "step_rows": 160}
    deployment = Deployment.model_validate({"model": model, "workers": workers, "placement": placement})
    plan = checked_plan(deployment, ProfiledModel(_MODELS[family]), hardware)
    unpinned = (replace(worker, threads=1, exclusive=False, memory_nodes=()) for worker in plan.workers)
    return replace(plan, workers=tuple(unpinned))


def _plans(family: str) -> Iterator[Plan]:
    host = Host(WorkerPlan("far", (0,), 1, False, address="b:1"), GIB, 1e10, 1e11, 1e9, 1e-3)
    yield _plan(family, ONE_CORE)
    yield _plan(family, replace(SERVER, gpus=()), split="width")
    yield _plan(family, replace(SERVER, gpus=SERVER.gpus[:1]), cpu_moe=True, no_host=False, offload_rows=4)
    yield _plan(family, replace(ONE_CORE, hosts=(host,)), [{}, {"name": "far", "address": "b:1", "blocks": 1}])


def _as_tree(value: Any) -> Any:
    """Turns a message into lists and dicts. It keeps the fields that are not set, so that they are edited too."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Message):
        return {field.name: _as_tree(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if hasattr(value, "items"):
        return dict(value)
    return [_as_tree(item) for item in value]


def _edited_message(kind: Any, tree: Any, rngs: Iterable[random.Random]) -> Any:
    """An edit that no message can carry is left out."""
    message = kind(**tree)
    for rng in rngs:
        with suppress(TypeError, ValueError, OverflowError, SystemError, DecodeError):
            if rng.random() < 0.1:
                message = kind.FromString(edits.edit_bytes(message.SerializeToString(), rng))
            else:
                edited = deepcopy(tree)
                edits.edit_tree(edited, rng, _WORDS)
                message = kind(**edited)
                tree = edited
    return message


def _multi_step(steps: int, *sequences: dict[str, Any]) -> dict[str, Any]:
    return {"epoch": 1, "model": 0, "number": 1, "max_steps": steps, "sequences": list(sequences)}


_SAMPLING = {
    **_as_tree(pb.SequenceRows().sampler),
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 5,
    "repeat_penalty": 1.1,
    "repeat_last_n": 4,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_penalty_last_n": 4,
    "samplers": Sampler().samplers,
}
_STATE = {"source": 0, "slot": 0, "settled": 0, "settles": 99}
_SAMPLED = {"tokens": [1, 2, 3], "position": 0, "pages": [0, 1], "sampler": _SAMPLING}
_PENALISED = {
    **_SAMPLED,
    "recent": [5, 6],
    "stop_tokens": [9],
    "forced": [1, 2, 3],
    "biases": {4: 1.0},
    "top_logprobs": 2,
    "state": _STATE,
}
_WITH_DRAFT_TOKENS = {
    **_SAMPLED,
    "position": 30,
    "draft_count": 2,
    "mask": b"\x0f" * mask_bytes(403),
    "state": {"source": 2, "slot": 3, "settled": 28, "settles": 31},
}
_SCORED = {"tokens": [4, 5], "targets": [5, 6], "position": 0, "pages": [2], "state": {**_STATE, "slot": 1}}
_MULTI_STEPS = [_multi_step(3, _PENALISED), _multi_step(1, _WITH_DRAFT_TOKENS, _SCORED)]


def _try_plan(family: str, seed: Any, rngs: Iterable[random.Random]) -> None:
    request = _edited_message(pb.LoadRequest, seed, rngs)
    opened = _MODELS[family]
    for message in request.plan.models:  # Files are the other targets' business.
        message.path = str(opened.checkpoint.path)
    plan = plan_from_proto(request.plan)
    worker = request.worker
    check_workers(plan, worker)
    for model in plan.models:
        check_model_plan(model, opened, plan)
    own = plan.workers[worker]
    if own.is_gpu or own.exclusive or own.memory_nodes or own.threads > _MAX_RUN_THREADS:
        return  # It would take a GPU, or bind this process.
    if max(model.pages for model in plan.models) > _MAX_RUN_PAGES or not is_new(plan, worker):
        return
    with recorded(plan, worker) as executor:
        list(executor.load())
        others = {stage.worker for stage in plan.models[0].stages}
        others.update(shard.worker for shard in plan.models[0].shards)
        others.discard(worker)
        # A call to another worker on the same host would get no answer.
        if all(plan.workers[other].address != own.address for other in others):
            step = step_from_proto(pb.Step(**_multi_step(1, {**_SAMPLED, "state": _STATE})))
            with suppress(InputError):
                executor.later_hosts(step)
            executor.run_stages(step, bytes(3 * 4 * opened.embedding.hidden))


@cache
def _loaded(family: str) -> Executor:
    executor = _LOADED_WORKERS.enter_context(recorded(_plan(family, ONE_CORE), 0))
    list(executor.load())
    return executor


def _try_multi_step(family: str, seed: Any, rngs: Iterable[random.Random]) -> None:
    step = step_from_proto(_edited_message(pb.Step, seed, rngs))
    executor = _loaded(family)
    executor.later_hosts(step)
    list(islice(executor.run(step), 3))


def _try_manifest(rngs: Iterable[random.Random]) -> None:
    ranges = [{"file": "m.gguf", "offset": 0, "size": 8}, {"file": "b", "offset": 32, "size": 64}]
    manifest = {"name": "m.gguf", "is_folder": False, "fingerprint": "0" * 64, "files": {"m.gguf": 99, "b": 99}}
    manifest["ranges"] = ranges
    delivery = _edited_message(pb.Delivery, {"manifest": manifest, "ranges": [0, 1]}, rngs)
    shutil.rmtree(SCRATCH / "cache", ignore_errors=True)
    store = Store(tiny_models(), DiskCache(SCRATCH / "cache", GIB))
    sizes = [byte_range.size for byte_range in delivery.manifest.ranges]
    for byte_range in delivery.manifest.ranges:
        byte_range.digest = hashlib.sha256(bytes(min(byte_range.size, 4096))).digest()
    store.missing(delivery.manifest)
    chunks = (bytes(min(sizes[index], 4096)) for index in delivery.ranges[:4])
    store.receive(delivery.manifest, delivery.ranges, chunks)
    store.missing(delivery.manifest)
    path = store.verified_path(delivery.manifest)
    with suppress(InputError):  # Its bytes are zeros.
        open_model(path)


def _all_cases() -> list[Callable[[Iterable[random.Random]], None]]:
    """Steps and manifests are listed several times, so that the many plans do not crowd them out."""
    cases: list[Callable[[Iterable[random.Random]], None]] = []
    for family in _FAMILIES:
        for plan in _plans(family):
            for worker in range(min(2, len(plan.workers))):
                plan_tree = _as_tree(plan_to_proto(plan)) | {"encoder": None}  # An empty one would count.
                cases.append(partial(_try_plan, family, {"plan": plan_tree, "worker": worker}))
    for family in _FAMILIES:
        for multi_step in _MULTI_STEPS * 2:
            cases.append(partial(_try_multi_step, family, multi_step))
    cases += [_try_manifest] * 6
    return cases


_CASES = _all_cases()


def seeds() -> list[bytes]:
    return edits.unedited(_CASES)


def try_input(data: bytes) -> None:
    case, rngs = edits.seed_and_edits(data, _CASES)
    case(rngs)
