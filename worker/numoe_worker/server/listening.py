"""Runs a worker's gRPC server."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from numoe import rpc
from numoe.limits import MAX_WORKERS
from numoe.platform.process_limits import end_within
from numoe.security import Security
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor.runner import Runner
from numoe_worker.server.remote import RemoteHost
from numoe_worker.server.service import WorkerService

_EXIT_SECONDS = 2
_THREADS = MAX_WORKERS + 16  # Each step in flight holds a thread. They are started only when needed.


@contextmanager
def listening(
    runner: Runner, address: str, security: Security, token: str | None, host: RemoteHost | int
) -> Iterator[str]:
    """Gives the address that it listens on, which differs if the port was 0. The process must end afterwards."""
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=rpc.WORKER_SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(runner, token, host), server)
    port = security.listen(server, address)
    server.start()
    host_name, _, asked_port = address.rpartition(":")
    yield f"{host_name}:{port}" if asked_port.isdecimal() else address  # A Unix socket has no port.
    end_within(_EXIT_SECONDS)  # An orderly exit may take too long.
    runner.stop()
    server.stop(None).wait()
    runner.close_links()
