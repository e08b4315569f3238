"""Starts a worker on this host. The worker lives as long as its standard input is open."""

import asyncio
import contextlib
import os
import secrets
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Collection

import grpc

from numoe import rpc
from numoe.errors import InputError, UnavailableError
from numoe.platform.processes import allow_cpus, new_local_address
from numoe.v1 import worker_pb2_grpc
from numoe_orchestrator.cluster.launchers import Connection

_START_SECONDS = 120
_EXIT_SECONDS = 3


class LocalWorker(Connection):
    def __init__(self, name: str, process: asyncio.subprocess.Process, channel: grpc.aio.Channel, token: str) -> None:
        super().__init__(name, worker_pb2_grpc.WorkerStub(channel), rpc.credentials(token), process.pid)
        self.process = process

    async def death(self) -> UnavailableError:
        """Waits for the process to end, and returns an error that says how it did."""
        status = await self.process.wait()
        if status >= 0:
            return UnavailableError(f"Worker {self.name} died with status {status}.")
        message = f"Worker {self.name} died of signal {-status} ({signal.strsignal(-status)})."
        if -status == signal.SIGKILL:
            message += " The system may have run out of memory."
        return UnavailableError(message)


@contextlib.asynccontextmanager
async def local_worker(name: str, shared_memory: int, cpus: Collection[int] = ()) -> AsyncIterator[LocalWorker]:
    """Gives a worker that is listening. It inherits the descriptor `shared_memory`."""
    address = new_local_address()
    token = secrets.token_hex(16)
    process = await _spawn(address, shared_memory)
    assert process.stdin
    try:
        if cpus:
            allow_cpus(cpus, process.pid)
        process.stdin.write(f"{token}\n".encode())
        async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
            worker = LocalWorker(name, process, channel, token)
            await _wait_until_listening(worker)
            yield worker
    finally:
        process.stdin.close()
        await _wait_for_exit(process)


async def _spawn(address: str, shared_memory: int) -> asyncio.subprocess.Process:
    wrapper = os.environ.get("NUMOE_WORKER_WRAPPER", "")  # This may be a profiler or an emulator.
    try:
        command = [*shlex.split(wrapper), sys.executable, "-P", "-m", "numoe_worker", address, str(shared_memory)]
        return await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[shared_memory],
            process_group=0,  # Ctrl-C is for the orchestrator alone.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
    except (OSError, ValueError) as error:
        if wrapper:
            raise InputError(f"Cannot run NUMOE_WORKER_WRAPPER: {error}.") from None
        raise UnavailableError(f"Cannot start a worker: {error}.") from None


async def _wait_until_listening(worker: LocalWorker) -> None:
    """A worker prints a line when it listens."""
    assert worker.process.stdout
    try:
        async with asyncio.timeout(_START_SECONDS):
            line = await worker.process.stdout.readline()
    except TimeoutError:
        raise UnavailableError(f"Worker {worker.name} did not start within {_START_SECONDS} s.") from None
    if not line:
        raise await worker.death()


async def _wait_for_exit(process: asyncio.subprocess.Process) -> None:
    try:
        async with asyncio.timeout(_EXIT_SECONDS):
            await process.wait()
    except TimeoutError:
        process.kill()
        await process.wait()
