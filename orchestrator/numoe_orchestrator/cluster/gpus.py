"""Finds this machine's GPUs. A backend's libraries are loaded only by a probe, and only if there is reason to."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from numoe.errors import InputError, NumoeError
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.probes import Probe
from numoe_orchestrator.config.choices import GPU_KINDS
from numoe_orchestrator.config.deployment import Worker
from numoe_orchestrator.hardware.machine import Gpu

_DEVICE_FILES = {"cuda": ("nvidia[0-9]*", "dxg"), "webgpu": ("nvidia[0-9]*", "dri/renderD*", "dxg")}

log = logging.getLogger(__name__)


def likely_kinds(devices: Path = Path("/dev")) -> list[str]:
    return [kind for kind in GPU_KINDS if any(any(devices.glob(files)) for files in _DEVICE_FILES[kind])]


@cache  # Later, numoe's own workers have taken the memory.
def find_gpus(kind: str, host_memory: int) -> tuple[Gpu, ...]:
    """At least one, or an error that says why there is none. The memory is 0 if the driver does not say."""
    with Probe() as probe:
        found = probe.ask(pb.ProbeRequest(gpu_kind=kind)).gpus

    obstacles = [f"{gpu.name} cannot be used: {gpu.obstacle}." for gpu in found if gpu.obstacle]
    if len(obstacles) == len(found):
        raise InputError(" ".join(obstacles) or f"The machine has no GPU for {kind}.")
    for obstacle in obstacles:
        log.warning("%s", obstacle)

    def memory(gpu: pb.Gpu) -> int:
        own = 0 if gpu.is_software else gpu.free_bytes
        return min(own or host_memory, host_memory // 2) if gpu.shares_memory else own

    return tuple(
        Gpu(
            kind,
            n,
            memory(g),
            g.name,
            g.bandwidth or None,
            None,
            g.is_software,
            g.shares_memory,
            g.largest_binding or None,
        )
        for n, g in enumerate(found)
        if not g.obstacle
    )


def gpus_by_default(kinds: Sequence[str], host_memory: int) -> tuple[Gpu, ...]:
    """The cards of the first backend that has any. Integrated and software adapters must be asked for."""
    reasons = []
    for kind in kinds:
        try:
            found = find_gpus(kind, host_memory)
        except NumoeError as error:
            reasons.append(f"Not using {kind}: {error}")
            continue
        if cards := tuple(gpu for gpu in found if not gpu.shares_memory and gpu.memory):
            break
        reasons.append(f"Not using {found[0].name}, which is no card with memory of its own. --gpu {kind} uses it.")
    else:
        cards = ()
    for reason in reasons:
        log.info("%s", reason)
    return cards


def best_of(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if not gpu.shares_memory) or tuple(gpus[:1])


def with_stated_memory(gpu: Gpu, workers: Sequence[Worker]) -> Gpu:
    own = [worker for worker in workers if worker.kind == gpu.kind and worker.device in (None, gpu.device)]
    if gpu.memory or not own:
        return gpu
    if not all(worker.memory for worker in own):
        raise InputError(
            f"{gpu.name} does not say how much memory it has free. Give its worker `memory` in a deployment file."
        )
    return replace(gpu, memory=sum(worker.memory or 0 for worker in own))
