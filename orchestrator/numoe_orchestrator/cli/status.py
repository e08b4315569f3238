"""numoe status"""

from argparse import Namespace

from numoe import rpc
from numoe.client import Client
from numoe.v1.control_pb2 import StatusReply
from numoe_orchestrator.cli import display
from numoe_orchestrator.config.expert_profile import save_profile

TIMEOUT_SECONDS = 10


def main(args: Namespace) -> None:
    with Client(str(args.grpc or rpc.DEFAULT_ADDRESS), timeout=TIMEOUT_SECONDS) as client:
        status = client.status()
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
    show(status, args.json)


def show(status: StatusReply, as_json: bool) -> None:
    workers = [
        {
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
        for worker in status.workers
    ]
    if as_json:
        display.print_json(
            {"model": status.model, "state": status.state, "context": status.context, "workers": workers}
        )
        return
    columns = (
        "name",
        "kind",
        "state",
        "pid",
        "threads",
        "numa_node",
        *["address"] * any(worker.address for worker in status.workers),
    )
    rows = [["" if worker[column] is None else worker[column] for column in columns] for worker in workers]
    display.print_table(f"{status.model}: {status.state}, with {status.context} tokens of context", columns, rows, 3)
    display.print_memory(status.workers)
    for worker in status.workers:
        if worker.HasField("tuning"):
            print(f"{worker.name} {display.tuning_text(display.tuning_fields(worker.tuning))}")
