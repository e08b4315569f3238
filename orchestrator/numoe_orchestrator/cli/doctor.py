"""`numoe doctor` describes the machine. It asks a real worker, because permission to use AMX belongs to a process."""

import asyncio
import itertools
from argparse import Namespace
from contextlib import suppress
from typing import Any

import grpc

from numoe.errors import InputError, NumoeError
from numoe.platform.machine import cpu_name, has_huge_pages
from numoe.platform.memory import shared_memory
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cli import display
from numoe_orchestrator.cluster.gpus import find_gpus, likely_kinds
from numoe_orchestrator.cluster.launchers.local import LocalWorker, local_worker
from numoe_orchestrator.cluster.probes import timed_choices
from numoe_orchestrator.hardware.machine import Gpu, Node
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_orchestrator.hardware.units import size_text

_DYING_SECONDS = 1


def main(args: Namespace) -> None:
    hardware = read_hardware()
    gpus, gpu_obstacles = _look_for_gpus(args.gpu, hardware.memory)
    real_gpus = [gpu for gpu in gpus if not gpu.is_software]
    description = asyncio.run(_describe(args.kernels, real_gpus or gpus))
    if args.isa and args.isa in description.obstacles:
        raise InputError(f"Cannot use --isa {args.isa}: {description.obstacles[args.isa]}.")
    if not description.isas:
        raise NumoeError(f"This CPU can run none of the kernels: {description.obstacles['portable']}.")
    isa = args.isa or description.isas[0]

    report: dict[str, Any] = {
        "cpu": cpu_name(),
        "isa": isa,
        "isas": list(description.isas),
        "amx": {"active": isa == "amx", "reason": _amx_reason(isa, description)},
        "tuning": display.tuning_fields(timed_choices(hardware, args.isa)),
        "nodes": [_node_fields(node) for node in hardware.nodes],
        "memory": hardware.memory,
        "cpu_quota": hardware.cpu_quota,
        "huge_pages": has_huge_pages(),
        "gpus": [_gpu_fields(gpu) for gpu in gpus],
        "gpu_obstacles": gpu_obstacles,
    }
    if args.kernels:
        report["kernels"] = [_check_fields(check) for check in description.checks]
    if args.json:
        display.print_json(report)
    else:
        _print_report(report)

    failed = [f"{check['operation']} on {check['isa']}" for check in report.get("kernels", []) if not check["passed"]]
    if failed:
        raise NumoeError(f"These kernels are wrong: {', '.join(failed)}. Choose another --isa or --gpu, and report it.")


def _look_for_gpus(asked_kind: str | None, host_memory: int) -> tuple[list[Gpu], dict[str, str]]:
    """Returns the GPUs, and for each likely backend that has none, why not."""
    if asked_kind == "none":
        return [], {}
    if asked_kind:
        return list(find_gpus(asked_kind, host_memory)), {}
    gpus: list[Gpu] = []
    obstacles = {}
    for kind in likely_kinds():
        try:
            gpus += [gpu for gpu in find_gpus(kind, host_memory) if not gpu.is_software]
        except NumoeError as error:
            obstacles[kind] = str(error)
    return gpus, obstacles


async def _describe(check_kernels: bool, gpus: list[Gpu]) -> pb.DescribeReply:
    request = pb.DescribeRequest(check_kernels=check_kernels, gpus=[f"{gpu.kind}:{gpu.device}" for gpu in gpus])
    with shared_memory() as descriptor:
        async with local_worker("cpu0", descriptor) as worker:
            try:
                reply: pb.DescribeReply = await worker.stub.Describe(request, metadata=worker.metadata)
            except grpc.aio.AioRpcError as error:
                raise await _explanation(worker, error) from None
            return reply


async def _explanation(worker: LocalWorker, error: grpc.aio.AioRpcError) -> NumoeError:
    """A worker's death explains more than its broken connection does."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DYING_SECONDS):
            return await worker.process.death()
    return NumoeError(error.details())


def _amx_reason(isa: str, description: pb.DescribeReply) -> str:
    if "amx" in description.obstacles:
        return description.obstacles["amx"]
    if isa == "amx":
        return "the kernel granted it, and it passed a known-answer product"
    return f"{isa} was chosen instead"


def _node_fields(node: Node) -> dict[str, Any]:
    cpus = sorted(itertools.chain.from_iterable(node.cores))
    return {"node": node.number, "cores": len(node.cores), "cpus": cpus, "memory": node.memory}


def _gpu_fields(gpu: Gpu) -> dict[str, Any]:
    return {key: getattr(gpu, key) for key in ("kind", "device", "name", "memory", "is_software")}


def _check_fields(check: pb.KernelCheck) -> dict[str, Any]:
    return {
        "isa": check.isa,
        "operation": check.operation,
        "error": check.error,
        "allowed": check.allowed,
        "passed": check.error <= check.allowed,
    }


def _print_report(report: dict[str, Any]) -> None:
    amx = report["amx"]
    print(f"CPU         {report['cpu']}")
    print(f"Kernels     {report['isa']} (this build and CPU run {', '.join(report['isas'])})")
    print(f"AMX         {'active' if amx['active'] else 'off'}: {amx['reason']}")
    print(f"Tuning      {display.tuning_text(report['tuning'])}")
    for node in report["nodes"]:
        cpus = format_list(node["cpus"])
        print(f"Node {node['node']:<6} {node['cores']} cores (CPUs {cpus}), {size_text(node['memory'])}")
    print(f"Memory      {size_text(report['memory'])} available")
    print(f"CPU quota   {report['cpu_quota'] or 'none'}")
    print(f"Huge pages  {'on' if report['huge_pages'] else 'off, which slows loading and generation'}")
    for gpu in report["gpus"]:
        print(f"GPU         {gpu['kind']} device {gpu['device']}: {gpu['name']}, {size_text(gpu['memory'])} free")
    for kind, obstacle in report["gpu_obstacles"].items():
        print(f"GPU         no {kind}: {obstacle}")
    if not report["gpus"] and not report["gpu_obstacles"]:
        print("GPU         none. `--gpu webgpu` also looks for a software adapter.")
    if report.get("kernels"):
        _print_checks(report["kernels"])


def _print_checks(checks: list[dict[str, Any]]) -> None:
    """The table has a row for each operation, and a column for each instruction set or GPU."""
    cells: dict[str, dict[str, str]] = {}
    for check in checks:
        verdict = "" if check["passed"] else " WRONG"
        cells.setdefault(check["operation"], {})[check["isa"]] = f"{check['error']:.0e}{verdict}"
    columns = list(dict.fromkeys(check["isa"] for check in checks))
    rows = []
    for operation, by_column in cells.items():
        rows.append([operation, *(by_column.get(column, "") for column in columns)])
    display.print_table("Relative error against the reference", ("operation", *columns), rows)
