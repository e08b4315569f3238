"""Finds this machine's GPUs. A backend's libraries are loaded only by a probe, and only if there is reason to."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from numoe.errors import InputError, NumoeError
from numoe.platform.machine import DEVICE_FOLDER, has_gpu_driver
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.probes import Probe
from numoe_orchestrator.config.choices import GPU_KINDS
from numoe_orchestrator.config.deployment import Worker
from numoe_orchestrator.hardware.machine import Gpu

log = logging.getLogger(__name__)


def likely_kinds(devices: Path = DEVICE_FOLDER) -> list[str]:
    """Returns the backends that are worth a probe."""
    return [kind for kind in GPU_KINDS if has_gpu_driver(kind, devices)]


@cache  # A second look would find that numoe's own workers have taken the memory.
def find_gpus(kind: str, host_memory: int) -> tuple[Gpu, ...]:
    """Returns at least one GPU, or raises an error that says why there is none.

    A GPU's memory is 0 if its driver does not say.
    """
    with Probe() as probe:
        found = probe.ask(pb.ProbeRequest(gpu_kind=kind)).gpus

    obstacles = [f"{gpu.name} cannot be used: {gpu.obstacle}." for gpu in found if gpu.obstacle]
    if len(obstacles) == len(found):
        raise InputError(" ".join(obstacles) or f"The machine has no GPU for {kind}.")
    for obstacle in obstacles:
        log.warning("%s", obstacle)
    return tuple(_gpu_from(kind, device, gpu, host_memory) for device, gpu in enumerate(found) if not gpu.obstacle)


def gpus_by_default(kinds: Sequence[str], host_memory: int) -> tuple[Gpu, ...]:
    """Returns the cards of the first backend that has any. Integrated and software adapters must be asked for."""
    for kind in kinds:
        try:
            found = find_gpus(kind, host_memory)
        except NumoeError as error:
            log.info("Not using %s: %s", kind, error)
            continue
        cards = tuple(gpu for gpu in found if gpu.memory and not gpu.shares_memory)
        if cards:
            return cards
        log.info("Not using %s, which is no card with memory of its own. --gpu %s uses it.", found[0].name, kind)
    return ()


def best_of(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Returns the GPUs that have memory of their own, or else the first GPU."""
    cards = tuple(gpu for gpu in gpus if not gpu.shares_memory)
    return cards or tuple(gpus[:1])


def with_stated_memory(gpu: Gpu, workers: Sequence[Worker]) -> Gpu:
    """Takes a GPU's memory from its workers in the deployment, if the driver does not say."""
    users = [worker for worker in workers if worker.kind == gpu.kind and worker.device in (None, gpu.device)]
    if gpu.memory or not users:
        return gpu
    if not all(worker.memory for worker in users):
        raise InputError(
            f"{gpu.name} does not say how much memory it has free. Give its worker `memory` in a deployment file."
        )
    return replace(gpu, memory=sum(worker.memory or 0 for worker in users))


def _gpu_from(kind: str, device: int, found: pb.Gpu, host_memory: int) -> Gpu:
    memory = 0 if found.is_software else found.free_bytes
    if found.shares_memory:
        memory = min(memory or host_memory, host_memory // 2)
    return Gpu(
        kind,
        device,
        memory,
        name=found.name,
        bandwidth=found.bandwidth or None,
        link=found.link or None,
        is_software=found.is_software,
        shares_memory=found.shares_memory,
        largest_binding=found.largest_binding or None,
    )
