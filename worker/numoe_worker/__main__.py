"""python -m numoe_worker ADDRESS SHARED_MEMORY_FD, for an orchestrator on this host.

It reads its token from standard input, answers with a line once it listens, and lives until standard input closes.
That also happens when the orchestrator is killed.

python -m numoe_worker ADDRESS --remote HOST_AS_JSON, from `numoe worker`. It lives until it gets a signal.
"""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from numoe import rpc
from numoe.plan import MAX_WORKERS
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor.compute_thread import Driver
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.service import Remote, WorkerService
from numoe_worker.server.store import Store

EXIT_SECONDS = 2
_THREADS = MAX_WORKERS + 8  # Each grant in flight holds one. They are started only when needed.


def main(address: str, shared_memory: str, settings: str = "") -> None:
    driver, security, signals = Driver(), Security.from_environment() if settings else Security(), list[int]()
    if settings:
        given = json.loads(settings)
        store = Store(given["models"] and Path(given["models"]), DiskCache(Path(given["cache"]), given["cache_bytes"]))
        service = WorkerService(driver, security.worker_token, Remote(pb.Host(**given["host"]), store))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda taken, _: signals.append(taken))
    else:
        service = WorkerService(driver, sys.stdin.readline().strip(), int(shared_memory))
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=rpc.WORKER_SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
    port = security.listen(server, address)
    server.start()
    try:
        listening = f"{address.rpartition(':')[0]}:{port}"
        print(
            json.dumps({"address": listening}) if settings and given["json"] else f"Listening on {listening}",
            flush=True,
        )
    except BrokenPipeError:
        sys.stdout = None  # The orchestrator has gone already. Nothing is left to flush at exit.
    if settings and not given["until_input_ends"]:
        while not signals:
            time.sleep(0.2)  # A signal that another thread takes does not wake this one.
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdin.read()
    signal.alarm(EXIT_SECONDS)  # Ends the process if an orderly exit takes too long.
    driver.stop()
    server.stop(None).wait()
    service.close_links()


if __name__ == "__main__":
    main(*sys.argv[1:])
