"""Gathers what the planner needs, runs it, and tells the user what differs from what was asked."""

import logging
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import Checkpoint, open_checkpoint
from numoe.checkpoint.weight_types import NATIVE
from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS
from numoe_orchestrator.cluster.gpus import best_of, find_gpus, gpus_by_default, likely_kinds, with_stated_memory
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment, Model, Placement
from numoe_orchestrator.config.expert_profile import Profile, load_profile
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.hardware.number_lists import LARGEST, format_list
from numoe_orchestrator.hardware.sysfs import read_hardware
from numoe_orchestrator.planner import Planned, Subject, make_plan
from numoe_orchestrator.planner.workers import default_gpu_workers

log = logging.getLogger(__name__)


class Planning:
    """A `Placer`. Each checkpoint is fetched and read once."""

    def __init__(self, args: Namespace, hardware: Hardware, locate: Callable[[str], Path] = hub.locate) -> None:
        self._args, self._hardware, self._locate = args, hardware, locate
        self._checkpoints: dict[tuple[str, str], Checkpoint] = {}

    def __call__(self, deployment: Deployment, hosts: tuple[Host, ...] = (), counts: Profile | None = None) -> Planned:
        deployment, hardware = _with_gpus(self._args, deployment, replace(self._hardware, hosts=hosts))
        draft = self._subject(deployment.draft.model, deployment.draft.placement) if deployment.draft else None
        planned = make_plan(deployment, self._subject(deployment.model, deployment.placement, counts), hardware, draft)
        _tell_differences(self._args, deployment, planned)
        return planned

    def checkpoint(self, model: Model) -> Checkpoint:
        if (key := (model.source, model.quantize)) not in self._checkpoints:
            self._checkpoints[key] = open_checkpoint(self._locate(model.source), model.quantize)
            _tell_conversions(self._checkpoints[key])
        return self._checkpoints[key]

    def _subject(self, model: Model, placement: Placement, counts: Profile | None = None) -> Subject:
        checkpoint, file = self.checkpoint(model), placement.profile
        return Subject(checkpoint, counts or (load_profile(Path(file), checkpoint.config) if file else None))


def this_machine(args: Namespace) -> Hardware:
    if args.numa == "distribute":
        os.sched_setaffinity(0, range(LARGEST + 1))  # The kernel keeps those that the cpuset allows.
    hardware = read_hardware(obey_policy=args.numa != "distribute")
    if args.numa != "isolate":
        return hardware
    cpu = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[36])
    return replace(hardware, nodes=tuple(node for node in hardware.nodes if any(cpu in core for core in node.cores)))


def _with_gpus(args: Namespace, deployment: Deployment, hardware: Hardware) -> tuple[Deployment, Hardware]:
    """A file's list of workers is all there is, unless `--gpu` asks for more."""
    workers, placement = deployment.workers, deployment.placement
    listed = {worker.kind for worker in workers} - {"cpu"}
    asked = listed or {args.gpu} - {None, "none"}
    is_open = not args.gpu and not any(worker.model_fields_set for worker in workers)
    if vars(args).get("hardware"):
        gpus = tuple(gpu for gpu in hardware.gpus if gpu.kind in asked or is_open)
        if asked and not gpus:
            raise InputError(f"{args.hardware} has no {' or '.join(sorted(asked))} GPU.")
    elif asked:
        gpus = tuple(gpu for kind in sorted(asked) for gpu in find_gpus(kind, hardware.memory))
    else:
        is_spurned = placement.gpu_layers == 0 and placement.no_host is not False
        is_spurned &= not (placement.rules or placement.override_tensor or deployment.draft)
        gpus = gpus_by_default(likely_kinds(), hardware.memory) if is_open and not is_spurned else ()
    if not listed:
        gpus = best_of(gpus)
        workers = (*workers, *default_gpu_workers(replace(hardware, gpus=gpus)))
    gpus = tuple(with_stated_memory(gpu, workers) for gpu in gpus)
    return deployment.changed(workers=workers), replace(hardware, gpus=gpus)


def _tell_differences(args: Namespace, deployment: Deployment, planned: Planned) -> None:
    placement, workers, checkpoint = deployment.placement, planned.plan.workers, planned.problem.subject.checkpoint
    for notice in planned.notices:
        log.warning("%s", notice)
    for index, gpu in planned.problem.crew.gpus.items():
        if gpu.name:
            log.info(
                "%s is %s%s.", workers[index].name, gpu.name, ", which is software and very slow" * gpu.is_software
            )
    for index, host in planned.problem.crew.hosts.items():
        blocks = format_list(
            s.layer for s in planned.plan.models[0].shards if (s.worker, s.kind) == (index, "attention")
        )
        link = f"{1e3 * host.round_trip:.1f} ms there and back, {host.link / 1e6:.0f} MB/s"
        log.info("%s takes blocks %s (%s).", host.worker.name, blocks, link)
    if planned.plan.models[0].step_rows == planned.problem.most_bound_rows < deployment.model.step_rows:
        log.info("A step has %d rows, which is what the GPU can bind.", planned.problem.most_bound_rows)
    if args.quantize and not checkpoint.path.is_dir():
        log.info("--quantize changes nothing here: a GGUF file keeps its own types.")
    if not any(worker.is_gpu for worker in workers):
        if placement.gpu_layers not in (0, "auto"):
            log.warning("There is no GPU worker, so every layer runs on the CPU.")
        if placement.no_host is False:
            log.warning("There is no GPU worker to stream to, so there are no host buffers.")
    threads = sum(worker.threads for worker in workers if not worker.is_gpu and not worker.address)
    if placement.threads and threads and placement.threads != threads:
        log.warning(
            "Using %d threads, not %d: each worker needs one, and each thread a CPU.", threads, placement.threads
        )
    context = planned.plan.models[0].pages * PAGE_TOKENS
    if not deployment.model.context and context < checkpoint.config.context_length:
        log.info("The context is %d tokens, which is what fits in memory.", context)
    if not placement.repack and (packed := sum(usage.buffers["packed"] for usage in planned.usage) >> 20):
        log.warning("%d MiB of weights change their type while loading, so they are packed and not mapped.", packed)


def _tell_conversions(checkpoint: Checkpoint) -> None:
    if skipped := checkpoint.skipped:
        log.info("Skipping %d tensors that generating text does not need, such as %.80r.", len(skipped), min(skipped))
    converted = [tensor for tensor in checkpoint.tensors.values() if tensor.type.number not in NATIVE]
    if converted:
        kinds = " and ".join(f"{count} {name}" for name, count in Counter(t.type.name for t in converted).items())
        before, after = sum(t.file_bytes for t in converted) >> 20, sum(t.held_bytes for t in converted) >> 20
        log.warning(
            "Converting %s tensors to Q8_0: they take %d MiB instead of %d, and load and generate more slowly.",
            *(kinds, after, before),
        )
