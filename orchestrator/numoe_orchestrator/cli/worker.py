"""`numoe worker` decides its threads as a deployment's CPU worker would, and then becomes the worker."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from numoe.errors import InputError
from numoe.platform.files import cache_home
from numoe.platform.processes import become
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli.overrides import positive, read_flag
from numoe_orchestrator.config.deployment import Placement, Worker
from numoe_orchestrator.config.file_values import SIZE
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.planner.cores import assign_cores
from numoe_orchestrator.planner.rates import assumed_cpu_rates
from numoe_orchestrator.service.planning import this_machine


def main(args: Namespace) -> None:
    _check_security(args)
    args.listen.check_free("--listen")
    if args.models and not args.models.is_dir():
        raise InputError(f"--models {args.models} is not a folder.")
    hardware = this_machine()
    settings = {
        "host": _host_fields(hardware, positive(args.threads), args.isa),
        "models": str(args.models) if args.models else None,
        "cache": str(args.cache or cache_home() / "numoe"),
        "cache_bytes": _cache_bytes(args.cache_size, hardware.memory),
        "json": args.json,
        "until_input_ends": args.until_input_ends,
    }
    command = [sys.executable, "-P", "-m", "numoe_worker", str(args.listen), "--remote", json.dumps(settings)]
    become(command)


def _check_security(args: Namespace) -> None:
    security = Security.from_environment()
    refuse_empty_variables("WORKER_TOKEN")
    if security.worker_token:
        return
    if security.token:
        raise InputError(
            "NUMOE_TOKEN is for clients, and does not guard a worker. Set NUMOE_WORKER_TOKEN on all hosts."
        )
    if not args.insecure_no_auth:
        security.check_exposure(args.listen.host, "NUMOE_WORKER_TOKEN")


def _host_fields(hardware: Hardware, threads: int | None, isa: str | None) -> dict[str, Any]:
    """Returns the fields of worker.proto's `Host`."""
    (worker,) = assign_cores([Worker()], {}, Placement(threads=threads), hardware)
    worker = replace(worker, isa=isa)
    rates = assumed_cpu_rates(worker, [worker], hardware)

    core_count = sum(len(node.cores) for node in hardware.nodes)
    # Another worker may have the rest of the cores, and nothing says which are whose.
    if worker.threads < core_count and not worker.spare_cpus:
        worker = replace(worker, cpus=_all_cpus(hardware), exclusive=False, memory_nodes=())

    memory = hardware.memory
    for node in hardware.nodes:
        if node.number == worker.numa_node:
            memory = min(memory, node.memory)
    return {
        "worker": asdict(worker),
        "memory": memory,
        "rates": {"bytes_per_second": rates.bandwidth, "int8_ops_per_second": rates.arithmetic},
    }


def _all_cpus(hardware: Hardware) -> tuple[int, ...]:
    cpus: list[int] = []
    for node in hardware.nodes:
        for core in node.cores:
            cpus += core
    return tuple(cpus)


def _cache_bytes(size: str | None, memory: int) -> int:
    if size is None:
        return 2 * memory  # This holds two plans that each fill the memory.
    return int(read_flag("--cache-size", SIZE.read, size))
