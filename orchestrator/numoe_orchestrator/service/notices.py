"""Tells the user what was chosen, and where it differs from what was asked for."""

import itertools
import logging
from collections import Counter

from numoe.checkpoint.tensor import Checkpoint
from numoe.checkpoint.weight_types import INTEGERS, NATIVE
from numoe.limits import PAGE_TOKENS
from numoe_orchestrator.config.deployment import Deployment, Placement
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.planner import Planned

log = logging.getLogger(__name__)


def log_checkpoint(checkpoint: Checkpoint) -> None:
    skipped = checkpoint.skipped
    if skipped:
        log.info("Skipping %d tensors that generating text does not need, such as %.80r.", len(skipped), min(skipped))
    converted = [
        tensor
        for tensor in checkpoint.tensors.values()
        if tensor.type.number not in NATIVE and tensor.type not in INTEGERS
    ]
    if converted:
        counts = Counter(tensor.type.name for tensor in converted)
        log.warning(
            "Converting %s tensors to Q8_0: they take %d MiB instead of %d, and load and generate more slowly.",
            " and ".join(f"{count} {name}" for name, count in counts.items()),
            sum(tensor.held_bytes for tensor in converted) >> 20,
            sum(tensor.file_bytes for tensor in converted) >> 20,
        )


def log_plan(deployment: Deployment, planned: Planned, asked_to_quantize: bool) -> None:
    model = planned.problem.model
    model_plan = planned.plan.models[0]
    for notice in planned.notices:
        log.warning("%s", notice)
    _log_gpus_and_hosts(planned)
    bindable_rows = planned.problem.max_bound_rows
    if model_plan.step_rows == bindable_rows and bindable_rows < deployment.model.step_rows:
        log.info("A step has %d rows, which is what the GPU can bind.", bindable_rows)
    if asked_to_quantize and not model.checkpoint.path.is_dir():
        log.info("--quantize changes nothing here: a GGUF file keeps its own types.")
    _log_unmet_placement(deployment.placement, planned)

    if model_plan.resident_fraction < 1:
        log.warning(
            "The model is larger than the memory. %.0f%% of the CPU's experts fit, and others are read from the disk "
            "as tokens need them, which is several times slower. A smaller quantisation may fit.",
            100 * model_plan.resident_fraction,
        )
    if deployment.placement.expert_cache and not model_plan.cached_experts:
        log.info("There is no cache of experts: no block on a GPU has experts on the CPU, or no memory is spare.")

    context = model_plan.pages * PAGE_TOKENS
    if not deployment.model.context and context < model.context_length:
        log.info("The context is %d tokens, which is what fits in memory.", context)
    if (deployment.model.context or 0) > model.context_length:
        log.warning(
            "-c is %d, but the model was trained for %d tokens, so no request may be longer. See --rope-scale.",
            deployment.model.context,
            model.context_length,
        )
    packed_mib = sum(usage.buffers["packed"] for usage in planned.usage) >> 20
    if packed_mib and not deployment.placement.repack:
        log.warning("%d MiB of weights change their type while loading, so they are packed and not mapped.", packed_mib)


def _log_gpus_and_hosts(planned: Planned) -> None:
    worker_set = planned.problem.workers
    for index, gpu in worker_set.gpus.items():
        if gpu.name:
            remark = ", which is software and very slow" if gpu.is_software else ""
            log.info("%s is %s%s.", planned.plan.workers[index].name, gpu.name, remark)
    model_plan = planned.plan.models[0]
    for index, host in worker_set.hosts.items():
        blocks = format_list(
            block for block in range(model_plan.block_count) if model_plan.stage_of(block).worker == index
        )
        link = f"{1e3 * host.round_trip:.1f} ms there and back, {host.link / 1e6:.0f} MB/s"
        log.info("%s takes blocks %s (%s).", host.worker.name, blocks, link)


def _log_unmet_placement(placement: Placement, planned: Planned) -> None:
    workers = planned.plan.workers
    if not any(worker.is_gpu for worker in workers):
        if placement.gpu_layers not in (0, "auto"):
            log.warning("There is no GPU worker, so every layer runs on the CPU.")
        if placement.no_host is False:
            log.warning("There is no GPU worker to stream to, so there are no host buffers.")
        idle_keys = [key for key in ("cpu_moe", "no_host") if getattr(placement, key) not in ("auto", False)]
        if idle_keys:
            log.info("%s: this changes nothing, since there is no GPU worker.", " and ".join(idle_keys))
    local = [worker for worker in workers if not worker.is_gpu and not worker.address]
    for first, second in itertools.combinations(local, 2):
        if not set(first.cpus).isdisjoint(second.cpus):
            log.warning("%s and %s share cores, so they take turns and gain nothing.", first.name, second.name)
            break
    threads = sum(worker.generation_threads or worker.threads for worker in local)
    if placement.threads and threads and placement.threads != threads:
        log.warning(
            "Using %d threads, not %d: each worker needs one, and each thread a CPU.", threads, placement.threads
        )
