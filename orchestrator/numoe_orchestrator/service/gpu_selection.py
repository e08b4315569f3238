"""Decides which of the machine's GPUs a deployment may use, before it is planned."""

from dataclasses import replace
from pathlib import Path

from numoe.errors import InputError
from numoe_orchestrator.cluster.gpus import best_of, find_gpus, gpus_by_default, likely_kinds, with_stated_memory
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Gpu, Hardware
from numoe_orchestrator.planner.workers import default_gpu_workers


def with_gpus(
    deployment: Deployment, hardware: Hardware, asked_gpu: str | None, hardware_file: Path | None
) -> tuple[Deployment, Hardware]:
    """Gives the hardware the GPUs that may be used, and the deployment workers for them unless it lists its own.

    `PlanningOptions` explains the last two arguments.
    """
    workers = deployment.workers
    listed_kinds = {worker.kind for worker in workers if worker.kind != "cpu"}
    gpus = _usable_gpus(deployment, hardware, listed_kinds, asked_gpu, hardware_file)
    if not listed_kinds:
        gpus = best_of(gpus)
        workers = (*workers, *default_gpu_workers(replace(hardware, gpus=gpus)))
    gpus = tuple(with_stated_memory(gpu, workers) for gpu in gpus)
    return deployment.changed(workers=workers), replace(hardware, gpus=gpus)


def _usable_gpus(
    deployment: Deployment,
    hardware: Hardware,
    listed_kinds: set[str],
    asked_gpu: str | None,
    hardware_file: Path | None,
) -> tuple[Gpu, ...]:
    """A file's list of workers is all there is, unless `asked_gpu` asks for more."""
    asked_kinds = sorted(listed_kinds)
    if not asked_kinds and asked_gpu and asked_gpu != "none":
        asked_kinds = [asked_gpu]
    may_choose = not asked_gpu and not any(worker.model_fields_set for worker in deployment.workers)

    if hardware_file:
        described = tuple(gpu for gpu in hardware.gpus if may_choose or gpu.kind in asked_kinds)
        if asked_kinds and not described:
            raise InputError(f"{hardware_file} has no {' or '.join(asked_kinds)} GPU.")
        return described
    if not asked_kinds and may_choose and _could_use_a_gpu(deployment):
        return gpus_by_default(likely_kinds(), hardware.memory)
    found: list[Gpu] = []
    for kind in asked_kinds:
        found += find_gpus(kind, hardware.memory)
    return tuple(found)


def _could_use_a_gpu(deployment: Deployment) -> bool:
    placement = deployment.placement
    streams_weights = placement.no_host is False
    has_rules = bool(placement.rules or placement.override_tensor)
    return placement.gpu_layers != 0 or streams_weights or has_rules or deployment.draft is not None
