"""Starts a worker on this host, by way of a holder. worker/numoe_worker/holder.py says why."""

import asyncio
import os
import secrets
import shlex
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from typing import Self

import grpc

from numoe import rpc
from numoe.errors import InputError, UnavailableError
from numoe.platform.processes import CAN_FORK, adopt_orphans, allow_cpus, new_local_address, start_with_line
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_orchestrator.cluster.launchers import Connection
from numoe_orchestrator.cluster.launchers.lines import LineProcess

_START_SECONDS = 120
_SILENT_SECONDS = 30  # A holder that takes longer to fork, or to report on its loading, is lost.


class LocalWorker(Connection):
    def __init__(self, process: LineProcess, channel: grpc.aio.Channel, token: str) -> None:
        super().__init__(process.name, worker_pb2_grpc.WorkerStub(channel), rpc.credentials(token), process.pid)
        self.process = process


class Holder:
    def __init__(self, process: LineProcess) -> None:
        self.is_loaded = False
        self._is_loading = False
        self._has_become_worker = False
        self._process = process

    @classmethod
    async def spawn(cls, name: str, cpus: Collection[int] = ()) -> Self:
        adopt_orphans()
        near, far = socket.socketpair()
        with far:
            process = LineProcess(name, near)
            try:
                process.spawned = _spawn(far)
            except BaseException:
                far.close()
                await process.close()
                raise
        if cpus:
            allow_cpus(cpus, process.spawned.pid)
        await _first_reply(process, _START_SECONDS)
        return cls(process)

    @property
    def can_fork(self) -> bool:
        return self._process.is_alive and not self._is_loading and not self._has_become_worker

    async def load(
        self, request: pb.LoadRequest, shared_memory: int, on_progress: Callable[[pb.LoadProgress], None]
    ) -> None:
        self._is_loading = True
        task = pb.HolderRequest(load=request)
        sending = asyncio.create_task(asyncio.to_thread(self._process.send, task, [shared_memory]))
        try:
            while not self.is_loaded:
                reply = await self._process.receive(_SILENT_SECONDS)
                on_progress(reply.progress)
                self.is_loaded = reply.is_done
        except asyncio.CancelledError:
            self._process.kill()  # It reads nothing from its line until it has loaded.
            raise
        finally:
            await sending
            self._is_loading = False

    async def fork_holder(self, cpus: Collection[int]) -> "Holder":
        """The new holder has this one's weights, and needs a plan."""
        process = await self._fork(pb.HolderRequest(fork_holder=pb.Done()))
        if cpus:
            allow_cpus(cpus, process.pid)
        return Holder(process)

    @asynccontextmanager
    async def fork_worker(self, shared_memory: int, epoch: int = 0) -> AsyncIterator[LocalWorker]:
        """Gives a worker that is listening. It has the holder's plan, if there is one."""
        start = pb.WorkerStart(address=new_local_address(), token=secrets.token_hex(16), epoch=epoch)
        request = pb.HolderRequest(fork_worker=start)
        if CAN_FORK:
            process = await self._fork(request, shared_memory)
        else:
            self._has_become_worker = True
            process = self._process
            process.send(request, [shared_memory])
        try:
            listening = await process.receive(_START_SECONDS)
            async with grpc.aio.insecure_channel(listening.address, rpc.CHANNEL_OPTIONS) as channel:
                yield LocalWorker(process, channel, start.token)
        finally:
            await process.close()

    async def aclose(self) -> None:
        await self._process.close()

    async def _fork(self, request: pb.HolderRequest, *descriptors: int) -> LineProcess:
        near, far = socket.socketpair()
        with far:
            self._process.send(request, [*descriptors, far.fileno()])
        process = LineProcess(self._process.name, near)
        try:
            await _first_reply(process, _SILENT_SECONDS)
        except UnavailableError:
            self._process.kill()
            raise
        return process


@asynccontextmanager
async def local_worker(name: str, shared_memory: int) -> AsyncIterator[LocalWorker]:
    """Gives a worker that has no plan."""
    async with aclosing(await Holder.spawn(name)) as holder, holder.fork_worker(shared_memory) as worker:
        yield worker


def _spawn(line: socket.socket) -> subprocess.Popen[bytes]:
    wrapper = os.environ.get("NUMOE_WORKER_WRAPPER", "")  # This may be a profiler or an emulator.
    try:
        command = [*shlex.split(wrapper), sys.executable, "-P", "-m", "numoe_worker", "--holder"]
        return start_with_line(command, line, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
    except (OSError, ValueError) as error:
        if wrapper:
            raise InputError(f"Cannot run NUMOE_WORKER_WRAPPER: {error}.") from None
        raise UnavailableError(f"Cannot start a worker: {error}.") from None


async def _first_reply(process: LineProcess, seconds: float) -> None:
    try:
        await process.receive(seconds)
    except BaseException:
        await process.close()
        raise
