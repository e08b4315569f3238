"""`numoe status` shows a running service and its workers."""

from argparse import Namespace
from typing import Any

from numoe import rpc
from numoe.client import Client
from numoe.v1.control_pb2 import StatusReply, WorkerStatus
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import client_key
from numoe_orchestrator.config.expert_profile import save_profile

TIMEOUT_SECONDS = 10


def main(args: Namespace) -> None:
    with Client(str(args.grpc or rpc.DEFAULT_ADDRESS), token=client_key(args), timeout=TIMEOUT_SECONDS) as client:
        status = client.status()
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
    print_status(status, args.json)


def print_status(status: StatusReply, as_json: bool) -> None:
    workers = [_worker_fields(worker) for worker in status.workers]
    if as_json:
        report = {"model": status.model, "state": status.state, "context": status.context, "workers": workers}
        display.print_json(report)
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
    for worker in workers:
        if worker["tuning"]:
            print(f"{worker['name']} {display.tuning_text(worker['tuning'])}")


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
