"""numoe doctor. It asks a real worker, because permission to use AMX belongs to a process."""

import asyncio
import platform
import re
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import grpc

from numoe.errors import InputError, NumoeError
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cli import display
from numoe_orchestrator.cluster.gpus import find_gpus, likely_kinds
from numoe_orchestrator.cluster.launchers.local import local_worker, new_shared_memory
from numoe_orchestrator.cluster.probes import timed_choices
from numoe_orchestrator.hardware.machine import Gpu
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.hardware.sysfs import read_hardware
from numoe_orchestrator.hardware.units import size_text

_DYING_SECONDS = 1


def main(args: Namespace) -> None:
    hardware, gpus, obstacles = read_hardware(), list[Gpu](), {}
    for kind in {"none": [], None: likely_kinds()}.get(args.gpu, [args.gpu]):
        try:
            gpus += [gpu for gpu in find_gpus(kind, hardware.memory) if args.gpu or not gpu.is_software]
        except NumoeError as error:
            if args.gpu:
                raise
            obstacles[kind] = str(error)
    checked = [gpu for gpu in gpus if not gpu.is_software] or gpus
    described = asyncio.run(_describe(args.kernels, [f"{gpu.kind}:{gpu.device}" for gpu in checked]))
    if args.isa and args.isa in described.obstacles:
        raise InputError(f"Cannot use --isa {args.isa}: {described.obstacles[args.isa]}.")
    isa = args.isa or described.isas[0]
    works = (
        "the kernel granted it, and it passed a known-answer product" if isa == "amx" else f"{isa} was chosen instead"
    )
    nodes = [
        {
            "node": n.number,
            "cores": len(n.cores),
            "cpus": sorted(c for core in n.cores for c in core),
            "memory": n.memory,
        }
        for n in hardware.nodes
    ]
    report: dict[str, Any] = {
        "cpu": _cpu_name(),
        "isa": isa,
        "isas": list(described.isas),
        "amx": {"active": isa == "amx", "reason": described.obstacles.get("amx", works)},
        "tuning": display.tuning_fields(timed_choices(hardware, args.isa)),
        "nodes": nodes,
        "memory": hardware.memory,
        "cpu_quota": hardware.cpu_quota,
        "huge_pages": _huge_pages(),
        "gpus": [
            {key: getattr(gpu, key) for key in ("kind", "device", "name", "memory", "is_software")} for gpu in gpus
        ],
        "gpu_obstacles": obstacles,
    }
    if args.kernels:
        report["kernels"] = [
            {
                "isa": c.isa,
                "operation": c.operation,
                "error": c.error,
                "allowed": c.allowed,
                "passed": c.error <= c.allowed,
            }
            for c in described.checks
        ]
    if args.json:
        display.print_json(report)
    else:
        _print(report)
    if failed := [f"{c['operation']} on {c['isa']}" for c in report.get("kernels", []) if not c["passed"]]:
        raise NumoeError(f"These kernels are wrong: {', '.join(failed)}. Choose another --isa or --gpu, and report it.")


async def _describe(check_kernels: bool, gpus: list[str]) -> pb.DescribeReply:
    async with AsyncExitStack() as stack, local_worker("cpu0", new_shared_memory(stack)) as worker:
        try:
            reply: pb.DescribeReply = await worker.stub.Describe(
                pb.DescribeRequest(check_kernels=check_kernels, gpus=gpus), metadata=worker.metadata
            )
        except grpc.aio.AioRpcError as error:
            with suppress(TimeoutError):  # A worker that has died explains more than its broken connection does.
                async with asyncio.timeout(_DYING_SECONDS):
                    raise await worker.death() from None
            raise NumoeError(error.details()) from None
        return reply


def _cpu_name() -> str:
    name = re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def _huge_pages() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.exists() and "[never]" not in setting.read_text()


def _print(report: dict[str, Any]) -> None:
    amx = report["amx"]
    print(f"CPU         {report['cpu']}")
    print(f"Kernels     {report['isa']} (this machine runs {', '.join(report['isas'])})")
    print(f"AMX         {'active' if amx['active'] else 'off'}: {amx['reason']}")
    print(f"Tuning      {display.tuning_text(report['tuning'])}")
    for node in report["nodes"]:
        cpus, memory = format_list(node["cpus"]), size_text(node["memory"])
        print(f"Node {node['node']:<6} {node['cores']} cores (CPUs {cpus}), {memory}")
    print(f"Memory      {size_text(report['memory'])} available")
    print(f"CPU quota   {report['cpu_quota'] or 'none'}")
    print(f"Huge pages  {'on' if report['huge_pages'] else 'off, which slows loading and generation'}")
    for gpu in report["gpus"]:
        print(f"GPU         {gpu['kind']} device {gpu['device']}: {gpu['name']}, {size_text(gpu['memory'])} free")
    for kind, obstacle in report["gpu_obstacles"].items():
        print(f"GPU         no {kind}: {obstacle}")
    if not report["gpus"] and not report["gpu_obstacles"]:
        print("GPU         none. `--gpu webgpu` also looks for a software adapter.")
    if checks := report.get("kernels"):
        cells = {(c["operation"], c["isa"]): f"{c['error']:.0e}" + ("" if c["passed"] else " WRONG") for c in checks}
        operations = dict.fromkeys(operation for operation, _ in cells)
        runners = list(dict.fromkeys(runner for _, runner in cells))
        rows = [(operation, *(cells.get((operation, runner), "") for runner in runners)) for operation in operations]
        display.print_table("Relative error against the reference", ("operation", *runners), rows)
