"""Notices that a worker has died, has frozen or has been restarted."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.launchers import Connection
from numoe_orchestrator.cluster.launchers.local import LocalWorker

HEARTBEAT_SECONDS = 2
FROZEN_SECONDS = 5  # A worker that has not answered for this long is lost.
PATIENT_SECONDS = 30  # This applies instead where loading or a GPU's compiler can hold Python up.
_MISSES = 2  # One missed heartbeat may be the orchestrator's fault, since it can be suspended too.


@dataclass(frozen=True)
class Watchdog:
    is_gpu: bool
    epoch: int
    is_loaded: Callable[[], bool]
    on_loss: Callable[[str], None]  # It takes a message for the user.

    async def watch_process(self, worker: LocalWorker) -> None:
        message = str(await worker.process.death())
        if self.is_gpu:
            message += " Its GPU may have been lost: the log has the driver's words."
        self.on_loss(message)

    async def watch_heartbeat(self, worker: Connection) -> None:
        misses = 0
        while misses < _MISSES:
            await asyncio.sleep(0 if misses else HEARTBEAT_SECONDS)
            if await self._answers(worker):
                misses = 0
            else:
                misses += 1
        self.on_loss(f"Worker {worker.name} has stopped answering.")
        if isinstance(worker, LocalWorker):
            worker.process.kill()

    async def _answers(self, worker: Connection) -> bool:
        was_loaded = self.is_loaded()
        seconds = FROZEN_SECONDS if was_loaded and not self.is_gpu else PATIENT_SECONDS
        try:
            reply = await worker.stub.Describe(
                pb.DescribeRequest(), metadata=worker.metadata, timeout=seconds / _MISSES
            )
        except grpc.RpcError:
            return False
        if was_loaded and reply.epoch != self.epoch:
            self.on_loss(f"Worker {worker.name} has been restarted, or given another plan.")
        return True
