"""python -m numoe_worker ADDRESS SHARED_MEMORY_FD

Reads its token from standard input, answers with a line once it listens, and lives until standard
input closes. That also happens when the orchestrator is killed.
"""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from numoe import rpc
from numoe.v1 import worker_pb2_grpc
from numoe_worker.driver import Driver
from numoe_worker.service import WorkerService

EXIT_SECONDS = 2


def main(address: str, shared_memory: str) -> None:
    driver = Driver()
    service = WorkerService(driver, sys.stdin.readline().strip(), int(shared_memory))
    server = grpc.server(ThreadPoolExecutor(4), options=rpc.SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
    server.add_insecure_port(address)
    server.start()
    try:
        print("listening", flush=True)
    except BrokenPipeError:
        sys.stdout = None  # The orchestrator has gone already. Nothing is left to flush at exit.
    sys.stdin.read()
    signal.alarm(EXIT_SECONDS)  # Ends the process if an orderly exit takes too long.
    driver.stop()
    server.stop(None).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
