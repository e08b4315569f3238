"""numoe worker: decides its threads as a deployment's CPU worker would, and becomes the worker."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from numoe.errors import InputError
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli.planning import this_machine
from numoe_orchestrator.config.deployment import Worker
from numoe_orchestrator.config.file_values import SIZE
from numoe_orchestrator.planner.cores import assign_cores
from numoe_orchestrator.planner.rates import assumed_cpu_rates


def main(args: Namespace) -> None:
    security = Security.from_environment()
    refuse_empty_variables("WORKER_TOKEN")
    if security.token and not security.worker_token:
        raise InputError(
            "NUMOE_TOKEN is for clients, and does not guard a worker. Set NUMOE_WORKER_TOKEN on all hosts."
        )
    if not (security.worker_token or args.insecure_no_auth):
        security.check_exposure(args.listen.host, "NUMOE_WORKER_TOKEN")
    args.listen.check_free("--listen")
    if args.models and not args.models.is_dir():
        raise InputError(f"--models {args.models} is not a folder.")
    hardware = this_machine(args)
    (worker,) = assign_cores([Worker()], {}, max(0, args.threads or 0) or None, hardware)
    rates, cores = (
        assumed_cpu_rates(worker := replace(worker, isa=args.isa), [worker], hardware),
        [c for n in hardware.nodes for c in n.cores],
    )
    if worker.threads < len(cores):  # Another worker may have the rest, and nothing says which cores are whose.
        worker = replace(worker, cpus=tuple(cpu for core in cores for cpu in core), exclusive=False, memory_nodes=())
    memory = min([hardware.memory, *(node.memory for node in hardware.nodes if node.number == worker.numa_node)])
    limits = {"bytes_per_second": rates.bandwidth, "int8_ops_per_second": rates.arithmetic}
    cache = args.cache or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numoe")
    settings = {
        "host": {"worker": asdict(worker), "memory": memory, "rates": limits},
        "models": args.models and str(args.models),
        "cache": str(cache),
        "cache_bytes": _cache_bytes(args.cache_size, hardware.memory),
        "json": args.json,
        "until_input_ends": args.until_input_ends,
    }
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "numoe_worker", str(args.listen), "--remote", json.dumps(settings)]
    )


def _cache_bytes(size: str | None, memory: int) -> int:
    """By default there is room for two plans that each fill the memory."""
    try:
        return 2 * memory if size is None else int(SIZE.read(size))
    except ValueError as error:
        raise InputError(f"--cache-size: {error}") from None
