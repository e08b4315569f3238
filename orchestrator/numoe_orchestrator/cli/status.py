"""`numoe status` shows a running service and its workers."""

import itertools
from argparse import Namespace
from typing import Any

from google.protobuf.json_format import MessageToDict

from numoe import rpc
from numoe.client import Client
from numoe.security import Security
from numoe.v1.control_pb2 import Placement, StatusReply, WorkerStatus
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import client_key
from numoe_orchestrator.config.expert_profile import save_profile
from numoe_orchestrator.hardware.number_lists import format_list

TIMEOUT_SECONDS = 10


def main(args: Namespace) -> None:
    address = str(args.grpc or rpc.DEFAULT_ADDRESS)
    if args.export:
        token = Security.from_environment().admin_token
        with Client(address, token=token, timeout=TIMEOUT_SECONDS, model=args.model) as client:
            print(client.export(), end="")
        return
    with Client(address, token=client_key(args), timeout=TIMEOUT_SECONDS, model=args.model) as client:
        status = client.status()
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
    print_status(status, args.json)


def print_status(status: StatusReply, as_json: bool) -> None:
    workers = [_worker_fields(worker) for worker in status.workers]
    if as_json:
        report = {"model": status.model, "state": status.state, "context": status.context, "workers": workers}
        placement = MessageToDict(status.placement, preserving_proto_field_name=True)
        models = [{"name": model.name, "state": model.state} for model in status.models]
        display.print_json(report | {"placement": placement, "models": models})
        return
    if len(status.models) > 1 or not workers:
        states = [(model.name, model.state) for model in status.models]
        display.print_table("Models", ("name", "state"), states, numbers_from=2)
    if not workers:
        return

    columns = ["name", "kind", "state", "pid", "threads", "numa_node"]
    if any(worker["address"] for worker in workers):
        columns.append("address")
    rows = []
    for worker in workers:
        rows.append(["" if worker[column] is None else worker[column] for column in columns])
    title = f"{status.model}: {status.state}, with {status.context} tokens of context"
    display.print_table(title, columns, rows, numbers_from=3)
    display.print_memory(status.workers)
    if status.HasField("placement"):
        _print_placement(status.placement)
    for worker in workers:
        if worker["tuning"]:
            print(f"{worker['name']} {display.tuning_text(worker['tuning'])}")


def _print_placement(placement: Placement) -> None:
    rows = [["input", ", ".join(placement.embeddings), ""]]
    # Consecutive blocks that are placed alike make one row.
    for block, numbers in itertools.groupby(range(len(placement.layers)), lambda number: placement.layers[number]):
        experts = [*(block.experts or block.dense), *(f"streamed to {name}" for name in block.streamed_to)]
        rows.append([format_list(numbers), ", ".join(block.attention), ", ".join(experts)])
    rows.append(["output", ", ".join(placement.output), ""])
    title = (
        f"Placement: split {placement.split}, gpu_layers {placement.gpu_layers}, cpu_moe {placement.cpu_moe}, "
        f"no_host {placement.no_host}"
    )
    display.print_table(title, ("layers", "workers", "experts"), rows, numbers_from=3)


def _worker_fields(worker: WorkerStatus) -> dict[str, Any]:
    return {
        "name": worker.name,
        "kind": worker.kind,
        "state": worker.state,
        "pid": worker.pid,
        "address": worker.address,
        "isa": worker.isa,
        "cpus": list(worker.cpus),
        "threads": worker.threads,
        "numa_node": worker.numa_node if worker.HasField("numa_node") else None,
        "memory": dict(worker.memory),
        "resident_bytes": worker.resident_bytes,
        "resident_by_node": dict(worker.resident_by_node),
        "tuning": display.tuning_fields(worker.tuning) if worker.HasField("tuning") else None,
    }
