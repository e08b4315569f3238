"""From flags and a deployment file to a plan."""

import logging
import os
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from numoe.checkpoint import Checkpoint, open_checkpoint
from numoe.checkpoint.weight_types import NATIVE
from numoe.errors import InputError
from numoe.plan import MAX_OUTPUTS, MAX_STEP_ROWS, PAGE_TOKENS
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator import hub, sampling
from numoe_orchestrator.cores import CoreChoices
from numoe_orchestrator.deployment import Deployment, Model, load_deployment
from numoe_orchestrator.hardware import MAX_CPU, Hardware, read_hardware
from numoe_orchestrator.planner import DEFAULT_STEP_ROWS, make_plan
from numoe_orchestrator.service import Setup

log = logging.getLogger(__name__)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def deployment_from(args: Namespace) -> Deployment:
    if not args.file and not (args.model or "").strip():
        raise InputError("Name a model with -m MODEL, or a deployment file with -f FILE.")
    deployment = load_deployment(args.file) if args.file else Deployment(model=Model(source=args.model))
    flags = vars(args)
    changes = _given(source=args.model, quantize=flags.get("quantize"), context=flags.get("ctx_size"))
    return deployment.model_copy(update={"model": deployment.model.model_copy(update=changes)})


def setup_from(args: Namespace, deployment: Deployment) -> Setup:
    flags = vars(args)
    defaults = _sampling_from(flags)
    step_rows = min(args.ubatch_size or DEFAULT_STEP_ROWS, args.batch_size or MAX_STEP_ROWS)
    if step_rows > MAX_STEP_ROWS or (args.ubatch_size or 0) > MAX_STEP_ROWS:
        raise InputError(f"-ub is {args.ubatch_size}, but a step has at most {MAX_STEP_ROWS} rows.")
    model = deployment.model
    checkpoint = open_checkpoint(hub.locate(model.source), model.quantize)
    choices = CoreChoices(args.threads if (args.threads or 0) > 0 else None, args.cpu_workers, args.isa)
    plan = make_plan(deployment, choices, step_rows, checkpoint, _hardware(args.numa))

    _tell_conversions(checkpoint)
    if args.quantize and not checkpoint.path.is_dir():
        log.info("--quantize changes nothing here: a GGUF file keeps its own types.")
    if (deployment.placement.gpu_layers if args.n_gpu_layers is None else args.n_gpu_layers) not in (0, "auto"):
        log.warning("There is no GPU worker, so every layer runs on the CPU.")
    if choices.threads and choices.threads != (threads := sum(worker.threads for worker in plan.workers)):
        log.warning("Using %d threads, not %d: each worker needs one, and each thread a CPU.", threads, choices.threads)
    if not model.context and (context := plan.models[0].pages * PAGE_TOKENS) < checkpoint.config.context_length:
        log.info("The context is %d tokens, which is what fits in memory.", context)

    name = flags.get("alias") or (Path(model.source).absolute().name if os.path.exists(model.source) else model.source)
    max_running = max(0, flags.get("parallel") or 0) or MAX_OUTPUTS
    return Setup(name, checkpoint, plan, model.context, max_running, defaults)


def _sampling_from(flags: dict[str, Any]) -> Sampling:
    given = {field.name: flags.get(field.name) for field in Sampling.DESCRIPTOR.fields}
    defaults = Sampling(**given | ({"seed": None} if given["seed"] == -1 else {}))
    sampling.resolve(defaults)  # Refuses bad values now, and not in every request.
    return defaults


def _hardware(numa: str | None) -> Hardware:
    if numa == "distribute":
        os.sched_setaffinity(0, range(MAX_CPU + 1))  # The kernel keeps those that the cpuset allows.
    hardware = read_hardware()
    if numa != "isolate":
        return hardware
    cpu = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[36])
    return replace(hardware, nodes=tuple(node for node in hardware.nodes if any(cpu in core for core in node.cores)))


def _tell_conversions(checkpoint: Checkpoint) -> None:
    converted = [tensor for tensor in checkpoint.tensors.values() if tensor.type.number not in NATIVE]
    if converted:
        kinds = " and ".join(f"{count} {name}" for name, count in Counter(t.type.name for t in converted).items())
        before, after = sum(t.file_bytes for t in converted) >> 20, sum(t.held_bytes for t in converted) >> 20
        log.warning(
            "Converting %s tensors to Q8_0: they take %d MiB instead of %d, and load and generate more slowly.",
            *(kinds, after, before),
        )
