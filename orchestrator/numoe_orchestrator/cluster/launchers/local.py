"""Starts a worker on this host."""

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
from numoe.v1 import worker_pb2_grpc
from numoe_orchestrator.cluster.launchers import Connection

_START_SECONDS = 120
_EXIT_SECONDS = 3


class LocalWorker(Connection):
    def __init__(self, name: str, process: asyncio.subprocess.Process, channel: grpc.aio.Channel, token: str) -> None:
        super().__init__(name, worker_pb2_grpc.WorkerStub(channel), rpc.credentials(token), process.pid)
        self.process = process

    async def death(self) -> UnavailableError:
        """Waits for the process to end, and says how it did."""
        code = await self.process.wait()
        cause = f"with status {code}" if code >= 0 else f"of signal {-code} ({signal.strsignal(-code)})"
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return UnavailableError(f"Worker {self.name} died {cause}.{hint}")


async def _spawn(address: str, shared_memory: int) -> asyncio.subprocess.Process:
    wrapper = os.environ.get("NUMOE_WORKER_WRAPPER", "")  # Such as a profiler or an emulator.
    try:
        return await asyncio.create_subprocess_exec(
            *(*shlex.split(wrapper), sys.executable, "-P", "-m", "numoe_worker", address, str(shared_memory)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[shared_memory],
            process_group=0,  # Ctrl-C is for the orchestrator alone.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
    except (OSError, ValueError) as error:
        if wrapper:
            raise InputError(f"Cannot run NUMOE_WORKER_WRAPPER: {error}.") from None
        raise UnavailableError(f"Cannot start a worker: {error}.") from None


@contextlib.asynccontextmanager
async def local_worker(name: str, shared_memory: int, cpus: Collection[int] = ()) -> AsyncIterator[LocalWorker]:
    """The socket is abstract and the shared memory has no name, so even SIGKILL leaves nothing behind."""
    address, token = f"unix-abstract:numoe-{secrets.token_hex(8)}", secrets.token_hex(16)
    process = await _spawn(address, shared_memory)
    assert process.stdin
    assert process.stdout
    try:
        if cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(process.pid, cpus)
        process.stdin.write(f"{token}\n".encode())
        async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
            worker = LocalWorker(name, process, channel, token)
            try:
                async with asyncio.timeout(_START_SECONDS):
                    has_started = await process.stdout.readline()
                if not has_started:
                    raise await worker.death()
            except TimeoutError:
                raise UnavailableError(f"Worker {name} did not start within {_START_SECONDS} s.") from None
            yield worker
    finally:
        process.stdin.close()
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await process.wait()
        except TimeoutError:
            process.kill()
            await process.wait()


def new_shared_memory(stack: contextlib.AsyncExitStack) -> int:
    descriptor = os.memfd_create("numoe")
    stack.callback(os.close, descriptor)
    return descriptor
