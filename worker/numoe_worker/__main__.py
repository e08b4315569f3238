"""The worker process, which starts in one of two ways.

`python -m numoe_worker ADDRESS SHARED_MEMORY_FD` is for an orchestrator on this host. The worker reads its token from
standard input, and answers with a line once it listens. It lives until standard input closes, which also happens when
the orchestrator is killed.

`python -m numoe_worker ADDRESS --remote SETTINGS_AS_JSON` comes from `numoe worker`. It lives until it gets a signal.
"""

import json
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from numoe import rpc
from numoe.limits import MAX_WORKERS
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor.runner import Runner
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.remote import RemoteHost
from numoe_worker.server.service import WorkerService
from numoe_worker.server.store import Store

EXIT_SECONDS = 2
_SIGNAL_SECONDS = 0.2  # A signal that another thread takes does not wake the main thread, so that one polls.
_THREADS = MAX_WORKERS + 8  # Each step in flight holds a thread. They are started only when needed.


def _serve_local(address: str, shared_memory: int) -> None:
    token = sys.stdin.readline().strip()
    with _serving(address, Security(), token, shared_memory) as listening:
        _announce(f"Listening on {listening}")
        sys.stdin.read()


def _serve_remote(address: str, settings: dict[str, Any]) -> None:
    security = Security.from_environment()
    own_models = Path(settings["models"]) if settings["models"] else None
    store = Store(own_models, DiskCache(Path(settings["cache"]), settings["cache_bytes"]))
    host = RemoteHost(pb.Host(**settings["host"]), store)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda taken, _: signals.append(taken))

    with _serving(address, security, security.worker_token, host) as listening:
        _announce(json.dumps({"address": listening}) if settings["json"] else f"Listening on {listening}")
        if settings["until_input_ends"]:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.stdin.read()
        else:
            while not signals:
                time.sleep(_SIGNAL_SECONDS)


@contextmanager
def _serving(address: str, security: Security, token: str | None, host: RemoteHost | int) -> Iterator[str]:
    """Gives the address that it listens on, which differs if the port was 0."""
    runner = Runner()
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=rpc.WORKER_SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(runner, token, host), server)
    port = security.listen(server, address)
    server.start()
    yield f"{address.rpartition(':')[0]}:{port}"
    signal.alarm(EXIT_SECONDS)  # This ends the process if an orderly exit takes too long.
    runner.stop()
    server.stop(None).wait()
    runner.close_links()


def _announce(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:
        sys.stdout = None  # The orchestrator has gone already, and nothing is left to flush at exit.


if __name__ == "__main__":
    match sys.argv[1:]:
        case [address, "--remote", settings]:
            _serve_remote(address, json.loads(settings))
        case [address, shared_memory]:
            _serve_local(address, int(shared_memory))
        case _:
            sys.exit(__doc__)
