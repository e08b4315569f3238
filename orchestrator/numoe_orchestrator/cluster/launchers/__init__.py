"""The ways to get a worker: start it here, reach it at an address, or have Ray start it."""

from dataclasses import dataclass

from numoe.v1 import worker_pb2_grpc


@dataclass
class Connection:
    """A channel to a worker. Every call must carry `metadata`, which holds the worker's token."""

    name: str
    stub: "worker_pb2_grpc.WorkerAsyncStub"
    metadata: tuple[tuple[str, str], ...]
    pid: int = 0
